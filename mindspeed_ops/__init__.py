"""Fused operators for training large models on Huawei Ascend NPUs."""

# _bootstrap loads the libraries, and must come before anything that imports torch.
from . import _bootstrap, _sharding, sim
from ._dispatch import InPlaceError
from ._exports_attention import *  # noqa: F403
from ._exports_fp8 import *  # noqa: F403
from ._exports_infllm import *  # noqa: F403
from ._exports_kda import *  # noqa: F403
from ._exports_mixing import *  # noqa: F403
from ._exports_routing import *  # noqa: F403
from ._status import preload_kernels, status
from .integrations.transformers import patch_transformers
from .ops._cube import get_num_cores, set_num_cores
from .ops.convolution import causal_conv1d
from .ops.cross_entropy import FusedCrossEntropyLossFunction, fused_cross_entropy, fused_cross_entropy_loss
from .ops.cumsum import chunk_local_cumsum
from .ops.decode import causal_conv1d_update, fused_recurrent_gated_delta_rule, gdn_packed_decode, gdn_qk_map
from .ops.delta_rule import chunk_gated_delta_rule, chunk_scaled_dot_kkt_fwd, solve_tril
from .ops.experts import moe_exact_reduce, moe_w2_reduce, moe_w13, moe_weight_gather
from .ops.gates import gdn_beta_decay
from .ops.gemm import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    grouped_matmul,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
    npu_matmul_add_fp16,
    npu_matmul_add_fp32,
)
from .ops.lm_head import linear_cross_entropy
from .ops.norms import l2norm, l2norm_bwd, l2norm_fwd, npu_add_rms_norm_bias, rms_norm, rms_norm_gated
from .ops.paged import kv_block_transfer, paged_kv_gather
from .ops.rotary import apply_rotary, inplace_rope
from .ops.swiglu import clipped_swiglu
from .ops.topk import moe_topk_softmax, topk_softmax
from .stand_ins import provide
from .utils import (
    autocast_custom_bwd,
    autocast_custom_fwd,
    get_aicore_num,
    get_available_device,
    get_vector_num,
    input_guard,
    is_arch35,
    prepare_chunk_indices,
)

__version__ = _bootstrap.runtime.manifest.version if _bootstrap.runtime.manifest else "unknown"
__all__ = [
    "FusedCrossEntropyLossFunction",
    "InPlaceError",
    "apply_rotary",
    "autocast_custom_bwd",
    "autocast_custom_fwd",
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_local_cumsum",
    "chunk_scaled_dot_kkt_fwd",
    "clipped_swiglu",
    "fused_cross_entropy",
    "fused_cross_entropy_loss",
    "fused_recurrent_gated_delta_rule",
    "gdn_beta_decay",
    "gdn_packed_decode",
    "gdn_qk_map",
    "get_aicore_num",
    "get_available_device",
    "get_num_cores",
    "get_vector_num",
    "grouped_matmul",
    "inplace_rope",
    "input_guard",
    "is_arch35",
    "kv_block_transfer",
    "l2norm",
    "l2norm_bwd",
    "l2norm_fwd",
    "linear_cross_entropy",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "moe_exact_reduce",
    "moe_topk_softmax",
    "moe_w2_reduce",
    "moe_w13",
    "moe_weight_gather",
    "npu_add_rms_norm_bias",
    "npu_matmul_add_fp16",
    "npu_matmul_add_fp32",
    "paged_kv_gather",
    "patch_transformers",
    "preload_kernels",
    "prepare_chunk_indices",
    "provide",
    "rms_norm",
    "rms_norm_gated",
    "set_num_cores",
    "sim",
    "solve_tril",
    "status",
    "topk_softmax",
]

_sharding.register_once_loaded()
if _bootstrap.environment.flag("MINDSPEED_OPS_PRELOAD"):
    preload_kernels()
