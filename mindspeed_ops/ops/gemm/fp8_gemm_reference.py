"""GEMMs of scaled FP8 factors `[..., M or N, K]` in plain PyTorch. The shape of the scales tells the recipe."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.fp8 import depth_per_word
from ..._core.indices import ceil_div
from .fp8_cast import dequantize_fp8_kernel
from .gemm_reference import gemm, gemm_indexed, gemm_masked


def _factors(a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor, d: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(d.dtype, torch.float32)
    return dequantize_fp8_kernel(a, sfa, dtype), dequantize_fp8_kernel(b, sfb, dtype).mT


def fp8_gemm(a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor, d: Tensor, c: Tensor | None, accumulate: bool) -> None:
    gemm(*_factors(a, sfa, b, sfb, d), d, c, accumulate)


@torch.no_grad()
def fp8_gemm_split_heads(
    a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor, d: Tensor, left: int, gap: int, right: int
) -> None:
    product = d.new_empty(len(d), len(b))
    gemm(*_factors(a, sfa, b, sfb, d), product)
    heads = product.unflatten(1, (-1, left + right))
    stored = d.unflatten(1, (-1, left + gap + right))
    stored[..., :left], stored[..., left + gap :] = heads[..., :left], heads[..., left:]


def fp8_gemm_indexed(a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor, d: Tensor, m_indices: Tensor) -> None:
    gemm_indexed(*_factors(a, sfa, b, sfb, d), d, m_indices, "fp8_gemm_indexed")


def fp8_gemm_masked(a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor, d: Tensor, masked_m: Tensor) -> None:
    gemm_masked(*_factors(a, sfa, b, sfb, d), d, masked_m, "m_grouped_fp8_gemm_nt_masked")


def _groups(values: Tensor, scales: Tensor, ks: Sequence[int]) -> list[tuple[Tensor, Tensor]]:
    """Each group's values and scales. Flat values hold one group after the other."""
    rows, groups, front, first = len(scales), [], 0, 0
    for k in ks:
        words = ceil_div(k, depth_per_word(scales))
        is_flat = values.dim() == 1
        part = values[front * rows : (front + k) * rows].view(rows, k) if is_flat else values[:, front : front + k]
        groups.append((part, scales[:, first : first + words]))
        front, first = front + k, first + words
    return groups


@torch.no_grad()
def fp8_gemm_by_depth(
    a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor, d: Tensor, ks: Sequence[int], c: Tensor | None, accumulate: bool
) -> None:
    for group, (left, right) in enumerate(zip(_groups(a, sfa, ks), _groups(b, sfb, ks), strict=True)):
        fp8_gemm(*left, *right, d[group], None if c is None else c[group], accumulate)


def fp8_gemm_by_depth_flat(
    a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor, d: Tensor, ks: Sequence[int], c: Tensor | None, accumulate: bool
) -> None:
    fp8_gemm_by_depth(a, sfa, b, sfb, d, ks, c, accumulate)
