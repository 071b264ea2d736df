"""InfLLM-V2's kernels in plain PyTorch. Reading the offsets waits for the device."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.indices import entries, refuse
from ..._core.opaque import opaque
from ..._core.precision import wide
from ..attention.bands import QUERIES_AT_ONCE, SPARSE_BLOCK, Scoring, check_offsets
from ..attention.reference import Results, attend_packed, flash_attn_cached, kv_cache_append, without_residual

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


def compress_k_kernel(k: Tensor, cu_seqlens: Tensor, kernel_size: int, kernel_stride: int) -> tuple[Tensor, Tensor]:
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


def infllm_scores(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_seqlens_v: Tensor,
    width: int,
    scale: float,
    stride: int,
) -> Tensor:
    op, offsets = "infllmv2_attn_stage1", (cu_seqlens_q, cu_seqlens_k, cu_seqlens_v)
    for name, tensor, ends in zip("qkv", (q, k, v), offsets, strict=True):
        check_offsets(op, f"cu_seqlens_{name}", ends, tensor.shape[0])
    _check_longest(op, "max_seqlen_k", cu_seqlens_k, width)
    return _window_scores(q, k, v, *offsets, width, scale, stride)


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


def infllm_pool(
    input: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    cache_lens: Tensor | None,
    cache_len: int,
    blocks: int,
    local_blocks: int,
    init_blocks: int,
    block_size: int,
    stride: int,
) -> Tensor:
    if cu_seqlens_q is None or cu_seqlens_k is None or cache_lens is None:
        own = _own_blocks(slice(0, input.shape[1]), cache_len, block_size, input)
        return _pool(input, own, blocks, local_blocks, init_blocks, block_size // stride)
    op = "max_pooling_1d_varlen"
    _check_queries(op, cu_seqlens_q, input.shape[1], cache_lens)
    check_offsets(op, "cu_seqlens_k", cu_seqlens_k, None)
    _check_longest(op, "the width of input", cu_seqlens_k, input.shape[2])
    _check_blocks(op, "max_seqlen_q or max_context_len", cu_seqlens_q, cache_lens, blocks * block_size)
    return _pooled(input, cu_seqlens_q, cu_seqlens_k, cache_lens, blocks, local_blocks, init_blocks, block_size, stride)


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


def infllm_select(block_score: Tensor, cu_seqlens_q: Tensor, cache_lens: Tensor, topk: int, block_size: int) -> Tensor:
    op = "infllmv2_select_blocks"
    _check_queries(op, cu_seqlens_q, block_score.shape[1], cache_lens)
    _check_blocks(op, "block_score", cu_seqlens_q, cache_lens, block_score.shape[2] * block_size)
    return _selected(block_score.detach(), cu_seqlens_q, cache_lens, topk, block_size)


def infllm_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    topk_idx: Tensor | None,
    scale: float,
    left: int,
    right: int,
    softcap: float,
    dense_len: int = 0,
    keep_residual: bool = True,
    **options: Any,
) -> Results:
    op, scoring = "infllmv2_attn_varlen_func", Scoring(scale, left, right, softcap)
    options = {**options, "chosen": topk_idx, "dense_len": dense_len}
    return without_residual(*attend_packed(op, q, k, v, cu_seqlens_q, cu_seqlens_k, None, scoring, **options))


def infllm_paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor,
    topk_idx: Tensor | None,
    scale: float,
    left: int,
    right: int,
    softcap: float,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    op, scoring = "infllmv2_attn_varlen_func", Scoring(scale, left, right, softcap)
    return attend_packed(op, q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, scoring, chosen=topk_idx, **options)


def infllm_cache_append(*arguments: Any) -> Tensor:
    """It differs from `kv_cache_append` only in the operator that its errors name."""
    return functools.partial(kv_cache_append, op="infllmv2_attn_with_kvcache")(*arguments)


def infllm_cached(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_seqlens: Tensor | None,
    cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None,
    block_table: Tensor | None,
    topk_idx: Tensor,
    added: int,
    scale: float,
    left: int,
    right: int,
    softcap: float,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    op, places = "infllmv2_attn_with_kvcache", (cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    chosen = topk_idx.transpose(0, 1).flatten(1, 2)
    scoring = Scoring(scale, left, right, softcap)
    return flash_attn_cached(q, k_cache, v_cache, *places, None, added, *scoring, op, chosen=chosen, **options)


@opaque(lambda q, k1, topk, **_: q.new_empty(k1.shape[1], q.shape[0], topk, dtype=torch.int32))
def infllm_choose(
    q: Tensor,
    k1: Tensor,
    k2: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_seqlens_k1: Tensor,
    cu_seqlens_k2: Tensor,
    max_seqlen_k: int,
    topk: int,
    scale: float,
    dense_len: int,
    local_blocks: int,
    init_blocks: int,
    stride: int,
) -> Tensor:
    check_offsets("infllmv2_attention", "cu_seqlens_q", cu_seqlens_q, q.shape[0])
    offsets = (cu_seqlens_q, cu_seqlens_k, cu_seqlens_k1, cu_seqlens_k2)
    chosen = q.new_full([k1.shape[1], q.shape[0], topk], -1, dtype=torch.int32)
    for rows, keys, fine, coarse in zip(*map(_spans, offsets), strict=True):
        tokens, length = rows.stop - rows.start, keys.stop - keys.start
        for band in _bands(tokens if length >= dense_len else 0):
            scores = _group_scores(q[rows], k1[fine], k2[coarse], band, scale, stride, length - tokens)
            own, blocks = _own_blocks(band, length - tokens, SPARSE_BLOCK, q), max(-(-length // SPARSE_BLOCK), topk)
            pooled = _pool(scores, own, blocks, local_blocks, init_blocks, SPARSE_BLOCK // stride)
            chosen[:, rows][:, band] = _best(pooled, own, topk)
    return chosen
