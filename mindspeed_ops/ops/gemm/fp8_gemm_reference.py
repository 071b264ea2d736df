"""GEMMs of scaled FP8 factors in plain PyTorch. The shape of the scales tells the recipe."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import gemm_reference as gemm
from .fp8_cast_reference import BLOCK, ceil_div, dequantize_fp8


def _factor(pair: Sequence[Tensor], d: Tensor, transposed: bool = False) -> Tensor:
    """As `[..., M or N, K]`."""
    values, scales = pair[0].view(torch.uint8), pair[1]
    if transposed:
        values, scales = values.mT, scales.mT
    return dequantize_fp8(values, scales, torch.promote_types(d.dtype, torch.float32))


def fp8_gemm_nt(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    gemm.bf16_gemm_nt(_factor(a, d), _factor(b, d), d, c)


def fp8_gemm_nn(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    gemm.bf16_gemm_nt(_factor(a, d), _factor(b, d, True), d, c)


def fp8_gemm_tn(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    gemm.bf16_gemm_nt(_factor(a, d, True), _factor(b, d, True), d, c)


def fp8_gemm_tt(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    gemm.bf16_gemm_nt(_factor(a, d, True), _factor(b, d), d, c)


@torch.no_grad()
def fp8_gemm_nt_skip_head_mid(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    left, gap, right = head_splits
    product = d.new_empty(len(d), len(b[0]))
    fp8_gemm_nt(a, b, product)
    heads = product.unflatten(1, (-1, left + right))
    stored = d.unflatten(1, (-1, left + gap + right))
    stored[..., :left], stored[..., left + gap :] = heads[..., :left], heads[..., left:]


def indexed(op: str, a: Sequence[Tensor], b: Sequence[Tensor], d: Tensor, m_indices: Tensor) -> None:
    gemm.indexed(op, _factor(a, d), _factor(b, d), d, m_indices)


def m_grouped_fp8_gemm_nt_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    m_indices: Tensor,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    indexed("m_grouped_fp8_gemm_nt_contiguous", a, b, d, m_indices)


def m_grouped_fp8_gemm_nn_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    m_indices: Tensor,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    indexed("m_grouped_fp8_gemm_nn_contiguous", a, (b[0].mT, b[1].mT), d, m_indices)


def m_grouped_fp8_gemm_nt_masked(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    max_block_n: int = 256,
    enable_overlap: bool = False,
    signal: Tensor | None = None,
) -> None:
    gemm.masked("m_grouped_fp8_gemm_nt_masked", _factor(a, d), _factor(b, d), d, masked_m)


def _by_depth(pair: Sequence[Tensor], ks: Sequence[int], d: Tensor, flat: bool) -> list[Tensor]:
    values, scales = pair[0].view(torch.uint8), pair[1] if flat else pair[1].t()
    rows, per_word = len(scales), 4 * BLOCK if scales.dtype == torch.int32 else BLOCK
    factors, front, first = [], 0, 0
    for k in ks:
        words = ceil_div(k, per_word)
        part = values[front * rows : (front + k) * rows].view(rows, k) if flat else values[front : front + k].t()
        factors.append(_factor((part, scales[:, first : first + words]), d))
        front, first = front + k, first + words
    return factors


@torch.no_grad()
def by_depth(
    a: Sequence[Tensor], b: Sequence[Tensor], d: Tensor, ks: Sequence[int], c: Tensor | None, flat: bool
) -> None:
    for group, (left, right) in enumerate(zip(_by_depth(a, ks, d, flat), _by_depth(b, ks, d, flat), strict=True)):
        gemm.bf16_gemm_nt(left, right, d[group], None if c is None else c[group])


def k_grouped_fp8_gemm_tn_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    ks: Sequence[int],
    ks_tensor: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
) -> None:
    by_depth(a, b, d, ks, c, False)


def k_grouped_fp8_gemm_nt_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    ks: Sequence[int],
    ks_tensor: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
) -> None:
    by_depth(a, b, d, ks, c, True)
