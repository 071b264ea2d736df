from __future__ import annotations

import torch
from torch import Tensor

from ..._core.indices import blocks_at, readable, refuse, within
from ..._core.precision import wide
from .bands import Scoring, attend, check_offsets


def results_of(out: Tensor, lse: Tensor, return_attn_probs: bool) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """The third result is flash-attention's aid for testing dropout. Ours is empty."""
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def _attend_by_batch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ranges: Tensor,
    pages: Tensor,
    scoring: Scoring,
    sinks: Tensor | None,
    slopes: Tensor | None,
    dropout_p: float = 0.0,
    chosen: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    offsets = torch.arange(q.shape[0] + 1, device=q.device) * q.shape[1]
    out, lse = attend(q.flatten(0, 1), k, v, offsets, ranges, pages, scoring, sinks, slopes, dropout_p, chosen)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()


def _check_pages(op: str, pages: Tensor, lengths: Tensor, cache: Tensor, name: str) -> None:
    room = pages.shape[1] * cache.shape[1]
    refuse(~within(lengths, room + 1), lengths, f"{op}: a length in {name} must lie between 0 and the {room} tokens")
    is_used = torch.arange(pages.shape[1], device=pages.device) * cache.shape[1] < lengths[:, None]
    expectation = f"{op}: within a length, block_table must name one of the {cache.shape[0]} blocks"
    refuse(is_used & ~within(pages, cache.shape[0]), pages, expectation)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    rows = torch.arange(q.shape[0], device=q.device)
    ranges = torch.stack([rows * 0, rows * 0 + k.shape[1]], 1)
    scoring = Scoring.of(q, softmax_scale, causal, window_size, softcap)
    results = _attend_by_batch(q, k, v, ranges, rows[:, None], scoring, s_aux, alibi_slopes, dropout_p)
    return results_of(*results, return_attn_probs)


def attend_packed(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    pages: Tensor | None,
    scoring: Scoring,
    sinks: Tensor | None,
    slopes: Tensor | None,
    dropout_p: float,
    chosen: Tensor | None = None,
    dense_len: int = 0,
) -> tuple[Tensor, Tensor]:
    check_offsets(op, "cu_seqlens_q", cu_seqlens_q, q.shape[0])
    check_offsets(op, "cu_seqlens_k", cu_seqlens_k, k.shape[0] if pages is None else None)
    ranges = torch.stack([cu_seqlens_k[:-1], cu_seqlens_k[1:]], 1)
    if pages is None:
        k, v, pages = k[None], v[None], torch.zeros_like(ranges[:, :1])
    else:
        ranges = ranges - ranges[:, :1]
        _check_pages(op, pages, ranges[:, 1], k, "cu_seqlens_k")
    return attend(q, k, v, cu_seqlens_q, ranges, pages, scoring, sinks, slopes, dropout_p, chosen, dense_len)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    op, scoring = "flash_attn_varlen_func", Scoring.of(q, softmax_scale, causal, window_size, softcap)
    results = attend_packed(
        op, q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, scoring, s_aux, alibi_slopes, dropout_p
    )
    return results_of(*results, return_attn_probs)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[1]
    cos, sin = (wide(blocks_at(table, positions))[:, :, None] for table in (cos, sin))
    head = wide(x[..., : 2 * pairs])
    a, b = (head[..., ::2], head[..., 1::2]) if interleaved else (head[..., :pairs], head[..., pairs:])
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)


def lengths_of(cache_seqlens: Tensor | int, q: Tensor) -> Tensor:
    if isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    return torch.full(q.shape[:1], cache_seqlens, dtype=torch.int64, device=q.device)


def attend_cached(
    op: str,
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor | None, Tensor | None],
    tables: tuple[Tensor | None, Tensor | None],
    cache_seqlens: Tensor | int | None,
    rows: Tensor | None,
    starts: Tensor | None,
    pages: Tensor | None,
    scoring: Scoring,
    interleaved: bool,
    sinks: Tensor | None,
    slopes: Tensor | None,
    chosen: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    (k_cache, v_cache), (k, v), (cos, sin) = caches, new, tables
    outers, page = k_cache.shape[:2]
    if rows is not None:
        refuse(~within(rows, outers), rows, f"{op}: cache_batch_idx must name one of the {outers} rows of the cache")
    if pages is None:
        pages = (torch.arange(q.shape[0], device=q.device) if rows is None else rows)[:, None]
    before = lengths_of(pages.shape[1] * page if cache_seqlens is None else cache_seqlens, q).long()
    ends = before + (0 if k is None else k.shape[1])
    for lengths in (before, ends):
        _check_pages(op, pages, lengths, k_cache, "cache_seqlens")
    starts = torch.zeros_like(ends) if starts is None else starts.long()
    refuse((starts < 0) | (starts > ends), starts, f"{op}: cache_leftpad must lie between 0 and the sequence's length")
    if k is not None and v is not None:
        at = before[:, None] + torch.arange(k.shape[1], device=q.device)
        if cos is not None and sin is not None:
            advances = scoring.left >= 0 or scoring.right >= 0
            query_at = before[:, None] + torch.arange(q.shape[1], device=q.device) * int(advances)
            for positions in (at, query_at):
                refuse(positions >= cos.shape[0], positions, f"{op}: rotary_cos must have a row for each position")
            q, k = _turned(q, cos, sin, query_at, interleaved), _turned(k, cos, sin, at, interleaved)
        outer = pages.long().gather(1, at // page)
        if readable(at) and (outer * page + at % page).unique().numel() < at.numel():
            name = "block_table" if rows is None else "cache_batch_idx"
            raise ValueError(f"{op}: {name} must give each new key a slot of its own")
        k_cache[outer, at % page], v_cache[outer, at % page] = k, v
    return _attend_by_batch(
        q, k_cache, v_cache, torch.stack([starts, ends], 1), pages, scoring, sinks, slopes, 0.0, chosen
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    out, lse = attend_cached(
        "flash_attn_with_kvcache",
        q,
        (k_cache, v_cache),
        (k, v),
        (rotary_cos, rotary_sin),
        cache_seqlens,
        cache_batch_idx,
        cache_leftpad,
        block_table,
        Scoring.of(q, softmax_scale, causal, window_size, softcap),
        rotary_interleaved,
        s_aux,
        alibi_slopes,
    )
    return (out, lse) if return_softmax_lse else out


def fused_paged_prefill(
    query: Tensor,
    key_new: Tensor,
    value_new: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_len: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    op, page = "fused_paged_prefill", value_cache.shape[3]
    if not 0 <= context_len <= (room := block_table.shape[0] * page):
        raise ValueError(
            f"{op}: context_len must lie between 0 and the {room} tokens that block_table holds, got {context_len}"
        )
    used, blocks = block_table[: (context_len + page - 1) // page], key_cache.shape[0]
    refuse(~within(used, blocks), used, f"{op}: within context_len, block_table must name one of the {blocks} blocks")
    keys = blocks_at(key_cache, used).permute(0, 3, 1, 2, 4).flatten(3).flatten(0, 1)[:context_len]
    values = blocks_at(value_cache, used).permute(0, 3, 1, 2).flatten(0, 1)[:context_len]
    k, v = torch.cat([keys, key_new]), torch.cat([values, value_new])
    ends = torch.arange(2, device=query.device)
    out, lse = attend_packed(
        op, query, k, v, ends * query.shape[0], ends * k.shape[0], None, Scoring(scale, -1, 0, 0.0), None, None, 0.0
    )
    return out, lse.t().contiguous()
