"""flash-attention's functions for k and v, or q, k and v, that are stacked in one tensor.

The kernels read the stack and write its gradient in place, so neither is copied.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.samples import Samples
from ..._core.tensors import CUBE_TYPES, Rule, Tensors, factors, indices
from .arguments import OFFSETS, SINKS, TOLERANCE, Options, saved
from .bands import check_offsets
from .reference import Results, flash_attn_forward, flash_attn_varlen_forward


def _kv(queries: str, keys: str) -> dict[str, Rule]:
    return {
        "q": factors(f"{queries},Hq,D", above_zero=("Hq", "D")),
        "kv": factors(f"{keys},2,Hk,D", like="q", above_zero=("Hk",)),
    }


def _qkv(tokens: str) -> dict[str, Rule]:
    return {"qkv": factors(f"{tokens},3,Hq,D", above_zero=("Hq", "D"))}


BATCHED_KV = Tensors(
    _kv("B,Lq", "B,Lk") | SINKS | saved("B,Lq", "B,Hq,Lq", "D"),
    kernels=("flash_attn_kvpacked_forward", "flash_attn_kvpacked_backward"),
    rows=["B"],
)
BATCHED_QKV = Tensors(
    _qkv("B,L") | SINKS | saved("B,L", "B,Hq,L", "D", "qkv"),
    kernels=("flash_attn_qkvpacked_forward", "flash_attn_qkvpacked_backward"),
    rows=["B"],
)
PACKED_KV = Tensors(
    _kv("Tq", "Tk") | OFFSETS | SINKS | saved("Tq", "Hq,Tq", "D"),
    kernels=("flash_attn_varlen_kvpacked_forward", "flash_attn_varlen_kvpacked_backward"),
)
PACKED_QKV = Tensors(
    _qkv("T") | {"cu_seqlens": indices("N+1")} | SINKS | saved("T", "Hq,T", "D", "qkv"),
    kernels=("flash_attn_varlen_qkvpacked_forward", "flash_attn_varlen_qkvpacked_backward"),
)


def flash_attn_kvpacked_forward(q: Tensor, kv: Tensor, *rest: Any, **options: Any) -> Results:
    k, v = kv.unbind(2)
    return flash_attn_forward(q, k, v, *rest, **options)


def flash_attn_qkvpacked_forward(qkv: Tensor, *rest: Any, **options: Any) -> Results:
    q, k, v = qkv.unbind(2)
    return flash_attn_forward(q, k, v, *rest, **options)


def flash_attn_varlen_kvpacked_forward(q: Tensor, kv: Tensor, *rest: Any, **options: Any) -> Results:
    k, v = kv.unbind(1)
    return flash_attn_varlen_forward(q, k, v, *rest, **{"op": "flash_attn_varlen_kvpacked_func", **options})


def flash_attn_varlen_qkvpacked_forward(qkv: Tensor, cu_seqlens: Tensor, *rest: Any, **options: Any) -> Results:
    check_offsets("flash_attn_varlen_qkvpacked_func", "cu_seqlens", cu_seqlens, qkv.shape[0])
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_forward(q, k, v, cu_seqlens, cu_seqlens, *rest, **options)


def _kv_sample(s: Samples) -> dict[str, Any]:
    return {"q": s.floats(2, 5, 4, 16), "kv": s.floats(2, 9, 2, 2, 16), "causal": True}


def _packed_kv_sample(s: Samples) -> dict[str, Any]:
    offsets = {"cu_seqlens_q": s.indices(0, 3, 7), "cu_seqlens_k": s.indices(0, 9, 13)}
    return {"q": s.floats(7, 4, 16), "kv": s.floats(13, 2, 2, 16), **offsets, "max_seqlen_q": 4, "max_seqlen_k": 9}


def _packed_qkv_sample(s: Samples) -> dict[str, Any]:
    return {"qkv": s.floats(13, 3, 2, 16), "cu_seqlens": s.indices(0, 9, 13), "max_seqlen": 9, "causal": True}


@operator(BATCHED_KV.kernels, _kv_sample, CUBE_TYPES, TOLERANCE, results="Any")
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    """Computes `flash_attn_func` with the keys and values stacked in `kv`, `[B, Lk, 2, Hk, D]`."""
    tensors = {"q": q, "kv": kv, "s_aux": s_aux}
    call = Call("flash_attn_kvpacked_func", BATCHED_KV, **tensors)
    options = Options(call, (*tensors.values(),), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return options.run(call.choose(flash_attn_kvpacked_forward, options.limit), return_attn_probs)


@operator(BATCHED_QKV.kernels, lambda s: {"qkv": s.floats(2, 9, 3, 2, 16)}, CUBE_TYPES, TOLERANCE, results="Any")
def flash_attn_qkvpacked_func(
    qkv: Tensor,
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
    """Computes `flash_attn_func` with the queries, keys and values stacked in `qkv`, `[B, L, 3, H, D]`."""
    tensors = {"qkv": qkv, "s_aux": s_aux}
    call = Call("flash_attn_qkvpacked_func", BATCHED_QKV, **tensors)
    options = Options(call, (*tensors.values(),), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return options.run(call.choose(flash_attn_qkvpacked_forward, options.limit), return_attn_probs)


@operator(PACKED_KV.kernels, _packed_kv_sample, CUBE_TYPES, TOLERANCE, results="Any")
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
    *,
    s_aux: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Computes `flash_attn_varlen_func` with the keys and values stacked in `kv`, `[Tk, 2, Hk, D]`."""
    tensors = {"q": q, "kv": kv, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "s_aux": s_aux}
    call = Call("flash_attn_varlen_kvpacked_func", PACKED_KV, **tensors)
    options = Options(call, (*tensors.values(),), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return options.run(call.choose(flash_attn_varlen_kvpacked_forward, options.limit), return_attn_probs)


@operator(PACKED_QKV.kernels, _packed_qkv_sample, CUBE_TYPES, TOLERANCE, results="Any")
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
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
    """Computes `flash_attn_varlen_func` with the queries, keys and values stacked in `qkv`, `[T, 3, H, D]`."""
    tensors = {"qkv": qkv, "cu_seqlens": cu_seqlens, "s_aux": s_aux}
    call = Call("flash_attn_varlen_qkvpacked_func", PACKED_QKV, **tensors)
    options = Options(call, (*tensors.values(),), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return options.run(call.choose(flash_attn_varlen_qkvpacked_forward, options.limit), return_attn_probs)
