"""Attention over packed queries, for every layout of the keys. It holds the scores of a few hundred queries at once."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._core.indices import blocks_at, entries, refuse
from ..._core.opaque import opaque
from ..._core.precision import wide

QUERIES_AT_ONCE = 512
SPARSE_BLOCK = 64


class Scoring(NamedTuple):
    scale: float
    # Below zero, a side of the window has no end.
    left: int
    right: int
    softcap: float

    @staticmethod
    def of(q: Tensor, scale: float | None, causal: bool, window: tuple[int, int], softcap: float) -> Scoring:
        return Scoring(q.shape[-1] ** -0.5 if scale is None else scale, window[0], 0 if causal else window[1], softcap)


def check_offsets(op: str, name: str, offsets: Tensor, tokens: int | None) -> None:
    refuse(offsets[:1] != 0, offsets[:1], f"{op}: {name} must start at 0")
    refuse(offsets[1:] < offsets[:-1], offsets[1:], f"{op}: {name} must not decrease")
    if tokens is not None:
        refuse(offsets > tokens, offsets, f"{op}: {name} must end within the {tokens} tokens")


def _empty_results(q: Tensor, v: Tensor, **_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(*q.shape[:2], v.shape[-1]), wide(q.new_empty(q.shape[1], q.shape[0]))


def _recomputed(function: Any) -> Any:
    """The backward then keeps no scores. torch.func has no such means."""
    if not torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():
        return function
    return functools.partial(checkpoint, function, use_reentrant=False, preserve_rng_state=False)


@opaque(_empty_results)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_offsets: Tensor,
    key_ranges: Tensor,
    pages: Tensor,
    sinks: Tensor | None,
    slopes: Tensor | None,
    chosen: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    dense_len: int,
    scale: float,
    left: int,
    right: int,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    heads, group = q.shape[1], q.shape[1] // k.shape[2]
    sink = wide(q.new_full((heads,), -torch.inf)) if sinks is None else sinks.to(wide(q[:0]).dtype)
    bands, offsets = [], entries(query_offsets)

    def attend_to(
        first: int, queries: Tensor, keys: Tensor, values: Tensor, lag: int, slope: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        scores = scale * torch.einsum("ingd,jnd->ngij", wide(queries).unflatten(1, (-1, group)), keys).flatten(0, 1)
        if softcap > 0:
            scores = softcap * torch.tanh(scores / softcap)
        key_at = torch.arange(keys.shape[0], device=q.device)
        ahead = key_at - lag - torch.arange(queries.shape[0], device=q.device)[:, None]
        if slope is not None:
            scores = scores - slope[:, None, None] * ahead.abs()
        seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        if chosen is not None and keys.shape[0] >= dense_len:
            blocks = torch.arange(-(-keys.shape[0] // SPARSE_BLOCK), device=q.device)
            listed = (chosen[:, first : first + queries.shape[0], :, None] == blocks).any(2)
            seen = seen & listed[..., key_at // SPARSE_BLOCK].repeat_interleave(group, 0)
        logits = torch.cat([scores.masked_fill(~seen, -torch.inf), sink[:, None, None].expand(*scores.shape[:2], 1)], 2)
        is_empty = (logits == -torch.inf).all(2, keepdim=True)
        logits = logits.masked_fill(is_empty, 0)
        weights = logits.softmax(2).masked_fill(is_empty, 0)[..., :-1]
        if seed is not None:
            # The backward runs this again, and must drop the same weights.
            generator = torch.Generator(q.device).manual_seed(int(seed) + first)
            kept = torch.rand(weights.shape, generator=generator, device=q.device) >= dropout_p
            weights = weights * kept / (1 - dropout_p)
        out = torch.einsum("ngij,jnd->ingd", weights.unflatten(0, (-1, group)), values).flatten(1, 2)
        return out, logits.logsumexp(2).masked_fill(is_empty[..., 0], -torch.inf)

    for index, (begin, end) in enumerate(map(entries, key_ranges)):
        page = max(k.shape[1], 1)
        used = pages[index, : -(-end // page)]
        keys, values = (
            wide((x[0] if x.shape[0] == 1 and end <= page else blocks_at(x, used).flatten(0, 1))[begin:end])
            for x in (k, v)
        )
        start, stop = offsets[index : index + 2]
        for first in range(start, stop, QUERIES_AT_ONCE):
            queries = q[first : min(first + QUERIES_AT_ONCE, stop)]
            run = _recomputed(attend_to) if keys.shape[0] > QUERIES_AT_ONCE else attend_to
            slope = None if slopes is None else slopes[index]
            bands.append(run(first, queries, keys, values, keys.shape[0] - stop + first, slope))
    # The tokens past the last offset see nothing.
    bands.append(
        attend_to(offsets[-1], q[offsets[-1] :], wide(k[:0].flatten(0, 1)), wide(v[:0].flatten(0, 1)), 0, None)
    )
    outs, lses = zip(*bands, strict=True)
    return torch.cat(outs).to(q.dtype), torch.cat(lses, 1)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_offsets: Tensor,
    key_ranges: Tensor,
    pages: Tensor,
    scoring: Scoring,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    chosen: Tensor | None = None,
    dense_len: int = 0,
) -> tuple[Tensor, Tensor]:
    """Returns out, and lse as `[Hq, T]`, for q of `[T, Hq, D]`.

    k and v are `[pages, tokens, Hk, D]`. Sequence n has the keys `key_ranges[n]` of the pages `pages[n]`, end to end.
    One of `dense_len` keys or more sees only its `chosen` blocks.
    """
    seed = torch.randint(2**62, ()) if dropout_p > 0 else None
    slopes = None if slopes is None else slopes.expand(key_ranges.shape[0], -1)
    return _attention(
        q, k, v, query_offsets, key_ranges, pages, sinks, slopes, chosen, seed, dropout_p, dense_len, *scoring
    )
