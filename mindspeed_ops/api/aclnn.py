from ..ops.norm.norms import npu_add_rms_norm_bias

__all__ = ["npu_add_rms_norm_bias"]
