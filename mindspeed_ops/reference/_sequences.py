from __future__ import annotations

import itertools

from torch import Tensor


def spans_of(op: str, cu_seqlens: Tensor | None, tokens: int) -> list[tuple[int, int]]:
    """Where each sequence starts and ends along T. Reading cu_seqlens waits for the device."""
    offsets = [0, tokens] if cu_seqlens is None else cu_seqlens.tolist()
    if offsets[0] != 0 or offsets[-1] != tokens or offsets != sorted(offsets):
        raise ValueError(f"{op}: cu_seqlens must rise from 0 to the {tokens} tokens, got {offsets}")
    return list(itertools.pairwise(offsets))
