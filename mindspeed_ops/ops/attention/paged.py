"""Copies of blocks out of, and between, paged key and value caches. They have no gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.dispatch import Call, InPlaceError
from ..._core.operators import operator
from ..._core.samples import InPlace, Samples
from ..._core.tensors import Tensors, any_type, indices
from . import paged_reference as reference

GATHER = Tensors(
    {
        "key_cache": any_type("blocks,block_size,H,Dk"),
        "value_cache": any_type("blocks,block_size,H,Dv"),
        "block_tables": indices("N,max_blocks"),
        "context_lens": indices("N"),
    },
    kernels=["paged_kv_gather.kernel"],
)
TRANSFER = Tensors(
    {"src": any_type("sources,..."), "dst": any_type("targets,...", like="src"), "mapping": indices("N,2")},
    kernels=["kv_block_transfer.kernel"],
)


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


@operator(reference.paged_kv_gather, GATHER.kernels, _gather_sample, results="(Tensor k, Tensor v)")
def paged_kv_gather(
    key_cache: Tensor, value_cache: Tensor, block_tables: Tensor, context_lens: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns each sequence's keys and values as `[N, max_blocks * block_size, H, D]`, zero past its length.

    The caches are `[blocks, block_size, H, D]`, of any type, and each may have its own D. The entries of block_tables
    `[N, max_blocks]` that lie past a length may hold anything.
    """
    call = Call(
        "paged_kv_gather",
        GATHER,
        key_cache=key_cache,
        value_cache=value_cache,
        block_tables=block_tables,
        context_lens=context_lens,
    )
    if not call.has_kernel():
        return reference.paged_kv_gather(key_cache, value_cache, block_tables, context_lens)
    k, v = torch.ops.mindspeed_ops.paged_kv_gather.kernel(key_cache, value_cache, block_tables, context_lens)
    return k, v


@operator(reference.kv_block_transfer, TRANSFER.kernels, _transfer_sample, overwrites=("dst",))
def kv_block_transfer(src: Tensor, dst: Tensor, mapping: Tensor) -> None:
    """In place, `dst[mapping[i, 1]] = src[mapping[i, 0]]`, for caches `[blocks, ...]` of any type.

    A pair with -1 on either side is skipped. No two pairs may write one block. src may be dst, or overlap it: every
    block is read before any is written.
    """
    op = "kv_block_transfer"
    call = Call(op, TRANSFER, src=src, dst=dst, mapping=mapping)
    # It returns nothing that could raise in a backward.
    if torch.is_grad_enabled() and src.requires_grad:
        raise InPlaceError(f"{op} has no gradient, and src requires one: call it under torch.no_grad()")
    if not call.has_kernel():
        return reference.kv_block_transfer(src, dst, mapping)
    torch.ops.mindspeed_ops.kv_block_transfer.kernel(src, dst, mapping)
