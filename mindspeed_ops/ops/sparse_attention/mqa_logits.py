"""The logits of DeepSeek's sparse-attention indexer: FP8 queries of many heads against one head of FP8 keys."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.fp8 import FP8, as_bytes, decode, extend, fp8_bytes, sample_scales, sample_values, unpair
from ..._core.indices import readable, refuse
from ..._core.operators import operator
from ..._core.precision import no_autocast, wide
from ..._core.samples import Samples
from ..._core.tensors import Tensors, floats, indices
from .limits import at_least_zero

PAGE = 64
CONTIGUOUS = Tensors(
    {
        "q": fp8_bytes("S,H,D"),
        "kv": fp8_bytes("T,D"),
        "kv_scales": floats("T", (torch.float32,)),
        "weights": floats("S,H"),
        "cu_seq_len_k_start cu_seq_len_k_end": indices("S"),
    },
    kernels=["fp8_mqa_logits_kernel"],
)
PAGED = Tensors(
    {
        "q": fp8_bytes("B,n,H,D"),
        "fused_kv_cache": fp8_bytes(f"P,{PAGE},1,D+4"),
        "weights": floats("B*n,H"),
        "context_lens": indices("B,L"),
        "block_table": indices("B,W"),
    },
    kernels=["fp8_paged_mqa_logits_kernel"],
)


def _logits(q: Tensor, keys: Tensor, scales: Tensor, weights: Tensor) -> Tensor:
    """For q `[..., S, H, D]`, keys `[..., T, D]`, scales `[..., T]` and weights `[..., S, H]`."""
    q, keys = decode(q), decode(keys).mT
    total = wide(weights).new_zeros(*q.shape[:-2], keys.shape[-1])
    with no_autocast(q):
        for head in range(q.shape[-2]):
            total = total + weights[..., head, None] * (q[..., head, :] @ keys).relu()
    return (total * scales[..., None, :]).float()


def fp8_mqa_logits_kernel(
    q: Tensor,
    kv: Tensor,
    kv_scales: Tensor,
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int,
) -> Tensor:
    logits, count = _logits(q, kv, kv_scales, weights), len(kv)
    starts, ends = cu_seq_len_k_start[:, None].clamp(0, count), cu_seq_len_k_end[:, None].clamp(0, count)
    keys = torch.arange(max_seqlen_k or count, device=q.device)
    if max_seqlen_k:
        expectation = f"fp8_mqa_logits: max_seqlen_k must cover the keys that each query sees, and is {max_seqlen_k}"
        refuse(ends - starts > max_seqlen_k, ends - starts, expectation)
        keys = keys + starts
        logits = extend(logits, 1, max_seqlen_k).gather(1, keys)
    return logits.masked_fill((keys < starts) | (keys >= ends), -torch.inf)


def _check_pages(lengths: Tensor, block_table: Tensor, pages: int, width: int) -> None:
    op, capacity = "fp8_paged_mqa_logits", block_table.shape[1] * PAGE
    for ends, ids in zip(lengths.tolist(), block_table.tolist(), strict=True):
        for end in ends:
            if not 0 <= end <= capacity:
                raise ValueError(
                    f"{op}: context_lens must be 0 to the {capacity} keys that block_table has room for, got {end}"
                )
            if end > width:
                raise ValueError(f"{op}: max_context_len must cover each of context_lens, got {width} for {end}")
            if wrong := [page for page in ids[: -(-end // PAGE)] if not 0 <= page < pages]:
                raise ValueError(f"{op}: block_table must name blocks below {pages}, got {wrong[0]}")


def fp8_paged_mqa_logits_kernel(
    q: Tensor, fused_kv_cache: Tensor, weights: Tensor, context_lens: Tensor, block_table: Tensor, max_context_len: int
) -> Tensor:
    (batch, queries, heads, dim), pages = q.shape, len(fused_kv_cache)
    if readable(context_lens):
        _check_pages(context_lens, block_table, pages, max_context_len)
    used = min(block_table.shape[1] if pages else 0, -(-max_context_len // PAGE))
    stored = fused_kv_cache[block_table[:, :used].clamp(0, pages - 1)].flatten(2)
    keys = stored[..., : PAGE * dim].reshape(batch, used * PAGE, dim)
    scales = stored[..., PAGE * dim :].reshape(batch, used * PAGE, 4).contiguous().view(torch.float32)[..., 0]
    logits = _logits(q, keys, scales, weights.reshape(batch, queries, heads))
    later = torch.arange(queries - 1, -1, -1, device=q.device) if context_lens.shape[1] == 1 else 0
    unseen = torch.arange(used * PAGE, device=q.device) >= (context_lens - later)[..., None]
    logits = logits.masked_fill(unseen, -torch.inf).flatten(0, 1)
    return extend(logits[:, :max_context_len], 1, max(max_context_len - used * PAGE, 0), -torch.inf)


def _contiguous_sample(s: Samples) -> dict[str, Any]:
    return {
        "q": sample_values(s, 3, 5, 40),
        "kv": (sample_values(s, 300, 40), sample_scales(s, 300)),
        "weights": s.floats(3, 5, grad=False),
        "cu_seq_len_k_start": s.indices(0, 3, 100),
        "cu_seq_len_k_end": s.indices(200, 300, 290),
        "max_seqlen_k": 298,
    }


@operator(CONTIGUOUS.kernels, _contiguous_sample)
def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Computes the FP8 logits of DeepSeek's indexer: `scales[j] * sum(weights[i, h] * relu(q[i, h] @ k[j]) for h)`.

    Args:
        q: The FP8 queries, `[S, H, D]`, without scales.
        kv: The FP8 keys `k`, `[T, D]`, and their `scales`, `[T]`.
        weights: The weight of each head, `[S, H]`.
        cu_seq_len_k_start: The first key that each query sees, `[S]`.
        cu_seq_len_k_end: One past the last key that it sees, `[S]`. Both are clipped to the keys that exist.
        clean_logits: Has no effect, because a key that is not seen always gets -inf.
        max_seqlen_k: Unless it is 0, the result has this width, and each row begins with its first visible key.

    Returns:
        The float32 logits, `[S, T]` by default. They have no gradient.
    """
    op, bounds = "fp8_mqa_logits", {"cu_seq_len_k_start": cu_seq_len_k_start, "cu_seq_len_k_end": cu_seq_len_k_end}
    q, kv = as_bytes(op, "q", q), unpair(op, "kv", kv)
    call = Call(op, CONTIGUOUS, q=q, kv=kv[0], kv_scales=kv[1], weights=weights, **bounds)
    width = at_least_zero(op, "max_seqlen_k", max_seqlen_k)
    return call.choose(fp8_mqa_logits_kernel)(q, *kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, width)


def _paged_sample(s: Samples) -> dict[str, Any]:
    def pages(x: Tensor) -> Tensor:
        parts = [x[..., :-1].to(FP8), x[..., -1].abs() + 0.5]
        return torch.cat([part.view(torch.uint8).flatten(1) for part in parts], 1).view(len(x), PAGE, 1, -1)

    return {
        "q": sample_values(s, 2, 2, 5, 40),
        "fused_kv_cache": s.floats(5, PAGE, 41, dtype=torch.uint8, grad=False, through=pages),
        "weights": s.floats(4, 5, grad=False),
        "context_lens": s.indices(151, 192),
        "block_table": s.indices([4, 0, 2], [1, 4, 3]),
        "schedule_meta": None,
        "max_context_len": 200,
    }


@operator(PAGED.kernels, _paged_sample)
def fp8_paged_mqa_logits(
    q: Tensor,
    fused_kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
) -> Tensor:
    """Computes `fp8_mqa_logits` for the last `n` tokens of each sequence, with the keys in a paged cache.

    Args:
        q: The FP8 queries, `[B, n, H, D]`.
        fused_kv_cache: A uint8 cache, `[blocks, 64, 1, D + 4]`. A block holds the values of its 64 keys, followed by
            their 64 float32 scales.
        weights: The weight of each head, `[B * n, H]`.
        context_lens: With shape `[B]`, query `t` sees the keys `j <= context_lens[b] - n + t`. With shape `[B, n]`, it
            gives the number of keys that each query sees.
        block_table: Each sequence's blocks, `[B, pages]`.
        schedule_meta: Not used.
        max_context_len: The width of the result.
        clean_logits: Has no effect.

    Returns:
        The float32 logits, `[B * n, max_context_len]`.
    """
    op = "fp8_paged_mqa_logits"
    q, cache = as_bytes(op, "q", q), as_bytes(op, "fused_kv_cache", fused_kv_cache)
    each_query = check.rank(op, "context_lens", context_lens, ["B", "B,n"]) == 2
    lengths = context_lens if each_query else context_lens[:, None]
    call = Call(op, PAGED, q=q, fused_kv_cache=cache, weights=weights, context_lens=lengths, block_table=block_table)
    batch, queries, width = call.sizes["B"], call.sizes["n"], at_least_zero(op, "max_context_len", max_context_len)
    if each_query and call.sizes["L"] != queries:
        raise ValueError(
            f"{op}: context_lens must have shape [{batch}] or [{batch}, {queries}], got {list(context_lens.shape)}"
        )
    return call.choose(fp8_paged_mqa_logits_kernel)(q, cache, weights, lengths, block_table, width)
