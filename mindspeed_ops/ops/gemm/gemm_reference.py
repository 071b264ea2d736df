"""Matrix products in plain PyTorch. Those that read the groups wait for the device."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.indices import entries
from ..._core.opaque import opaque
from ..._core.precision import no_autocast, wide


def _product(a: Tensor, b: Tensor) -> Tensor:
    dtype = torch.promote_types(wide(a).dtype, b.dtype)
    with no_autocast(a):
        return a.to(dtype) @ b.to(dtype)


@torch.no_grad()
def gemm(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, accumulate: bool = False) -> None:
    c = d if accumulate else c
    d.copy_(_product(a, b) if c is None else _product(a, b) + c)


@torch.no_grad()
def gemm_summed(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None, accumulate: bool) -> None:
    c = d if accumulate else c
    with no_autocast(a):
        product = torch.einsum("gmk,gkn->mn", wide(a), wide(b))
    d.copy_(product if c is None else product + c)


@torch.no_grad()
def gemm_heads(a: Tensor, b: Tensor, d: Tensor) -> None:
    with no_autocast(a):
        d.copy_(torch.einsum("mgk,gkn->mgn", wide(a), wide(b)))


@opaque(lambda a, b, dtype, **_: a.new_empty(a.shape[0], b.shape[2], dtype=dtype))
def _indexed_products(a: Tensor, b: Tensor, m_indices: Tensor, dtype: torch.dtype, op: str) -> Tensor:
    groups, counts = m_indices.unique_consecutive(return_counts=True)
    products, seen = [a.new_zeros(0, b.shape[2], dtype=dtype)], set()
    for group, rows in zip(groups.tolist(), a.split(counts.tolist()) if len(a) else (), strict=True):
        if not -1 <= group < len(b):
            raise ValueError(f"{op}: m_indices must be -1 or a group below {len(b)}, got {group}")
        if group != -1 and group in seen:
            raise ValueError(f"{op}: in m_indices the rows of a group must lie together, and those of {group} do not")
        seen.add(group)
        products.append((rows.new_zeros(len(rows), b.shape[2]) if group == -1 else _product(rows, b[group])).to(dtype))
    return torch.cat(products)


@torch.no_grad()
def gemm_indexed(
    a: Tensor, b: Tensor, d: Tensor, m_indices: Tensor, op: str = "m_grouped_bf16_gemm_nt_contiguous"
) -> None:
    d.copy_(_indexed_products(a, b, m_indices, d.dtype, op))


@opaque(lambda d, **_: d.new_empty(d.shape))
def _masked_products(a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, op: str) -> Tensor:
    limits, result = masked_m.tolist(), d.clone()
    if wrong := [rows for rows in limits if not 0 <= rows <= a.shape[1]]:
        raise ValueError(f"{op}: masked_m must be 0 to {a.shape[1]}, got {wrong[0]}")
    for group, rows in enumerate(limits):
        gemm(a[group, :rows], b[group], result[group, :rows])
    return result


@torch.no_grad()
def gemm_masked(a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, op: str = "m_grouped_bf16_gemm_nt_masked") -> None:
    d.copy_(_masked_products(a, b, d, masked_m, op))


@opaque(lambda x, weight, **_: x.new_empty(x.shape[0], weight.shape[1]))
def grouped_matmul_forward(x: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    sizes = entries(group_sizes)
    if min(sizes, default=0) < 0 or sum(sizes) > len(x):
        raise ValueError(
            f"grouped_matmul: group_sizes must add up to at most the {len(x)} rows of x, with none negative"
        )
    *parts, rest = x.split([*sizes, len(x) - sum(sizes)])
    products = [_product(part, matrix.t()).to(x.dtype) for part, matrix in zip(parts, weight.unbind(), strict=True)]
    return torch.cat([*products, x.new_zeros(len(rest), weight.shape[1])])
