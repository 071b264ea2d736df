"""DeepGEMM's casts and arithmetic."""

from ...._deep_gemm.layouts import align
from ....ops.fp8_cast import (
    per_block_cast_to_fp8,
    per_channel_cast_to_fp8,
    per_custom_dims_cast_to_fp8,
    per_token_cast_to_fp8,
)
from ....reference.fp8_cast import ceil_div, ceil_to_ue8m0

__all__ = [
    "align",
    "ceil_div",
    "ceil_to_ue8m0",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp8",
]
