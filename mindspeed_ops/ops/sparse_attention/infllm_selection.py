"""How InfLLM-V2 chooses its blocks, stage by stage. None of these has a gradient."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.indices import ceil_div, entries
from ..._core.operators import operator
from ..._core.samples import Samples
from ..._core.tensors import CUBE_TYPES, Tensors, factors, floats, indices
from ..attention import arguments as shared
from . import infllm_reference as reference
from .limits import at_least_zero, choice_limit, group_limit, pooling_limit

COMPRESS = Tensors({"k": floats("T,Hk,D"), "cu_seqlens": indices("N+1")}, kernels=["compress_k_kernel"])
STAGE1 = Tensors(
    shared.heads("Tq", "T1")
    | {"v": factors("T2,Hk,D", like="q"), "cu_seqlens_q cu_seqlens_k cu_seqlens_v": indices("N+1")},
    kernels=["infllm_scores"],
)
POOL = Tensors({"input": floats("Hk,Tq,W")} | shared.OFFSETS | {"cache_lens": indices("N")}, kernels=["infllm_pool"])
SELECT = Tensors(
    {"block_score": floats("Hk,Tq,blocks"), "cu_seqlens_q": indices("N+1"), "cache_lens": indices("N")},
    kernels=["infllm_select"],
)


def _stage1_sample(s: Samples) -> dict[str, Any]:
    return {
        "q": s.floats(45, 4, 32, grad=False),
        "k": s.floats(90, 2, 32, grad=False),
        "v": s.floats(22, 2, 32, grad=False),
        "cu_seqlens_q": s.indices(0, 40, 45),
        "cu_seqlens_k": s.indices(0, 70, 87),
        "cu_seqlens_v": s.indices(0, 16, 19),
        "max_seqlen_q": 40,
        "max_seqlen_k": 70,
        "causal": True,
    }


def _pooling_sample(s: Samples) -> dict[str, Any]:
    return {
        "input": s.floats(2, 9, 42, grad=False),
        "cu_seqlens_q": s.indices(0, 4, 9),
        "cu_seqlens_k": s.indices(0, 42, 60),
        "cache_lens": s.indices(690, 300),
        "max_seqlen_q": 5,
        "max_seqlen_k": 42,
        "local_blocks": 1,
        "init_blocks": 1,
        "max_context_len": 700,
    }


def _selection_sample(s: Samples) -> dict[str, Any]:
    places = {"cu_seqlens_q": s.indices(0, 4, 9), "cache_lens": s.indices(4400, 126)}
    return {"block_score": s.floats(2, 9, 70, grad=False), **places, "topk": 5}


@operator(
    COMPRESS.kernels,
    lambda s: {"k": s.floats(150, 2, 24, grad=False), "cu_seqlens": s.indices(0, 70, 90, 150)},
)
def compress_k(k: Tensor, cu_seqlens: Tensor, kernel_size: int = 32, kernel_stride: int = 16) -> tuple[Tensor, Tensor]:
    """Averages the keys in each complete window of each sequence. It has no gradient.

    Args:
        k: The keys, `[T, Hk, D]`.
        cu_seqlens: The offsets of the sequences, `[N + 1]`.
        kernel_size: The length of a window, which is at least the stride.
        kernel_stride: The distance between windows.

    Returns:
        The compressed keys, in `T // kernel_stride` rows with zeros at the end, and the sequences' offsets among them.
    """
    op = "compress_k"
    call = Call(op, COMPRESS, k=k, cu_seqlens=cu_seqlens)
    size, stride = check.count(op, "kernel_size", kernel_size), check.count(op, "kernel_stride", kernel_stride)
    if size < stride:
        raise ValueError(f"{op}: kernel_size must be at least the kernel_stride of {stride}, got {size}")
    return call.choose(reference.compress_k_kernel)(k, cu_seqlens, size, stride)


@operator(STAGE1.kernels, _stage1_sample, CUBE_TYPES)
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
    """Scores each compressed key for each query. This is stage 1 of InfLLM-V2, and has no gradient.

    The score of key `j` is `exp(scale * q @ k[j]) / sum(exp(scale * q @ v[m]) for m)`, summed over the query heads that
    share a key head. Of flash-attention's options, only `softmax_scale` and `causal` are supported.

    Args:
        q: The queries, `[Tq, Hq, D]`.
        k: The compressed keys, `[T1, Hk, D]`.
        v: More coarsely compressed keys, `[T2, Hk, D]`, which give the softmax's denominator. They are not values.
        cu_seqlens_q: The offsets of the sequences in `q`, `[N + 1]`.
        cu_seqlens_k: Their offsets in `k`.
        cu_seqlens_v: Their offsets in `v`.
        max_seqlen_q: Not used.
        max_seqlen_k: The width of the result.

    Returns:
        The scores, `[Hk, Tq, max_seqlen_k]`, with 0 for keys that a query does not see. They saturate at the largest
        finite value of their type.
    """
    op, offsets = "infllmv2_attn_stage1", (cu_seqlens_q, cu_seqlens_k, cu_seqlens_v)
    call = Call(op, STAGE1, q=q, k=k, v=v, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1], cu_seqlens_v=offsets[2])
    scoring = shared.scoring_of(call, q, softmax_scale, False, window_size, softcap)
    for name, is_given in [
        ("dropout_p", shared.dropout_of(op, dropout_p) != 0),
        ("window_size", scoring.left != -1 or scoring.right != -1),
        ("softcap", scoring.softcap != 0),
        ("alibi_slopes", alibi_slopes is not None),
        ("return_attn_probs", not return_attn_probs),
        ("block_table", block_table is not None),
    ]:
        if is_given:
            raise ValueError(f"{op}: {name} is not supported, so leave it at its default")
    width = at_least_zero(op, "max_seqlen_k", max_seqlen_k)
    stride = reference.STRIDE if causal else 0
    return call.choose(reference.infllm_scores, group_limit(call))(q, k, v, *offsets, width, scoring.scale, stride)


def _pooling_of(
    op: str, local_blocks: int, init_blocks: int, block_size: int, stride: int
) -> tuple[int, int, int, int]:
    block_size, stride = check.count(op, "block_size", block_size), check.count(op, "stride", stride)
    if block_size % stride != 0:
        raise ValueError(f"{op}: block_size must be a multiple of the stride of {stride}, got {block_size}")
    forced = at_least_zero(op, "local_blocks", local_blocks), at_least_zero(op, "init_blocks", init_blocks)
    return *forced, block_size, stride


@operator(POOL.kernels, _pooling_sample)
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
    """Turns the scores of `infllmv2_attn_stage1` into a score for each block. It has no gradient.

    With `r = block_size / stride`, block `b` gets the maximum over the compressed keys `r * b - 1` to `r * b + r - 1`,
    or -inf if it has none. Blocks that must always be selected get +inf.

    Args:
        input: The scores of the compressed keys, `[Hk, Tq, W]`.
        cu_seqlens_q: The offsets of the sequences among the queries, `[N + 1]`.
        cu_seqlens_k: Their offsets among the compressed keys.
        cache_lens: How many keys come before each sequence's first query, `[N]`.
        max_seqlen_q: The largest number of queries in a sequence.
        max_seqlen_k: Not used.
        local_blocks: How many blocks before a token's own are always selected, as its own is.
        init_blocks: How many blocks at the start are always selected.
        block_size: The number of tokens in a block.
        stride: The distance between compressed keys.
        max_context_len: How many tokens the result must cover. The default is `max_seqlen_q + max(cache_lens)`, which
            waits for the device.

    Returns:
        The scores of the blocks, `[Hk, Tq, blocks]`.
    """
    op, places = "max_pooling_1d_varlen", (cu_seqlens_q, cu_seqlens_k, cache_lens)
    call = Call(op, POOL, input=input, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, cache_lens=cache_lens)
    pooling = _pooling_of(op, local_blocks, init_blocks, block_size, stride)
    queries = at_least_zero(op, "max_seqlen_q", max_seqlen_q)
    if max_context_len is None:
        context = queries + max([0, *entries(cache_lens)])
    else:
        context = at_least_zero(op, "max_context_len", max_context_len)
    pool = call.choose(reference.infllm_pool, pooling_limit(*pooling[2:]))
    return pool(input, *places, 0, ceil_div(context, pooling[2]), *pooling)


@operator(
    POOL.kernels,
    lambda s: {"input": s.floats(2, 9, 42, grad=False), "cache_len": 700, "local_blocks": 1, "init_blocks": 1},
)
def max_pooling_1d(
    input: Tensor, cache_len: int, local_blocks: int, init_blocks: int, block_size: int = 64, stride: int = 16
) -> Tensor:
    """Computes `max_pooling_1d_varlen` for one sequence, which has `cache_len` keys before its first query."""
    op = "max_pooling_1d"
    call = Call(op, POOL, input=input)
    pooling = _pooling_of(op, local_blocks, init_blocks, block_size, stride)
    cached = at_least_zero(op, "cache_len", cache_len)
    pool = call.choose(reference.infllm_pool, pooling_limit(*pooling[2:]))
    return pool(input, None, None, None, cached, ceil_div(input.shape[1] + cached, pooling[2]), *pooling)


@operator(SELECT.kernels, _selection_sample)
def infllmv2_select_blocks(
    block_score: Tensor, cu_seqlens_q: Tensor, cache_lens: Tensor, topk: int, block_size: int = 64
) -> Tensor:
    """Selects each token's best blocks, up to and including its own. A tie goes to the lower block.

    Args:
        block_score: The scores, `[Hk, Tq, blocks]`. NaN ranks as -inf.
        cu_seqlens_q: The offsets of the sequences among the queries, `[N + 1]`.
        cache_lens: How many keys come before each sequence's first query, `[N]`.
        topk: How many blocks to select.
        block_size: The number of tokens in a block.

    Returns:
        The block numbers in ascending order, padded with -1, as int32 `[Hk, Tq, min(topk, blocks)]`.
    """
    op = "infllmv2_select_blocks"
    call = Call(op, SELECT, block_score=block_score, cu_seqlens_q=cu_seqlens_q, cache_lens=cache_lens)
    topk = min(check.count(op, "topk", topk), block_score.shape[2])
    block_size = check.count(op, "block_size", block_size)
    return call.choose(reference.infllm_select, choice_limit(topk))(
        block_score, cu_seqlens_q, cache_lens, topk, block_size
    )
