"""The layouts that DeepGEMM wants its scales in. Our kernels read any, so these serve code that asks for them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.fp8 import BLOCK, SCALE_TYPES, check_scales, depth_per_word, extend
from ..._core.indices import ceil_div
from ..._core.tensors import type_names


def align(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def get_mk_alignment_for_contiguous_layout() -> int:
    return BLOCK


def get_tma_aligned_size(size: int, element_size: int) -> int:
    """`size`, rounded up to a multiple of 16 bytes."""
    check.one_of("get_tma_aligned_size", "element_size", element_size, (1, 2, 4, 8, 16))
    return align(size, 16 // element_size)


def _check(op: str, name: str, scales: Tensor, layouts: Sequence[str], types: Sequence[torch.dtype]) -> None:
    check.rank(op, name, scales, layouts)
    if scales.dtype not in types:
        raise TypeError(f"{op}: {name} must be {type_names(types)}, got {type_names([scales.dtype])}")


def get_mn_major_tma_aligned_tensor(a: Tensor) -> Tensor:
    """The same values `[(G,) mn, k]`, in contiguous columns that each start on 16 bytes."""
    _check("get_mn_major_tma_aligned_tensor", "a", a, ["mn,k", "G,mn,k"], SCALE_TYPES)
    *groups, mn, k = a.shape
    pitch = get_tma_aligned_size(mn, a.element_size())
    strides = (*[pitch * k] * len(groups), 1, pitch)
    return a if a.stride() == strides else a.new_empty_strided(a.shape, strides).copy_(a)


def _pack(scales: Tensor) -> Tensor:
    exponents = extend(scales.view(torch.int32) >> 23, -1, -scales.shape[-1] % 4).to(torch.uint8)
    return exponents.contiguous().view(-1, 4).view(torch.int32).view(*scales.shape[:-1], ceil_div(scales.shape[-1], 4))


def get_mn_major_tma_aligned_packed_ue8m0_tensor(a: Tensor) -> Tensor:
    """The exponents of `[(G,) mn, k]`, four of a row to an int32, in that same layout."""
    _check("get_mn_major_tma_aligned_packed_ue8m0_tensor", "a", a, ["mn,k", "G,mn,k"], [torch.float32])
    return get_mn_major_tma_aligned_tensor(_pack(a))


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(a: Tensor, ks_tensor: Tensor, ks: Sequence[int]) -> Tensor:
    """The exponents of `[blocks of k, mn]`, four of a column to an int32. Each group starts a new one."""
    op = "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor"
    _check(op, "a", a, ["k,mn"], [torch.float32])
    blocks = [ceil_div(k, BLOCK) for k in ks]
    if min(ks, default=0) < 0 or sum(blocks) != len(a):
        raise ValueError(f"{op}: ks must add up to the {len(a)} blocks of 128 that a has, got {ks}")
    return torch.cat([_pack(part.t()).t() for part in a.split(blocks or [0])]).contiguous()


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool = False,
    disable_ue8m0_cast: bool = False,
) -> Tensor:
    """Checks the shape of a factor's scales. Those of rows come back by columns, and those of blocks as they are."""
    op = "transform_sf_into_required_layout"
    _check(op, "sf", sf, ["mn,k" if num_groups is None else "G,mn,k"], SCALE_TYPES)
    check.one_of(op, "recipe", tuple(recipe), [(1, BLOCK, BLOCK), (1, 1, BLOCK)])
    if num_groups is not None and len(sf) != num_groups:
        raise ValueError(f"{op}: sf must have {num_groups} groups, got shape {list(sf.shape)}")
    rows_per_scale = recipe[0 if is_sfa else 1]
    check_scales(op, "sf", sf, ceil_div(mn, rows_per_scale), ceil_div(k, depth_per_word(sf)))
    return get_mn_major_tma_aligned_tensor(sf) if rows_per_scale == 1 else sf


def get_paged_mqa_logits_metadata(context_lens: Tensor, block_kv: int, num_sms: int) -> Tensor:
    """Zeros in the shape of DeepGEMM's schedule. Our kernel makes its own."""
    op = "get_paged_mqa_logits_metadata"
    check.rank(op, "context_lens", context_lens, ["B", "B,n"])
    return torch.zeros(check.count(op, "num_sms", num_sms) + 1, 2, dtype=torch.int32, device=context_lens.device)
