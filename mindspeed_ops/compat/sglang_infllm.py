"""The forms of two InfLLM-V2 stages in SGLang's sgl-kernel, which gives the same names other meanings."""

from __future__ import annotations

from torch import Tensor

from .._core import checks as check
from .._core.dispatch import Call
from .._core.indices import refuse
from ..ops.attention.arguments import check_groups
from ..ops.sparse_attention import infllm_selection as ours
from ..ops.sparse_attention.limits import at_least_zero

WIDTH_MULTIPLE = 128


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
    """`cu_seqlens_q` and `max_seqlen_q` come multiplied by Hq / Hk, and the width is rounded up to 128."""
    op = "infllmv2_attn_stage1"
    check_groups(Call(op, ours.STAGE1, q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q))
    group = q.shape[1] // k.shape[1]
    refuse(cu_seqlens_q % group != 0, cu_seqlens_q, f"{op}: cu_seqlens_q must come multiplied by the group of {group}")
    queries = check.integer(op, "max_seqlen_q", max_seqlen_q) // group
    width = (at_least_zero(op, "max_seqlen_k", max_seqlen_k) + WIDTH_MULTIPLE - 1) // WIDTH_MULTIPLE * WIDTH_MULTIPLE
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    sequences = (cu_seqlens_q // group, cu_seqlens_k, cu_seqlens_v, queries, width)
    return ours.infllmv2_attn_stage1(*(q, k, v, *sequences, *options, block_table))


def max_pooling_1d_varlen(
    input: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cache_lens: Tensor,
    max_seqlen_q: int,
    max_context_len: int,
    local_blocks: int,
    init_blocks: int,
    block_size: int = 64,
    stride: int = 16,
    total_q: int = -1,
) -> Tensor:
    """The result has a column for each block of `max_context_len` tokens, so nothing waits for the device."""
    op = "max_pooling_1d_varlen"
    Call(op, ours.POOL, input=input)
    if check.integer(op, "total_q", total_q) not in (-1, input.shape[1]):
        raise ValueError(f"{op}: total_q must be -1 or the {input.shape[1]} tokens of input, got {total_q}")
    places, pooling = (cu_seqlens_q, cu_seqlens_k, cache_lens), (local_blocks, init_blocks, block_size, stride)
    context = check.integer(op, "max_context_len", max_context_len)
    return ours.max_pooling_1d_varlen(input, *places, max_seqlen_q, input.shape[2], *pooling, max_context_len=context)
