"""Fused operators for training large models on Huawei Ascend NPUs."""

from typing import TYPE_CHECKING

# _bootstrap loads the libraries, and must come before anything that imports torch.
from . import _bootstrap, distributed, reference, sim
from ._cli.status import status
from ._core import sharding as _sharding
from ._core.device import get_num_cores, set_num_cores
from ._core.dispatch import InPlaceError
from ._core.preload import preload_kernels
from .compat.stand_ins import provide
from .integrations.trainers import start_up as _start_up
from .ops.activation.geglu import geglu
from .ops.activation.situ import situ_glu
from .ops.activation.swiglu import clipped_swiglu, swiglu
from .ops.attention.attention import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    fused_paged_prefill,
)
from .ops.attention.paged import kv_block_transfer, paged_kv_gather
from .ops.attention.stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from .ops.gemm.einsum import einsum
from .ops.gemm.fp8_cast import (
    dequantize_fp8,
    per_block_cast_to_fp8,
    per_channel_cast_to_fp8,
    per_custom_dims_cast_to_fp8,
    per_token_cast_to_fp8,
)
from .ops.gemm.fp8_gemm import (
    fp8_gemm_nn,
    fp8_gemm_nt,
    fp8_gemm_nt_skip_head_mid,
    fp8_gemm_tn,
    fp8_gemm_tt,
    k_grouped_fp8_gemm_nt_contiguous,
    k_grouped_fp8_gemm_tn_contiguous,
    m_grouped_fp8_gemm_nn_contiguous,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
)
from .ops.gemm.gemm import (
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
from .ops.gemm.gmm import npu_gmm, npu_gmm_v2, npu_groupmatmul_add_fp32
from .ops.linear_attention.convolution import causal_conv1d
from .ops.linear_attention.cumsum import chunk_local_cumsum
from .ops.linear_attention.decode import (
    causal_conv1d_update,
    fused_recurrent_gated_delta_rule,
    gdn_packed_decode,
    gdn_qk_map,
)
from .ops.linear_attention.decode_kda import fused_recurrent_kda
from .ops.linear_attention.delta_rule import chunk_gated_delta_rule, chunk_scaled_dot_kkt_fwd, solve_tril
from .ops.linear_attention.gates import fused_kda_gate, gdn_beta_decay
from .ops.linear_attention.kda import chunk_kda
from .ops.loss.cross_entropy import FusedCrossEntropyLossFunction, fused_cross_entropy, fused_cross_entropy_loss
from .ops.loss.divergence import linear_divergence
from .ops.loss.lm_head import linear_cross_entropy
from .ops.loss.log_probs import fused_log_probs, linear_log_probs
from .ops.mhc.attn_res import attn_res
from .ops.mhc.mhc import hc_split_sinkhorn, mhc_head, mhc_post, mhc_pre_sinkhorn
from .ops.moe.experts import moe_exact_reduce, moe_w2_reduce, moe_w13, moe_weight_gather
from .ops.moe.mixture import moe_experts
from .ops.moe.permute import moe_permute, npu_moe_token_permute, npu_moe_token_unpermute
from .ops.moe.topk import moe_biased_topk, moe_topk_softmax, topk_softmax
from .ops.norm.norms import l2norm, l2norm_bwd, l2norm_fwd, npu_add_rms_norm_bias, rms_norm, rms_norm_gated
from .ops.rotary.rotary import apply_rotary, inplace_rope
from .ops.sparse_attention.dsa import compress_kv, indexer_kl_loss, lightning_indexer, sparse_mla
from .ops.sparse_attention.infllm import infllmv2_attention, infllmv2_attn_varlen_func, infllmv2_attn_with_kvcache
from .ops.sparse_attention.infllm_masks import blockmask_to_uint64, topk_to_uint64, uint64_to_bool
from .ops.sparse_attention.infllm_selection import (
    compress_k,
    infllmv2_attn_stage1,
    infllmv2_select_blocks,
    max_pooling_1d,
    max_pooling_1d_varlen,
)
from .ops.sparse_attention.mqa_logits import fp8_mqa_logits, fp8_paged_mqa_logits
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

if TYPE_CHECKING:
    from .integrations.trainers.auto_patch import auto_patch
    from .integrations.transformers import patch_transformers, register_transformers_attention
else:

    def __getattr__(name: str) -> object:
        """The patches take a fifth of the import's time, so they load when a program first asks for them."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .integrations import transformers
        from .integrations.trainers import auto_patch

        return getattr(auto_patch if name == "auto_patch" else transformers, name)


__version__ = _bootstrap.runtime.manifest.version if _bootstrap.runtime.manifest else "unknown"
__all__ = [
    "FusedCrossEntropyLossFunction",
    "InPlaceError",
    "apply_rotary",
    "attn_res",
    "auto_patch",
    "autocast_custom_bwd",
    "autocast_custom_fwd",
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "blockmask_to_uint64",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "chunk_local_cumsum",
    "chunk_scaled_dot_kkt_fwd",
    "clipped_swiglu",
    "compress_k",
    "compress_kv",
    "dequantize_fp8",
    "distributed",
    "einsum",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_nt_skip_head_mid",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "fused_cross_entropy",
    "fused_cross_entropy_loss",
    "fused_kda_gate",
    "fused_log_probs",
    "fused_paged_prefill",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "gdn_beta_decay",
    "gdn_packed_decode",
    "gdn_qk_map",
    "geglu",
    "get_aicore_num",
    "get_available_device",
    "get_num_cores",
    "get_vector_num",
    "grouped_matmul",
    "hc_split_sinkhorn",
    "indexer_kl_loss",
    "infllmv2_attention",
    "infllmv2_attn_stage1",
    "infllmv2_attn_varlen_func",
    "infllmv2_attn_with_kvcache",
    "infllmv2_select_blocks",
    "inplace_rope",
    "input_guard",
    "is_arch35",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
    "kv_block_transfer",
    "l2norm",
    "l2norm_bwd",
    "l2norm_fwd",
    "lightning_indexer",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "max_pooling_1d",
    "max_pooling_1d_varlen",
    "mhc_head",
    "mhc_post",
    "mhc_pre_sinkhorn",
    "moe_biased_topk",
    "moe_exact_reduce",
    "moe_experts",
    "moe_permute",
    "moe_topk_softmax",
    "moe_w2_reduce",
    "moe_w13",
    "moe_weight_gather",
    "npu_add_rms_norm_bias",
    "npu_gmm",
    "npu_gmm_v2",
    "npu_groupmatmul_add_fp32",
    "npu_matmul_add_fp16",
    "npu_matmul_add_fp32",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
    "paged_kv_gather",
    "patch_transformers",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp8",
    "preload_kernels",
    "prepare_chunk_indices",
    "provide",
    "reference",
    "register_transformers_attention",
    "rms_norm",
    "rms_norm_gated",
    "set_num_cores",
    "sim",
    "situ_glu",
    "solve_tril",
    "sparse_mla",
    "status",
    "swiglu",
    "topk_softmax",
    "topk_to_uint64",
    "uint64_to_bool",
]

_sharding.register_once_loaded()
if _bootstrap.environment.flag("MINDSPEED_OPS_PRELOAD"):
    preload_kernels()
_start_up.obey_variables()
