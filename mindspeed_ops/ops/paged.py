"""Copies of blocks out of, and between, paged key and value caches. They have no gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator
from .._samples import InPlace, Samples
from ..reference import paged as reference
from ._any_type import ANY_TYPE


def _gather_sample(s: Samples) -> dict[str, Any]:
    return {
        "key_cache": s.floats(7, 16, 3, 72, grad=False),
        "value_cache": s.floats(7, 16, 3, 72, grad=False),
        "block_tables": s.indices([5, 0, 3], [-1, -1, -1], [2, 6, -1], [5, 0, 1]),
        "context_lens": s.indices(48, 0, 17, 35),
    }


def _transfer_sample(s: Samples) -> dict[str, Any]:
    return {
        "src": s.floats(7, 16, 9, 72, grad=False),
        "dst": InPlace(s.floats(6, 16, 9, 72, grad=False)),
        "mapping": s.indices([6, 0], [-1, -1], [2, 4], [2, 1]),
    }


@operator(reference.paged_kv_gather, ("paged_kv_gather",), _gather_sample)
def paged_kv_gather(
    key_cache: Tensor, value_cache: Tensor, block_tables: Tensor, context_lens: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each sequence's keys and values as `[N, max_blocks * block_size, H, D]`, zero past its length.

    The caches are `[blocks, block_size, H, D]`, of any type, and each may have its own D. The entries of block_tables
    `[N, max_blocks]` that lie past a length may hold anything.
    """
    op = "paged_kv_gather"
    check.tensor(op, "key_cache", key_cache, dims="blocks,block_size,H,D", dtypes=ANY_TYPE)
    check.tensor(op, "value_cache", value_cache, beside=key_cache, dims="blocks,block_size,H,D", dtypes=ANY_TYPE)
    check.tensor(op, "value_cache", value_cache, shape=[*key_cache.shape[:3], value_cache.shape[3]], dtypes=ANY_TYPE)
    check.tensor(op, "block_tables", block_tables, beside=key_cache, dims="N,max_blocks", dtypes=check.INDEX_TYPES)
    sequences = block_tables.shape[:1]
    check.tensor(op, "context_lens", context_lens, beside=key_cache, shape=sequences, dtypes=check.INDEX_TYPES)
    if not has_kernel(op, key_cache, value_cache):
        return reference.paged_kv_gather(key_cache, value_cache, block_tables, context_lens)
    k, v = torch.ops.mindspeed_ops.paged_kv_gather(key_cache, value_cache, block_tables, context_lens)
    return k, v


@operator(reference.kv_block_transfer, ("kv_block_transfer",), _transfer_sample)
def kv_block_transfer(src: Tensor, dst: Tensor, mapping: Tensor) -> None:
    """In place, `dst[mapping[i, 1]] = src[mapping[i, 0]]`, for caches `[blocks, ...]` of any type.

    A pair with -1 on either side is skipped. No two pairs may write one block. src may be dst, or overlap it: every
    block is read before any is written.
    """
    op = "kv_block_transfer"
    check.tensor(op, "src", src, dims="...,block", dtypes=ANY_TYPE)
    check.tensor(op, "dst", dst, beside=src, dims="...,block", dtypes=[src.dtype])
    check.tensor(op, "dst", dst, shape=[dst.shape[0], *src.shape[1:]], dtypes=[src.dtype])
    check.tensor(op, "mapping", mapping, beside=src, dims="N,2", dtypes=check.INDEX_TYPES)
    check.tensor(op, "mapping", mapping, shape=[mapping.shape[0], 2], dtypes=check.INDEX_TYPES)
    # It returns nothing that could raise in a backward.
    if torch.is_grad_enabled() and (src.requires_grad or dst.requires_grad):
        name = "src" if src.requires_grad else "dst"
        raise RuntimeError(f"{op} has no gradient, and {name} requires one: call it under torch.no_grad()")
    if not has_kernel(op, src):
        return reference.kv_block_transfer(src, dst, mapping)
    torch.ops.mindspeed_ops.kv_block_transfer(src, dst, mapping)
