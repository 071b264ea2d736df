"""DeepGEMM's casts and arithmetic."""

from ...._core.fp8 import ceil_to_ue8m0
from ...._core.indices import ceil_div
from ....compat.deep_gemm.layouts import align
from ....ops.gemm.fp8_cast import (
    per_block_cast_to_fp8,
    per_channel_cast_to_fp8,
    per_custom_dims_cast_to_fp8,
    per_token_cast_to_fp8,
)

__all__ = [
    "align",
    "ceil_div",
    "ceil_to_ue8m0",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp8",
]
