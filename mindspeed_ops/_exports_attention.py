"""The public names of the attention operators."""

from .integrations.transformers._attention import register as register_transformers_attention
from .ops.attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, fused_paged_prefill

__all__ = [
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "fused_paged_prefill",
    "register_transformers_attention",
]
