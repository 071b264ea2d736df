from __future__ import annotations

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.indices import entries, refuse
from ..._core.opaque import opaque
from ..._core.precision import wide
from ..attention.attention_reference import attend_cached, attend_packed, results_of
from ..attention.bands import QUERIES_AT_ONCE, SPARSE_BLOCK, Scoring, check_offsets

# Of the fine windows in stage 1. The coarse ones are this many times as long and as far apart.
STRIDE, COARSENESS = 16, 4


def _spans(offsets: Tensor) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise(entries(offsets))]


def _check_longest(op: str, bound: str, offsets: Tensor, most: int) -> None:
    refuse(offsets.diff() > most, offsets.diff(), f"{op}: {bound} must cover each sequence of cu_seqlens_k")


def _check_blocks(op: str, bound: str, offsets: Tensor, cache_lens: Tensor, tokens: int) -> None:
    ends = offsets.diff() + cache_lens
    refuse((offsets.diff() > 0) & (ends > tokens), ends, f"{op}: {bound} must cover each sequence with its cache")


def _check_queries(op: str, offsets: Tensor, tokens: int, cache_lens: Tensor) -> None:
    check_offsets(op, "cu_seqlens_q", offsets, tokens)
    refuse(cache_lens < 0, cache_lens, f"{op}: cache_lens must be zero or more")


@opaque(lambda k, offsets, stride, **_: (k.new_empty(k.shape[0] // stride, *k.shape[1:]), torch.empty_like(offsets)))
def _compressed(k: Tensor, offsets: Tensor, size: int, stride: int) -> tuple[Tensor, Tensor]:
    means, ends = k.new_zeros(k.shape[0] // stride, *k.shape[1:]), [0]
    for keys in (k[span] for span in _spans(offsets)):
        ends.append(ends[-1] + max(0, (keys.shape[0] - size) // stride + 1))
        if keys.shape[0] >= size:
            means[ends[-2] : ends[-1]] = wide(keys).unfold(0, size, stride).mean(3)
    return means, offsets.new_tensor(ends)


def compress_k(k: Tensor, cu_seqlens: Tensor, kernel_size: int = 32, kernel_stride: int = 16) -> tuple[Tensor, Tensor]:
    check_offsets("compress_k", "cu_seqlens", cu_seqlens, k.shape[0])
    return _compressed(k, cu_seqlens, kernel_size, kernel_stride)


def _logits(q: Tensor, keys: Tensor, tokens: slice, scale: float, stride: int, cached: int) -> Tensor:
    """`[Hk, G, tokens, windows]`, for some of a sequence's queries. With a stride of zero, nothing is masked."""
    logits = scale * torch.einsum("ingd,jnd->ngij", wide(q[tokens]).unflatten(1, (keys.shape[1], -1)), wide(keys))
    if stride == 0:
        return logits
    count, index = keys.shape[0], cached + torch.arange(q.shape[0], device=q.device)[tokens, None]
    seen = (index + 1) // stride - 1 + count - max(cached + q.shape[0] - stride + 1, 0) // stride
    return logits.masked_fill(torch.arange(count, device=q.device) >= seen, -torch.inf)


def _group_scores(
    q: Tensor, fine: Tensor, coarse: Tensor, tokens: slice, scale: float, stride: int, cached: int = 0
) -> Tensor:
    """The queries see what they would in a prefill with `cached` more in front."""
    coarse_stride = stride if fine.shape[0] == coarse.shape[0] else COARSENESS * stride
    lse = _logits(q, coarse, tokens, scale, coarse_stride, cached).logsumexp(3, keepdim=True)
    weights = (_logits(q, fine, tokens, scale, stride, cached) - lse.masked_fill(lse == -torch.inf, torch.inf)).exp()
    return weights.sum(1).clamp(max=torch.finfo(q.dtype).max).to(q.dtype)


def _bands(tokens: int) -> list[slice]:
    return [slice(first, min(first + QUERIES_AT_ONCE, tokens)) for first in range(0, tokens, QUERIES_AT_ONCE)]


@opaque(lambda q, k1, width, **_: q.new_empty(k1.shape[1], q.shape[0], width))
def _window_scores(
    q: Tensor,
    k1: Tensor,
    k2: Tensor,
    offsets: Tensor,
    offsets1: Tensor,
    offsets2: Tensor,
    width: int,
    scale: float,
    stride: int,
) -> Tensor:
    scores = q.new_zeros(k1.shape[1], q.shape[0], width)
    for rows, fine, coarse in zip(*map(_spans, (offsets, offsets1, offsets2)), strict=True):
        for band in _bands(rows.stop - rows.start):
            part = _group_scores(q[rows], k1[fine], k2[coarse], band, scale, stride)[..., :width]
            scores[:, rows][:, band, : part.shape[2]] = part
    return scores


def infllmv2_attn_stage1(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_seqlens_v: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = True,
    block_table: Tensor | None = None,
) -> Tensor:
    op, offsets = "infllmv2_attn_stage1", (cu_seqlens_q, cu_seqlens_k, cu_seqlens_v)
    for name, tensor, ends in zip("qkv", (q, k, v), offsets, strict=True):
        check_offsets(op, f"cu_seqlens_{name}", ends, tensor.shape[0])
    _check_longest(op, "max_seqlen_k", cu_seqlens_k, max_seqlen_k)
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    return _window_scores(q, k, v, *offsets, max_seqlen_k, scale, STRIDE if causal else 0)


def _own_blocks(tokens: slice, cached: int, block_size: int, like: Tensor) -> Tensor:
    return (torch.arange(tokens.start, tokens.stop, device=like.device)[:, None] + cached) // block_size


def _pool(scores: Tensor, own: Tensor, blocks: int, local_blocks: int, init_blocks: int, ratio: int) -> Tensor:
    padded = F.pad(scores, (1, ratio * (blocks + 1)), value=-torch.inf)
    block = torch.arange(blocks, device=scores.device)
    is_forced = (block < init_blocks) | ((block <= own) & (own - block <= local_blocks))
    return padded.unfold(2, ratio + 1, ratio)[:, :, :blocks].amax(3).masked_fill(is_forced, torch.inf)


@opaque(lambda scores, blocks, **_: scores.new_empty(*scores.shape[:2], blocks))
def _pooled(
    scores: Tensor,
    offsets: Tensor,
    window_offsets: Tensor,
    cache_lens: Tensor,
    blocks: int,
    local_blocks: int,
    init_blocks: int,
    block_size: int,
    stride: int,
) -> Tensor:
    pooled = scores.new_full([*scores.shape[:2], blocks], -torch.inf)
    for rows, count, cached in zip(_spans(offsets), entries(window_offsets.diff()), entries(cache_lens), strict=True):
        own = _own_blocks(slice(0, rows.stop - rows.start), cached, block_size, scores)
        pooled[:, rows] = _pool(scores[:, rows, :count], own, blocks, local_blocks, init_blocks, block_size // stride)
    return pooled


def pooled_width(cache_lens: Tensor, max_seqlen_q: int, max_context_len: int | None, block_size: int) -> int:
    if max_context_len is None:
        max_context_len = max_seqlen_q + max([0, *entries(cache_lens)])
    return (max_context_len + block_size - 1) // block_size


def max_pooling_1d_varlen(
    input: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cache_lens: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    local_blocks: int,
    init_blocks: int,
    block_size: int = 64,
    stride: int = 16,
    *,
    max_context_len: int | None = None,
) -> Tensor:
    op, blocks = "max_pooling_1d_varlen", pooled_width(cache_lens, max_seqlen_q, max_context_len, block_size)
    _check_queries(op, cu_seqlens_q, input.shape[1], cache_lens)
    check_offsets(op, "cu_seqlens_k", cu_seqlens_k, None)
    _check_longest(op, "the width of input", cu_seqlens_k, input.shape[2])
    _check_blocks(op, "max_seqlen_q or max_context_len", cu_seqlens_q, cache_lens, blocks * block_size)
    return _pooled(input, cu_seqlens_q, cu_seqlens_k, cache_lens, blocks, local_blocks, init_blocks, block_size, stride)


def max_pooling_1d(
    input: Tensor, cache_len: int, local_blocks: int, init_blocks: int, block_size: int = 64, stride: int = 16
) -> Tensor:
    own = _own_blocks(slice(0, input.shape[1]), cache_len, block_size, input)
    blocks = (input.shape[1] + cache_len + block_size - 1) // block_size
    return _pool(input, own, blocks, local_blocks, init_blocks, block_size // stride)


def _best(scores: Tensor, own: Tensor, topk: int) -> Tensor:
    is_future = torch.arange(scores.shape[2], device=scores.device) > own
    ranked = scores.masked_fill(is_future | scores.isnan(), -torch.inf).sort(stable=True, descending=True).indices
    best = ranked[..., :topk].sort().values
    return best.masked_fill(best > own, -1)


@opaque(lambda scores, topk, **_: scores.new_empty(*scores.shape[:2], topk, dtype=torch.int32))
def _selected(scores: Tensor, offsets: Tensor, cache_lens: Tensor, topk: int, block_size: int) -> Tensor:
    chosen = scores.new_full([*scores.shape[:2], topk], -1, dtype=torch.int32)
    for rows, cached in zip(_spans(offsets), entries(cache_lens), strict=True):
        own = _own_blocks(slice(0, rows.stop - rows.start), cached, block_size, scores)
        chosen[:, rows] = _best(scores[:, rows], own, topk)
    return chosen


def infllmv2_select_blocks(
    block_score: Tensor, cu_seqlens_q: Tensor, cache_lens: Tensor, topk: int, block_size: int = 64
) -> Tensor:
    op = "infllmv2_select_blocks"
    _check_queries(op, cu_seqlens_q, block_score.shape[1], cache_lens)
    _check_blocks(op, "block_score", cu_seqlens_q, cache_lens, block_score.shape[2] * block_size)
    return _selected(block_score.detach(), cu_seqlens_q, cache_lens, min(topk, block_score.shape[2]), block_size)


def infllmv2_attn_varlen_func(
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
    topk_idx: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    op, scoring = "infllmv2_attn_varlen_func", Scoring.of(q, softmax_scale, causal, window_size, softcap)
    results = attend_packed(
        op, q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, scoring, None, alibi_slopes, dropout_p, topk_idx
    )
    return results_of(*results, return_attn_probs)


def by_token(topk_idx: Tensor | None) -> Tensor | None:
    """`[B, Hk, Lq, K]` as `[Hk, B * Lq, K]`."""
    return None if topk_idx is None else topk_idx.transpose(0, 1).flatten(1, 2)


def infllmv2_attn_with_kvcache(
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
    topk_idx: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    out, lse = attend_cached(
        "infllmv2_attn_with_kvcache",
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
        None,
        alibi_slopes,
        by_token(topk_idx),
    )
    return (out, lse) if return_softmax_lse else out


@opaque(lambda q, k, topk, **_: q.new_empty(k.shape[1], q.shape[0], topk, dtype=torch.int32))
def _chosen(
    q: Tensor,
    k: Tensor,
    offsets: Tensor,
    key_offsets: Tensor,
    topk: int,
    scale: float,
    dense_len: int,
    local_blocks: int,
    init_blocks: int,
    stride: int,
) -> Tensor:
    (k1, offsets1), (k2, offsets2) = (_compressed(k, key_offsets, 2 * s, s) for s in (stride, COARSENESS * stride))
    chosen = q.new_full([k.shape[1], q.shape[0], topk], -1, dtype=torch.int32)
    for rows, keys, fine, coarse in zip(*map(_spans, (offsets, key_offsets, offsets1, offsets2)), strict=True):
        tokens, length = rows.stop - rows.start, keys.stop - keys.start
        for band in _bands(tokens if length >= dense_len else 0):
            scores = _group_scores(q[rows], k1[fine], k2[coarse], band, scale, stride, length - tokens)
            own, blocks = _own_blocks(band, length - tokens, SPARSE_BLOCK, q), max(-(-length // SPARSE_BLOCK), topk)
            pooled = _pool(scores, own, blocks, local_blocks, init_blocks, SPARSE_BLOCK // stride)
            chosen[:, rows][:, band] = _best(pooled, own, topk)
    return chosen


def infllmv2_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    *,
    kernel_size: int = 32,
    kernel_stride: int = 16,
    block_size: int = 64,
    init_blocks: int = 1,
    window_size: int = 2048,
    topk: int = 64,
    dense_len: int = 8192,
    use_nope: bool = False,
) -> Tensor:
    op, scoring = "infllmv2_attention", Scoring.of(q, softmax_scale, True, (-1, -1), 0.0)
    chosen = None
    check_offsets(op, "cu_seqlens_q", cu_seqlens_q, q.shape[0])
    check_offsets(op, "cu_seqlens_k", cu_seqlens_k, k.shape[0])
    if topk <= init_blocks:
        raise ValueError(f"{op}: topk must exceed init_blocks, got {topk} and {init_blocks}")
    if k.shape[0] >= dense_len:
        blocks, local_blocks = (k.shape[0] + block_size - 1) // block_size, window_size // block_size
        options = (min(topk + local_blocks, blocks), scoring.scale, dense_len, local_blocks, init_blocks, kernel_stride)
        chosen = _chosen(q.detach(), k.detach(), cu_seqlens_q, cu_seqlens_k, *options)
    return attend_packed(op, q, k, v, cu_seqlens_q, cu_seqlens_k, None, scoring, None, None, 0.0, chosen, dense_len)[0]
