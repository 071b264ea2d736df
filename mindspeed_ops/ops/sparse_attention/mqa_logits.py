"""The logits of DeepSeek's sparse-attention indexer: FP8 queries of many heads against one head of FP8 keys."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.fp8 import FP8, as_bytes, fp8_bytes, sample_scales, sample_values, unpair
from ..._core.operators import operator
from ..._core.samples import Samples
from ..._core.tensors import Tensors, floats, indices
from ...compat.deep_gemm import settings
from . import mqa_logits_reference as reference
from .mqa_logits_reference import PAGE

CONTIGUOUS = Tensors(
    {
        "q": fp8_bytes("S,H,D"),
        "kv": fp8_bytes("T,D"),
        "kv_scales": floats("T", (torch.float32,)),
        "weights": floats("S,H"),
        "cu_seq_len_k_start cu_seq_len_k_end": indices("S"),
    },
    kernels=["fp8_mqa_logits.kernel"],
)
PAGED = Tensors(
    {
        "q": fp8_bytes("B,n,H,D"),
        "fused_kv_cache": fp8_bytes(f"P,{PAGE},1,D+4"),
        "weights": floats("B*n,H"),
        "context_lens": indices("B,L"),
        "block_table": indices("B,W"),
    },
    kernels=["fp8_paged_mqa_logits.kernel"],
)


def _width(op: str, name: str, value: Any) -> int:
    if (width := check.integer(op, name, value)) < 0:
        raise ValueError(f"{op}: {name} must be zero or more, got {value}")
    return width


def _contiguous_sample(s: Samples) -> dict[str, Any]:
    return {
        "q": sample_values(s, 3, 5, 40),
        "kv": (sample_values(s, 300, 40), sample_scales(s, 300)),
        "weights": s.floats(3, 5, grad=False),
        "cu_seq_len_k_start": s.indices(0, 3, 100),
        "cu_seq_len_k_end": s.indices(200, 300, 290),
        "max_seqlen_k": 298,
    }


@operator(reference.fp8_mqa_logits, CONTIGUOUS.kernels, _contiguous_sample)
def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """`scale[j] * sum(weights[i, h] * relu(q[i, h] @ k[j]))` for `start[i] <= j < end[i]`, and otherwise -inf.

    q is `[S, H, D]`, and kv is k `[T, D]` with its scales `[T]`. The result is `[S, T]`. With `max_seqlen_k` it is
    that wide, and row i begins at `start[i]`.
    """
    op, bounds = "fp8_mqa_logits", {"cu_seq_len_k_start": cu_seq_len_k_start, "cu_seq_len_k_end": cu_seq_len_k_end}
    q, kv = as_bytes(op, "q", q), unpair(op, "kv", kv)
    call = Call(op, CONTIGUOUS, q=q, kv=kv[0], kv_scales=kv[1], weights=weights, **bounds)
    width = _width(op, "max_seqlen_k", max_seqlen_k)
    if settings.only_checks():
        return q.new_empty(call.sizes["S"], width or call.sizes["T"], dtype=torch.float32)
    if not call.has_kernel():
        return reference.fp8_mqa_logits(q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, max_seqlen_k=width)
    logits: Tensor = torch.ops.mindspeed_ops.fp8_mqa_logits.kernel(q, *kv, weights, *bounds.values(), width)
    return logits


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


@operator(reference.fp8_paged_mqa_logits, PAGED.kernels, _paged_sample)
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
    """As `fp8_mqa_logits`, for the last n tokens of each sequence. q is `[B, n, H, D]`, and gives `B * n` rows.

    A block of the cache `[blocks, 64, 1, D + 4]` holds the values of its 64 keys, and then their float32 scales.
    `context_lens` is `[B]`, or `[B, n]` with the keys that each query sees.
    """
    op = "fp8_paged_mqa_logits"
    q, cache = as_bytes(op, "q", q), as_bytes(op, "fused_kv_cache", fused_kv_cache)
    each_query = check.rank(op, "context_lens", context_lens, ["B", "B,n"]) == 2
    lengths = context_lens if each_query else context_lens[:, None]
    call = Call(op, PAGED, q=q, fused_kv_cache=cache, weights=weights, context_lens=lengths, block_table=block_table)
    batch, queries, width = call.sizes["B"], call.sizes["n"], _width(op, "max_context_len", max_context_len)
    if each_query and call.sizes["L"] != queries:
        raise ValueError(
            f"{op}: context_lens must have shape [{batch}] or [{batch}, {queries}], got {list(context_lens.shape)}"
        )
    if settings.only_checks():
        return q.new_empty(batch * queries, width, dtype=torch.float32)
    if not call.has_kernel():
        return reference.fp8_paged_mqa_logits(q, cache, weights, lengths, block_table, None, width)
    logits: Tensor = torch.ops.mindspeed_ops.fp8_paged_mqa_logits.kernel(q, cache, weights, lengths, block_table, width)
    return logits
