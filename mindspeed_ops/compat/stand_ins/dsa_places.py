"""CANN's sparse attention counts keys from each sequence's start, and ours from the tensor's. None of this syncs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core import checks as check
from ...ops.sparse_attention.dsa import lightning_indexer
from ...ops.sparse_attention.dsa_lists import sequence_of_each, shifted

Lengths = Tensor | Sequence[int] | None


def _integers(values: Tensor | Sequence[int], like: Tensor) -> Tensor:
    return torch.as_tensor(values).to(like.device, torch.int32)


def last(values: Tensor, count: int) -> Tensor:
    """Callers give offsets with or without their leading zero, so lists line up at their ends. Zeros fill the front."""
    return F.pad(values.int(), (count - values.shape[0], 0))


@dataclass(frozen=True)
class Spans:
    """Where each sequence lies among flat tokens."""

    starts: Tensor
    lengths: Tensor

    @staticmethod
    def of_rows(x: Tensor, lengths: Lengths = None) -> Spans:
        """For `[B, S, ...]`. One length may stand for all the rows."""
        starts = x.shape[1] * torch.arange(x.shape[0], dtype=torch.int32, device=x.device)
        given = torch.full_like(starts, x.shape[1]) if lengths is None else _integers(lengths, x)
        return Spans(starts, given.clamp(max=x.shape[1]).expand_as(starts))

    @staticmethod
    def of_ends(x: Tensor, ends: Tensor | Sequence[int], count: int) -> Spans:
        offsets = last(_integers(ends, x), count + 1)
        return Spans(offsets[:-1], offsets.diff())


def spans_of(op: str, layout: str, q: Tensor, k: Tensor, for_q: Lengths, for_k: Lengths) -> tuple[Spans, Spans]:
    """Beside BSND the two lists are the rows' lengths, and beside TND the sequences' ends."""
    check.one_of(op, "the layout", layout, ("BSND", "TND"))
    if layout == "BSND":
        return Spans.of_rows(q, for_q), Spans.of_rows(k, for_k)
    if for_q is None or for_k is None:
        raise ValueError(f"{op}: the layout TND needs the offsets of the queries and of the keys")
    count = max(len(for_q), len(for_k))
    return Spans.of_ends(q, for_q, count), Spans.of_ends(k, for_k, count)


@dataclass(frozen=True)
class Seen:
    """The range of flat keys that each query sees."""

    starts: Tensor
    ends: Tensor

    @staticmethod
    def causally(tokens: int, queries: Spans, keys: Spans, ratio: int = 1, raw_lengths: Tensor | None = None) -> Seen:
        """The queries are the last of their sequence's `raw_lengths` tokens, and `ratio` of those make a key."""
        sequence = sequence_of_each(F.pad(queries.starts, (0, 1)), tokens)
        raw = keys.lengths if raw_lengths is None else raw_lengths
        ends, raw, starts, lengths = (
            values.index_select(0, sequence)
            for values in (queries.starts + queries.lengths, raw, keys.starts, keys.lengths)
        )
        later = ends - 1 - torch.arange(tokens, dtype=torch.int32, device=ends.device)
        counts = torch.minimum((raw - later).clamp(min=0) // ratio, lengths)
        return Seen(starts, starts + counts.masked_fill(later < 0, 0))

    def among_all(self, indices: Tensor) -> Tensor:
        """Flat lists, without the keys that a query cannot see."""
        lists = indices.reshape(self.starts.shape[0], indices.shape[-1]).int()
        return shifted(lists.masked_fill(lists >= (self.ends - self.starts)[:, None], -1), self.starts)

    def best(self, q: Tensor, k: Tensor, weights: Tensor, topk: int) -> tuple[Tensor, Tensor]:
        """Lists that count from each sequence's start, and their scores: `[T, topk]` for flat tensors."""
        indices, scores = lightning_indexer(q.detach(), k.detach(), weights.detach(), topk, self.starts, self.ends)
        return shifted(indices, -self.starts), scores


def flat_heads(x: Tensor) -> Tensor:
    """`[..., H, D]` as `[T, H, D]`."""
    return x.flatten(0, -3)


def flat_rows(op: str, name: str, x: Tensor) -> Tensor:
    """`[..., 1, D]` as `[T, D]`."""
    if x.shape[-2] != 1:
        raise ValueError(f"{op}: {name} must have one head, got the shape {list(x.shape)}")
    return x.flatten(0, -2)
