"""The public names of the infllm operators."""

from .ops.infllm import infllmv2_attention, infllmv2_attn_varlen_func, infllmv2_attn_with_kvcache
from .ops.infllm_masks import blockmask_to_uint64, topk_to_uint64, uint64_to_bool
from .ops.infllm_selection import (
    compress_k,
    infllmv2_attn_stage1,
    infllmv2_select_blocks,
    max_pooling_1d,
    max_pooling_1d_varlen,
)

__all__ = [
    "blockmask_to_uint64",
    "compress_k",
    "infllmv2_attention",
    "infllmv2_attn_stage1",
    "infllmv2_attn_varlen_func",
    "infllmv2_attn_with_kvcache",
    "infllmv2_select_blocks",
    "max_pooling_1d",
    "max_pooling_1d_varlen",
    "topk_to_uint64",
    "uint64_to_bool",
]
