from __future__ import annotations

import torch
from torch import Tensor

from ..._core.indices import blocks_at, readable, refuse, within


def paged_kv_gather(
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


def kv_block_transfer(src: Tensor, dst: Tensor, mapping: Tensor) -> None:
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
