"""The attention kernels in plain PyTorch. Their further `options`, such as ALiBi, are those of `bands.attend`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.indices import blocks_at, readable, refuse, within
from ..._core.precision import wide
from .bands import Scoring, attend, check_offsets

Results = tuple[Tensor, Tensor, Tensor]


def _attend_by_batch(
    q: Tensor, k: Tensor, v: Tensor, ranges: Tensor, pages: Tensor, scoring: Scoring, **options: Any
) -> tuple[Tensor, Tensor]:
    offsets = torch.arange(q.shape[0] + 1, device=q.device) * q.shape[1]
    out, lse = attend(q.flatten(0, 1), k, v, offsets, ranges, pages, scoring, **options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()


def without_residual(out: Tensor, lse: Tensor) -> Results:
    """A reference's backward does not read out, so it keeps no residual of it."""
    return out, lse, out.new_empty(0)


def _check_pages(op: str, pages: Tensor, lengths: Tensor, cache: Tensor, name: str) -> None:
    room = pages.shape[1] * cache.shape[1]
    refuse(~within(lengths, room + 1), lengths, f"{op}: a length in {name} must lie between 0 and the {room} tokens")
    is_used = torch.arange(pages.shape[1], device=pages.device) * cache.shape[1] < lengths[:, None]
    expectation = f"{op}: within a length, block_table must name one of the {cache.shape[0]} blocks"
    refuse(is_used & ~within(pages, cache.shape[0]), pages, expectation)


def flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s_aux: Tensor | None,
    scale: float,
    left: int,
    right: int,
    softcap: float,
    keep_residual: bool = True,
    **options: Any,
) -> Results:
    rows = torch.arange(q.shape[0], device=q.device)
    ranges = torch.stack([rows * 0, rows * 0 + k.shape[1]], 1)
    scoring = Scoring(scale, left, right, softcap)
    return without_residual(*_attend_by_batch(q, k, v, ranges, rows[:, None], scoring, sinks=s_aux, **options))


def attend_packed(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    pages: Tensor | None,
    scoring: Scoring,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    check_offsets(op, "cu_seqlens_q", cu_seqlens_q, q.shape[0])
    check_offsets(op, "cu_seqlens_k", cu_seqlens_k, k.shape[0] if pages is None else None)
    ranges = torch.stack([cu_seqlens_k[:-1], cu_seqlens_k[1:]], 1)
    if pages is None:
        k, v, pages = k[None], v[None], torch.zeros_like(ranges[:, :1])
    else:
        ranges = ranges - ranges[:, :1]
        _check_pages(op, pages, ranges[:, 1], k, "cu_seqlens_k")
    return attend(q, k, v, cu_seqlens_q, ranges, pages, scoring, **options)


def flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    s_aux: Tensor | None,
    scale: float,
    left: int,
    right: int,
    softcap: float,
    keep_residual: bool = True,
    op: str = "flash_attn_varlen_func",
    **options: Any,
) -> Results:
    scoring = Scoring(scale, left, right, softcap)
    return without_residual(
        *attend_packed(op, q, k, v, cu_seqlens_q, cu_seqlens_k, None, scoring, sinks=s_aux, **options)
    )


def flash_attn_paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor,
    s_aux: Tensor | None,
    scale: float,
    left: int,
    right: int,
    softcap: float,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    op, scoring = "flash_attn_varlen_func", Scoring(scale, left, right, softcap)
    return attend_packed(op, q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, scoring, sinks=s_aux, **options)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[1]
    cos, sin = (wide(blocks_at(table, positions))[:, :, None] for table in (cos, sin))
    head = wide(x[..., : 2 * pairs])
    a, b = (head[..., ::2], head[..., 1::2]) if interleaved else (head[..., :pairs], head[..., pairs:])
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], -1 if interleaved else -2)
    return torch.cat([rotated.flatten(-2).to(x.dtype), x[..., 2 * pairs :]], -1)


def _cached_keys(
    op: str,
    q: Tensor,
    k_cache: Tensor,
    lengths: Tensor | None,
    rows: Tensor | None,
    starts: Tensor | None,
    pages: Tensor | None,
    added: int,
) -> tuple[Tensor, Tensor]:
    """Each sequence's pages, and the range of its keys once the new ones are added."""
    outers, page = k_cache.shape[:2]
    if rows is not None:
        refuse(~within(rows, outers), rows, f"{op}: cache_batch_idx must name one of the {outers} rows of the cache")
    if pages is None:
        pages = (torch.arange(q.shape[0], device=q.device) if rows is None else rows)[:, None]
    before = q.new_full(q.shape[:1], pages.shape[1] * page, dtype=torch.int64) if lengths is None else lengths.long()
    ends = before + added
    for count in (before, ends):
        _check_pages(op, pages, count, k_cache, "cache_seqlens")
    starts = torch.zeros_like(ends) if starts is None else starts.long()
    refuse((starts < 0) | (starts > ends), starts, f"{op}: cache_leftpad must lie between 0 and the sequence's length")
    return pages, torch.stack([starts, ends], 1)


def kv_cache_append(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_seqlens: Tensor,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    interleaved: bool,
    queries_advance: bool,
    op: str = "flash_attn_with_kvcache",
) -> Tensor:
    pages, _ = _cached_keys(op, q, k_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, k.shape[1])
    before, page = cache_seqlens.long()[:, None], k_cache.shape[1]
    at = before + torch.arange(k.shape[1], device=q.device)
    if rotary_cos is not None and rotary_sin is not None:
        query_at = before + torch.arange(q.shape[1], device=q.device) * int(queries_advance)
        for positions in (at, query_at):
            refuse(positions >= len(rotary_cos), positions, f"{op}: rotary_cos must have a row for each position")
        q = _rotated(q, rotary_cos, rotary_sin, query_at, interleaved)
        k = _rotated(k, rotary_cos, rotary_sin, at, interleaved)
    outer = pages.long().gather(1, at // page)
    if readable(at) and (outer * page + at % page).unique().numel() < at.numel():
        name = "block_table" if cache_batch_idx is None else "cache_batch_idx"
        raise ValueError(f"{op}: {name} must give each new key a slot of its own")
    k_cache[outer, at % page], v_cache[outer, at % page] = k, v
    return q


def flash_attn_cached(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    s_aux: Tensor | None,
    added: int,
    scale: float,
    left: int,
    right: int,
    softcap: float,
    op: str = "flash_attn_with_kvcache",
    **options: Any,
) -> tuple[Tensor, Tensor]:
    pages, ranges = _cached_keys(op, q, k_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table, added)
    scoring = Scoring(scale, left, right, softcap)
    return _attend_by_batch(q, k_cache, v_cache, ranges, pages, scoring, sinks=s_aux, **options)


def fused_paged_prefill_kernel(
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
        op, query, k, v, ends * query.shape[0], ends * k.shape[0], None, Scoring(scale, -1, 0, 0.0)
    )
    return out, lse.t().contiguous()
