"""Flash attention under the names and signatures of flash-attention 2, and a prefill on vLLM's first paged layout."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.samples import Samples
from ..._core.tensors import CUBE_TYPES, Tensors, factors, indices
from . import arguments as shared
from . import reference
from .arguments import SINKS, TOLERANCE, Options, heads
from .bands import Scoring

BATCHED = Tensors(
    heads("B,Lq", "B,Lk") | SINKS | shared.saved("B,Lq", "B,Hq,Lq"),
    kernels=("flash_attn_forward", "flash_attn_backward"),
    rows=["B"],
)
PACKED = Tensors(shared.PACKED_RULES, kernels=("flash_attn_varlen_forward", "flash_attn_varlen_backward"))
PAGED = Tensors(shared.PAGED_RULES, kernels=["flash_attn_paged"])
CACHED = Tensors(shared.CACHED_RULES, kernels=("flash_attn_cached", "kv_cache_append"))
PREFILL = Tensors(
    heads("Q", "Q", "query key_new value_new")
    | {
        "key_cache": factors("blocks,Hk,groups,page,8", like="query", above_zero=("page",)),
        "value_cache": factors("blocks,Hk,Dv,page", like="query"),
        "block_table": indices("pages"),
    },
    kernels=["fused_paged_prefill_kernel"],
)


def _batched_sample(s: Samples) -> dict[str, Any]:
    tensors = {"q": s.floats(2, 21, 4, 32), "k": s.floats(2, 70, 2, 32), "v": s.floats(2, 70, 2, 24)}
    return tensors | {"causal": True, "window_size": (40, 0), "softcap": 5.0}


def _prefill_sample(s: Samples) -> dict[str, Any]:
    return {
        "query": s.floats(19, 6, 32, grad=False),
        "key_new": s.floats(19, 2, 32, grad=False),
        "value_new": s.floats(19, 2, 32, grad=False),
        "key_cache": s.floats(5, 2, 4, 16, 8, grad=False),
        "value_cache": s.floats(5, 2, 32, 16, grad=False),
        "block_table": s.indices(3, 0, 4, -1),
        "context_len": 41,
        "scale": 0.25,
    }


@operator(BATCHED.kernels, _batched_sample, CUBE_TYPES, TOLERANCE, results="Any")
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
    """Computes attention for a batch of sequences of equal length, with the signature of flash-attention 2.

    Query head `h` uses key head `h // (Hq / Hk)`. Masks are aligned to the end of the sequence, so query `i` is at key
    position `p = i + Lk - Lq`.

    Args:
        q: The queries, `[B, Lq, Hq, D]`.
        k: The keys, `[B, Lk, Hk, D]`.
        v: The values, `[B, Lk, Hk, Dv]`.
        dropout_p: The probability of dropout. Above zero, the PyTorch reference runs.
        softmax_scale: The factor of `q @ k`. The default is `D ** -0.5`.
        causal: Whether a query sees only the keys `j <= p`.
        window_size: With `(left, right)`, a query sees only the keys `p - left <= j <= p + right`. -1 means no limit.
        softcap: Unless it is 0, each logit `s` becomes `softcap * tanh(s / softcap)`. It ranges from 1e-30 to 1e30.
        alibi_slopes: The slopes of ALiBi. With them, the PyTorch reference runs.
        deterministic: Has no effect, because the backward is always deterministic.
        return_attn_probs: Whether to return the log-sum-exp too.
        s_aux: An attention sink for each head, `[Hq]`. `exp(s_aux[h])` is added to the softmax's denominator, and so
            counts in the log-sum-exp. It gets a gradient.

    Returns:
        `out`, `[B, Lq, Hq, Dv]`. With `return_attn_probs`, `(out, lse, an empty tensor)`, where `lse` is each row's
        natural log-sum-exp, as float32 `[B, Hq, Lq]`. It has a gradient too.
    """
    call = Call("flash_attn_func", BATCHED, q=q, k=k, v=v, s_aux=s_aux)
    options = Options(call, (q, k, v, s_aux), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return options.run(call.choose(reference.flash_attn_forward, options.limit), return_attn_probs)


@operator(
    PACKED.kernels + PAGED.kernels,
    lambda s: shared.packed_sample(s) | {"s_aux": s.floats(4, grad=False)},
    CUBE_TYPES,
    TOLERANCE,
    results="Any",
)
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
    """Computes attention for packed sequences of any lengths. The options are those of `flash_attn_func`.

    Args:
        q: The queries, `[Tq, Hq, D]`.
        k: The keys, `[Tk, Hk, D]`.
        v: The values, `[Tk, Hk, Dv]`.
        cu_seqlens_q: The offsets of the `N` sequences in `q`, `[N + 1]`. Tokens past the last offset give zeros.
        cu_seqlens_k: Their offsets in `k` and `v`, `[N + 1]`.
        max_seqlen_q: Not used.
        max_seqlen_k: Not used.
        block_table: Each sequence's pages, `[N, pages]`. `k` and `v` are then paged caches, `[blocks, page, Hk, D]`,
            and there is no backward.

    Returns:
        `out`, `[Tq, Hq, Dv]`. With `return_attn_probs`, `(out, lse, an empty tensor)`, where `lse` is `[Hq, Tq]`.
    """
    op, offsets = "flash_attn_varlen_func", {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    paging = {} if block_table is None else {"block_table": block_table}
    call = Call(op, PAGED if paging else PACKED, q=q, k=k, v=v, **offsets, **paging, s_aux=s_aux)
    tensors = (q, k, v, *offsets.values(), *paging.values(), s_aux)
    options = Options(call, tensors, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    forward: Callable[..., Any] = reference.flash_attn_paged if paging else reference.flash_attn_varlen_forward
    return options.run(call.choose(forward, options.limit), return_attn_probs)


def gradients_from_results(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scoring: Scoring,
    offsets: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv by the kernels, for a caller that has kept only out and lse.

    The forward runs again, to find what rounding took from out. That is left out wherever the caller's out differs, as
    one does that was merged from several parts of the keys.
    """
    forward, backward = (getattr(torch.ops.mindspeed_ops, name) for name in (PACKED if offsets else BATCHED).kernels)
    arguments = (q, k, v, *(offsets or ()), None, *scoring)
    with torch.no_grad():
        again, _, residual = forward(*arguments)
        residual = torch.where(again == out, residual, 0)
    dq, dk, dv, _ = backward(d_out, out, lse, *arguments, residual)
    return dq, dk, dv


@operator(
    CACHED.kernels,
    shared.cached_sample,
    CUBE_TYPES,
    TOLERANCE,
    overwrites=("k_cache", "v_cache"),
    results="Any",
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
    """Appends new keys and values to a cache, and attends to that cache. It has no backward.

    The options that are not listed here are those of `flash_attn_func`.

    Args:
        q: The queries, `[B, Lq, Hq, D]`.
        k_cache: The cached keys, `[rows, capacity, Hk, D]`, or `[blocks, page, Hk, D]` with `block_table`. A page may
            have any size. Slots past a sequence's length are never read.
        v_cache: The cached values, in the same layout.
        k: New keys, `[B, Ln, Hk, D]`. They are written into the cache at `cache_seqlens`, in place.
        v: New values, which are written likewise.
        rotary_cos: Cosines, `[positions, pairs]`, that rotate `q` and the new keys. With a causal mask or a window,
            query `i` is at position `cache_seqlens + i`. Otherwise all queries are at `cache_seqlens`.
        rotary_sin: The sines, with the same shape.
        cache_seqlens: Each sequence's length before the call, as an integer or `[B]`. It is not updated. `None` means
            that the cache is full.
        cache_batch_idx: Each sequence's row in the cache, `[B]`.
        cache_leftpad: How many keys to skip at the start of each sequence, `[B]`.
        block_table: Each sequence's pages, `[B, pages]`.
        rotary_interleaved: Whether the rotary pairs are adjacent channels, instead of one from each half.
        num_splits: Not used. The shapes decide how long keys are split over the cores.
        return_softmax_lse: Whether to return the log-sum-exp too.

    Returns:
        `out`, `[B, Lq, Hq, Dv]`. With `return_softmax_lse`, `(out, lse)`, where `lse` is `[B, Hq, Lq]`.
    """
    op = "flash_attn_with_kvcache"
    call, lengths = shared.cached_call(
        op,
        CACHED,
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        k=k,
        v=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        block_table=block_table,
        s_aux=s_aux,
    )
    scoring = shared.scoring_of(call, q, softmax_scale, causal, window_size, softcap)
    caches, new, tables = (k_cache, v_cache), (k, v), (rotary_cos, rotary_sin)
    places = (lengths, cache_batch_idx, cache_leftpad, block_table)
    limit = shared.limit_of(call, q, scoring, alibi_slopes)
    append, attend = call.choose(reference.kv_cache_append, limit), call.choose(reference.flash_attn_cached, limit)
    q, added = shared.append(append, q, caches, new, tables, places, scoring, rotary_interleaved)
    arguments = (q, *caches, *places, s_aux, added, *scoring)
    out, lse = attend(*arguments, **shared.beyond_the_kernels(alibi_slopes))
    return (out, lse) if return_softmax_lse else out


@operator(PREFILL.kernels, _prefill_sample, CUBE_TYPES, TOLERANCE)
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
    """Computes causal attention for one sequence, over new tokens and a cache in vLLM's original paged layout.

    The cache is only read, and there is no backward.

    Args:
        query: The new queries, `[Q, Hq, D]`. Query `i` sees all cached tokens, and the new tokens up to `i`.
        key_new: The new keys, `[Q, Hk, D]`.
        value_new: The new values, `[Q, Hk, Dv]`.
        key_cache: `[blocks, Hk, D / 8, page, 8]`. The kernel needs a `page` that is a multiple of 16.
        value_cache: `[blocks, Hk, Dv, page]`.
        block_table: The sequence's pages, `[pages]`.
        context_len: The number of cached tokens.
        scale: The factor of `q @ k`.

    Returns:
        `(out, lse)`, of shapes `[Q, Hq, Dv]` and `[Q, Hq]`.
    """
    op = "fused_paged_prefill"
    call = Call(
        op,
        PREFILL,
        query=query,
        key_new=key_new,
        value_new=value_new,
        key_cache=key_cache,
        value_cache=value_cache,
        block_table=block_table,
    )
    shared.check_groups(call)
    if 8 * call.sizes["groups"] != call.sizes["D"]:
        raise ValueError(
            f"{op}: key_cache must have shape [blocks, Hk, {call.sizes['D']} / 8, page, 8], got {list(key_cache.shape)}"
        )
    context_len, scale = check.integer(op, "context_len", context_len), check.number(op, "scale", scale)
    limit = "the kernel takes pages of a multiple of 16 tokens" if call.sizes["page"] % 16 else None
    prefill = call.choose(reference.fused_paged_prefill_kernel, limit)
    return prefill(query, key_new, value_new, key_cache, value_cache, block_table, context_len, scale)
