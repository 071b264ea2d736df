"""Small steps on the lists of keys that `sparse_mla` takes. Padding is -1 in all that they return."""

from __future__ import annotations

import torch
from torch import Tensor


def listed(starts: Tensor, ends: Tensor, length: int) -> Tensor:
    """Each range as an int32 list of `length` slots, from its start on."""
    keys = starts.int()[..., None] + torch.arange(length, dtype=torch.int32, device=starts.device)
    return torch.where(keys < ends[..., None], keys, -1)


def shifted(indices: Tensor, shifts: Tensor) -> Tensor:
    """Adds one number to the keys of each list."""
    return torch.where(indices >= 0, indices + shifts.to(indices.dtype)[..., None], -1)


def sequence_of_each(offsets: Tensor, tokens: int) -> Tensor:
    """Each token's sequence. The tokens past the last offset count as the last sequence's."""
    # A search or a sum of int64 would run on the chip's AI CPU.
    starts = offsets[1:-1].clamp(0, tokens).long()
    ones = torch.ones_like(starts, dtype=torch.int32)
    return ones.new_zeros(tokens + 1).index_add(0, starts, ones)[:-1].cumsum(0, dtype=torch.int32)
