"""InfLLM-V2's attention over chosen blocks of keys, and its whole layer."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.samples import Samples
from ..._core.tensors import CUBE_TYPES, Tensors, factors, indices
from ..attention import arguments as shared
from ..attention import attention as dense
from ..attention import reference as dense_reference
from ..attention.arguments import TOLERANCE
from ..attention.bands import SPARSE_BLOCK
from . import infllm_reference as reference
from .infllm_selection import COMPRESS
from .limits import at_least_zero, choice_limit, group_limit

CHOSEN = {"topk_idx": indices("Hk,Tq,K")}
PACKED = Tensors(shared.PACKED_RULES | CHOSEN, kernels=("infllm_forward", "infllm_backward"))
PAGED = Tensors(shared.PAGED_RULES | CHOSEN, kernels=["infllm_paged"])
CACHED = Tensors(
    shared.CACHED_RULES | {"topk_idx": indices("B,Hk,Lq,K")}, kernels=("infllm_cached", "infllm_cache_append")
)
CHOOSE = Tensors(
    {
        "q": shared.PACKED_RULES["q"],
        "k1": factors("T1,Hk,D", like="q", above_zero=("Hk",)),
        "k2": factors("T2,Hk,D", like="q"),
        "cu_seqlens_q cu_seqlens_k cu_seqlens_k1 cu_seqlens_k2": indices("N+1"),
    },
    kernels=["infllm_choose"],
)


def _lists_limit(topk_idx: Tensor | None) -> str | None:
    return None if topk_idx is None else choice_limit(topk_idx.shape[-1], math.prod(topk_idx.shape[:-1]))


def _packed_sample(s: Samples) -> dict[str, Any]:
    lists = [[[(token + head) % 2, -1, token % 3] for token in range(45)] for head in range(2)]
    return shared.packed_sample(s) | {"topk_idx": s.indices(*lists)}  # type: ignore[arg-type]


def _cached_sample(s: Samples) -> dict[str, Any]:
    lists = [[[[2, (token + head) % 2] for token in range(3)] for head in range(2)]] * 2
    return shared.cached_sample(s) | {"topk_idx": s.indices(*lists)}  # type: ignore[arg-type]


def _layer_sample(s: Samples) -> dict[str, Any]:
    return {
        "q": s.floats(5, 4, 32),
        "k": s.floats(540, 2, 32),
        "v": s.floats(540, 2, 32),
        "cu_seqlens_q": s.indices(0, 2, 5),
        "cu_seqlens_k": s.indices(0, 500, 540),
        "max_seqlen_q": 3,
        "max_seqlen_k": 500,
        "window_size": 64,
        "topk": 4,
        "dense_len": 256,
    }


@operator(
    PACKED.kernels + PAGED.kernels + dense.PACKED.kernels + dense.PAGED.kernels,
    _packed_sample,
    CUBE_TYPES,
    TOLERANCE,
    results="Any",
)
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
    """Computes `flash_attn_varlen_func` over selected blocks of 64 keys. This is stage 2 of InfLLM-V2.

    Args:
        topk_idx: Each query's blocks, `[Hk, Tq, K]`, counted from the start of its sequence. They may be in any order,
            a repeated block counts once, and a number that names no block, such as -1, is ignored. `None` gives dense
            attention.
    """
    op, offsets = "infllmv2_attn_varlen_func", {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    paging = {} if block_table is None else {"block_table": block_table}
    call = Call(op, PAGED if paging else PACKED, q=q, k=k, v=v, **offsets, **paging, topk_idx=topk_idx)
    tensors = (q, k, v, *offsets.values(), *paging.values(), topk_idx)
    options = shared.Options(call, tensors, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    # Without lists, the dense kernels take None for their sinks in the same place.
    attend: Callable[..., Any]
    if paging:
        attend = dense_reference.flash_attn_paged if topk_idx is None else reference.infllm_paged
    else:
        attend = dense_reference.flash_attn_varlen_forward if topk_idx is None else reference.infllm_forward
    return options.run(call.choose(attend, options.limit or _lists_limit(topk_idx)), return_attn_probs)


@operator(
    CACHED.kernels + dense.CACHED.kernels,
    _cached_sample,
    CUBE_TYPES,
    TOLERANCE,
    overwrites=("k_cache", "v_cache"),
    results="Any",
)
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
    """Computes `flash_attn_with_kvcache` over selected blocks of 64 keys.

    Args:
        topk_idx: Each query's blocks, `[B, Hk, Lq, K]`, as in `infllmv2_attn_varlen_func`.
    """
    op = "infllmv2_attn_with_kvcache"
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
        topk_idx=topk_idx,
    )
    scoring = shared.scoring_of(call, q, softmax_scale, causal, window_size, softcap)
    caches, new, tables = (k_cache, v_cache), (k, v), (rotary_cos, rotary_sin)
    places = (lengths, cache_batch_idx, cache_leftpad, block_table)
    limit = shared.limit_of(call, q, scoring, alibi_slopes) or _lists_limit(topk_idx)
    append = call.choose(reference.infllm_cache_append, limit)
    q, added = shared.append(append, q, caches, new, tables, places, scoring, rotary_interleaved)
    attend: Callable[..., tuple[Tensor, Tensor]]
    attend = call.choose(dense_reference.flash_attn_cached if topk_idx is None else reference.infllm_cached, limit)
    arguments: tuple[Any, ...] = (q, *caches, *places, topk_idx, added, *scoring)
    out, lse = attend(*arguments, **shared.beyond_the_kernels(alibi_slopes))
    return (out, lse) if return_softmax_lse else out


@operator(
    PACKED.kernels + CHOOSE.kernels + COMPRESS.kernels + dense.PACKED.kernels,
    _layer_sample,
    CUBE_TYPES,
    TOLERANCE,
)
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
    """Computes a whole layer of causal InfLLM-V2 attention on packed sequences: it selects blocks and attends to them.

    The tensors and offsets are those of `flash_attn_varlen_func`. Pass the model's `**sparse_config` for the rest. Each
    token attends to `topk + window_size // 64` blocks. The selection has no gradient.

    Args:
        max_seqlen_q: Does not affect the result.
        max_seqlen_k: The length of the longest sequence. It only bounds the memory of the selection.
        kernel_size: How many keys are averaged into one compressed key. It must be twice `kernel_stride`.
        kernel_stride: The distance between compressed keys. It must divide 64.
        block_size: Must be 64.
        init_blocks: How many blocks at the start of a sequence are always selected.
        window_size: How many tokens before a query are always selected.
        topk: How many blocks are selected besides that window. It must exceed `init_blocks`.
        dense_len: A sequence with fewer keys than this gets dense attention.
        use_nope: Must be false.

    Returns:
        The output, `[Tq, Hq, Dv]`.
    """
    op, offsets = "infllmv2_attention", (cu_seqlens_q, cu_seqlens_k)
    call = Call(op, PACKED, q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    scoring = shared.scoring_of(call, q, softmax_scale, True, (-1, -1), 0.0)
    at_least_zero(op, "max_seqlen_q", max_seqlen_q)
    keys = at_least_zero(op, "max_seqlen_k", max_seqlen_k)
    stride, size = check.count(op, "kernel_stride", kernel_stride), check.integer(op, "kernel_size", kernel_size)
    if check.integer(op, "block_size", block_size) != SPARSE_BLOCK or SPARSE_BLOCK % stride != 0 or size != 2 * stride:
        raise ValueError(
            f"{op}: block_size must be {SPARSE_BLOCK}, kernel_stride must divide it, and kernel_size must be two "
            f"strides, got {block_size}, {stride} and {size}"
        )
    if use_nope:
        raise ValueError(
            f"{op}: use_nope is not supported: choose the blocks stage by stage, from the unrotated q and k"
        )
    window, init_blocks = at_least_zero(op, "window_size", window_size), at_least_zero(op, "init_blocks", init_blocks)
    topk, dense_len = check.count(op, "topk", topk), check.integer(op, "dense_len", dense_len)
    if topk <= init_blocks:
        raise ValueError(
            f"{op}: topk must exceed init_blocks, or a token would lose its own block, got {topk} and {init_blocks}"
        )
    local_blocks, is_sparse = window // SPARSE_BLOCK, k.shape[0] >= dense_len
    width = min(topk + local_blocks, (k.shape[0] + SPARSE_BLOCK - 1) // SPARSE_BLOCK)
    tensors, keep_residual = (q, k, v, *offsets), shared.may_backpropagate(q, k, v)
    if not is_sparse:
        unlisted = (*tensors, None, *scoring, keep_residual)
        return call.choose(dense_reference.flash_attn_varlen_forward)(*unlisted)[0]
    limit = group_limit(call) or choice_limit(width, k.shape[1] * q.shape[0])
    compress, coarse = call.choose(reference.compress_k_kernel, limit), reference.COARSENESS * stride
    k1, offsets1 = compress(k.detach(), cu_seqlens_k, size, stride)
    k2, offsets2 = compress(k.detach(), cu_seqlens_k, 2 * coarse, coarse)
    choice = (
        q.detach(),
        k1,
        k2,
        *offsets,
        offsets1,
        offsets2,
        keys,
        width,
        scoring.scale,
        dense_len,
        local_blocks,
        init_blocks,
        stride,
    )
    chosen = call.choose(reference.infllm_choose, limit)(*choice)
    sparse = (*tensors, chosen, *scoring, dense_len, keep_residual)
    return call.choose(reference.infllm_forward, limit)(*sparse)[0]
