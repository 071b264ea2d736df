from ...ops.gemm.gemm import npu_matmul_add_fp16, npu_matmul_add_fp32

__all__ = ["npu_matmul_add_fp16", "npu_matmul_add_fp32"]
