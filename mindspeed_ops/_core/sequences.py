from __future__ import annotations

import itertools

from torch import Tensor

from .indices import entries
from .precision import wide


def spans_of(op: str, cu_seqlens: Tensor | None, tokens: int) -> list[tuple[int, int]]:
    """Where each sequence starts and ends along T. Reading cu_seqlens waits for the device."""
    offsets = [0, tokens] if cu_seqlens is None else entries(cu_seqlens)
    if offsets[0] != 0 or offsets[-1] != tokens or offsets != sorted(offsets):
        raise ValueError(f"{op}: cu_seqlens must rise from 0 to the {tokens} tokens, got {offsets}")
    return list(itertools.pairwise(offsets))


def empty_rule_results(
    q: Tensor, v: Tensor, output_final_state: bool, cu_seqlens: Tensor | None, head_first: bool = False, **_: object
) -> tuple[Tensor, Tensor | None]:
    """Of the gated delta rule, chunked or recurrent."""
    count = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    state = wide(v.new_empty(count, v.shape[1 if head_first else 2], q.shape[3], v.shape[3]))
    return v.new_empty(v.shape), state if output_final_state else None
