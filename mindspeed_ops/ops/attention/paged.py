"""Copies of blocks out of, and between, paged key and value caches. They have no gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.dispatch import Call, InPlaceError
from ..._core.indices import blocks_at, readable, refuse, within
from ..._core.operators import operator
from ..._core.samples import InPlace, Samples
from ..._core.tensors import Tensors, any_type, indices

GATHER = Tensors(
    {
        "key_cache": any_type("blocks,block_size,H,Dk"),
        "value_cache": any_type("blocks,block_size,H,Dv"),
        "block_tables": indices("N,max_blocks"),
        "context_lens": indices("N"),
    },
    kernels=["paged_kv_gather_kernel"],
)
TRANSFER = Tensors(
    {"src": any_type("sources,..."), "dst": any_type("targets,...", like="src"), "mapping": indices("N,2")},
    kernels=["kv_block_transfer_kernel"],
)


def paged_kv_gather_kernel(
    key_cache: Tensor, value_cache: Tensor, block_tables: Tensor, context_lens: Tensor
) -> tuple[Tensor, Tensor]:
    op = "paged_kv_gather"
    blocks, block_size = key_cache.shape[:2]
    tokens = block_tables.shape[1] * block_size
    expectation = f"{op}: context_lens must lie between 0 and the {tokens} tokens that a row of block_tables holds"
    refuse(~within(context_lens, tokens + 1), context_lens, expectation)
    used = torch.arange(tokens, device=key_cache.device) < context_lens[:, None]
    ids = block_tables.repeat_interleave(block_size, dim=1)
    refuse(
        used & ~within(ids, blocks), ids, f"{op}: within a length, block_tables must name one of the {blocks} blocks"
    )

    def gather(cache: Tensor) -> Tensor:
        return torch.where(used[..., None, None], blocks_at(cache, block_tables).flatten(1, 2), cache.new_zeros(()))

    return gather(key_cache), gather(value_cache)


def kv_block_transfer_kernel(src: Tensor, dst: Tensor, mapping: Tensor) -> None:
    op = "kv_block_transfer"
    sources, targets = mapping.long().unbind(1)
    refuse(
        ~(within(sources + 1, src.shape[0] + 1) & within(targets + 1, dst.shape[0] + 1)),
        mapping,
        f"{op}: mapping must pair one of the {src.shape[0]} blocks of src with one of the {dst.shape[0]} of dst, "
        "or hold -1",
    )
    live = within(sources, src.shape[0]) & within(targets, dst.shape[0])
    if readable(mapping):
        written, counts = targets[live].unique(return_counts=True)
        refuse(counts > 1, written, f"{op}: mapping must write each block of dst at most once")
    if min(mapping.shape[0], src.shape[0], dst.shape[0]) == 0:
        return
    # Dropping the padding would wait for the device. It repeats a live pair instead, or leaves block 0 as it is.
    stand_in = torch.where(live, torch.arange(mapping.shape[0], device=mapping.device), live.int().argmax())
    dst[(targets * live)[stand_in]] = torch.where(live.any(), src[(sources * live)[stand_in]], dst[:1])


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


@operator(GATHER.kernels, _gather_sample, results="(Tensor k, Tensor v)")
def paged_kv_gather(
    key_cache: Tensor, value_cache: Tensor, block_tables: Tensor, context_lens: Tensor
) -> tuple[Tensor, Tensor]:
    """Copies each sequence's keys and values out of paged caches.

    Args:
        key_cache: `[blocks, block_size, H, D]`, of any type.
        value_cache: The same layout, with its own `D` and type.
        block_tables: Each sequence's blocks, `[N, max_blocks]`. Entries past its length may hold anything.
        context_lens: Each sequence's length, `[N]`.

    Returns:
        `(k, v)`, each `[N, max_blocks * block_size, H, D]`, with zeros past each length.
    """
    call = Call(
        "paged_kv_gather",
        GATHER,
        key_cache=key_cache,
        value_cache=value_cache,
        block_tables=block_tables,
        context_lens=context_lens,
    )
    return call.choose(paged_kv_gather_kernel)(key_cache, value_cache, block_tables, context_lens)


@operator(TRANSFER.kernels, _transfer_sample, overwrites=("dst",))
def kv_block_transfer(src: Tensor, dst: Tensor, mapping: Tensor) -> None:
    """Copies blocks between paged caches, in place: `dst[mapping[i, 1]] = src[mapping[i, 0]]`.

    Args:
        src: A cache, `[blocks, ...]`, of any type.
        dst: A cache on the same device, with blocks of the same shape and type. It may be `src` or overlap it, since
            every block is read before any is written.
        mapping: Pairs of block numbers, `[pairs, 2]`. A pair with -1 on either side is skipped. No two pairs may have
            the same destination.
    """
    op = "kv_block_transfer"
    call = Call(op, TRANSFER, src=src, dst=dst, mapping=mapping)
    # It returns nothing that could raise in a backward.
    if torch.is_grad_enabled() and src.requires_grad:
        raise InPlaceError(f"{op} has no gradient, and src requires one: call it under torch.no_grad()")
    call.choose(kv_block_transfer_kernel)(src, dst, mapping)
