"""The gated delta rule in chunks, on the cube, and the stages that callers put together themselves."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator, register_gradient
from .._samples import Samples
from ..reference import delta_rule as reference
from ._cube import CUBE_TYPES, type_limit
from ._decode_checks import count, delta_rule_inputs
from ._widen import widen
from .norms import l2norm

KERNELS = ("delta_rule_forward", "delta_rule_backward")
MAX_DIM = 256
MAX_CHUNK = 64


def _size_limit(*dims: int) -> str | None:
    return None if all(1 <= dim <= MAX_DIM for dim in dims) else f"the kernels take heads of 1 to {MAX_DIM} channels"


def _chunk_limit(size: int, output_dtype: torch.dtype | None) -> str | None:
    if output_dtype == torch.float64:
        return "the kernel writes bfloat16, float16 and float32, and this call asks for float64"
    return None if size <= MAX_CHUNK else f"the kernel takes chunks of up to {MAX_CHUNK} tokens"


def _rule_sample(s: Samples) -> dict[str, Any]:
    return {
        "q": s.floats(1, 75, 1, 24),
        "k": s.floats(1, 75, 1, 24),
        "v": s.floats(1, 75, 2, 20),
        "g": s.floats(1, 75, 2, through=lambda x: -x.abs() / 10),
        "beta": s.floats(1, 75, 2, through=torch.sigmoid),
        "initial_state": s.floats(3, 2, 24, 20),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": s.indices(0, 5, 5, 75),
    }


@operator(reference.chunk_gated_delta_rule, (*KERNELS, "norm_forward", "norm_backward"), _rule_sample, CUBE_TYPES, 2e-2)
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """For each token: `S = exp(g) S`, `S += k (beta (v - S.T k)).T`, `o = scale S.T q`. Returns `(o, S or None)`.

    q and k are `[B, T, Hk, K]`, v `[B, T, Hv, V]`, g and beta `[B, T, Hv]`, with T and H swapped under `head_first`.
    A state is `[N, Hv, K, V]`, and the final one is float32. The result does not depend on chunk_size.
    """
    op = "chunk_gated_delta_rule"
    if head_first:
        for name, tensor in (("q", q), ("k", k), ("v", v), ("g", g), ("beta", beta)):
            check.tensor(op, name, tensor, dims="B,H,T" if name in ("g", "beta") else "B,H,T,D")
        q, k, v, g, beta = (tensor.transpose(1, 2) for tensor in (q, k, v, g, beta))
    delta_rule_inputs(op, q, k, v, g, beta, scale, initial_state, cu_seqlens)
    count(op, "chunk_size", chunk_size)

    one_type = None if q.dtype == k.dtype == v.dtype else "the kernels take q, k and v of one type"
    limit = one_type or type_limit(q) or _size_limit(q.shape[3], v.shape[3])
    if has_kernel(op, q, g, beta, initial_state, limit=limit):
        if use_qk_l2norm_in_kernel:
            q, k = l2norm(q), l2norm(k)
        factor = q.shape[3] ** -0.5 if scale is None else scale
        o, final_state = torch.ops.mindspeed_ops.delta_rule_forward(
            q, k, v, g, beta, widen(initial_state), cu_seqlens, factor, output_final_state
        )
    else:
        o, final_state = reference.chunk_gated_delta_rule(
            q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, chunk_size
        )
    return o.transpose(1, 2) if head_first else o, final_state if output_final_state else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, keep_final_state = inputs
    ctx.set_materialize_grads(False)
    if not keep_final_state:
        ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, do: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, g, beta, initial_state, cu_seqlens = ctx.saved_tensors
    *gradients, dinitial = torch.ops.mindspeed_ops.delta_rule_backward(
        torch.zeros_like(v) if do is None else do, dfinal, q, k, v, g, beta, initial_state, cu_seqlens, ctx.scale
    )
    return *gradients, None if initial_state is None else dinitial, None, None, None


register_gradient(*KERNELS, _save, _differentiate)


def _products_sample(s: Samples) -> dict[str, Any]:
    return {
        "k": s.floats(1, 75, 2, 24, grad=False),
        "g": s.floats(1, 75, 2, grad=False),
        "beta": s.floats(1, 75, 2, grad=False),
        "cu_seqlens": s.indices(0, 5, 5, 75),
    }


@operator(reference.chunk_scaled_dot_kkt_fwd, ("key_products",), _products_sample, CUBE_TYPES)
def chunk_scaled_dot_kkt_fwd(
    k: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """`[B, T, H, chunk_size]`: `beta[i] (k[i] . k[j]) exp(g[i] - g[j])` for j < i in a chunk, else 0. No gradient.

    k is `[B, T, Hk, K]`, and g and beta `[B, T, H]`. g is summed within each chunk already, and so is gk, a gate for
    each channel of k.
    """
    op = "chunk_scaled_dot_kkt_fwd"
    check.tensor(op, "k", k, dims="B,T,Hk,K")
    heads = k.shape[2]
    for name, tensor in (("g", g), ("beta", beta)):
        if tensor is not None:
            check.tensor(op, name, tensor, dims="B,T,H")
            heads = tensor.shape[2]
    if k.shape[2] < 1 or heads % k.shape[2] != 0:
        raise ValueError(f"{op}: the {heads} heads must be a multiple of those of k, got k of shape {list(k.shape)}")
    check.optional(op, "g", g, beside=k, shape=[*k.shape[:2], heads])
    check.optional(op, "beta", beta, beside=k, shape=[*k.shape[:2], heads])
    check.optional(op, "gk", gk, beside=k, shape=k.shape)
    check.sequence_count(op, k, cu_seqlens)
    count(op, "chunk_size", chunk_size)
    check.one_of(op, "output_dtype", output_dtype, check.FLOAT_TYPES)

    limit = type_limit(k) or _size_limit(k.shape[3]) or _chunk_limit(chunk_size, output_dtype)
    if not has_kernel(op, k, g, beta, limit=limit if gk is None else "the kernel has no gate for each channel"):
        return reference.chunk_scaled_dot_kkt_fwd(k, g, gk, beta, cu_seqlens, chunk_size, output_dtype)
    products: Tensor = torch.ops.mindspeed_ops.key_products(k, g, beta, cu_seqlens, chunk_size, output_dtype)
    return products


def _solve_sample(s: Samples) -> dict[str, Any]:
    return {"A": s.floats(1, 75, 2, 64, grad=False, through=lambda x: x / 8), "cu_seqlens": s.indices(0, 5, 5, 75)}


@operator(reference.solve_tril, ("invert_triangles",), _solve_sample)
def solve_tril(A: Tensor, cu_seqlens: Tensor | None = None, output_dtype: torch.dtype | None = torch.float) -> Tensor:
    """The inverse of `I + A` for each chunk of A `[B, T, H, chunk]`, which is read below the diagonal. No gradient."""
    op = "solve_tril"
    check.tensor(op, "A", A, dims="B,T,H,chunk")
    if A.shape[3] < 1:
        raise ValueError(f"{op}: A must have chunks of one token or more, got shape {list(A.shape)}")
    check.sequence_count(op, A, cu_seqlens)
    check.one_of(op, "output_dtype", output_dtype, (None, *check.FLOAT_TYPES))
    if not has_kernel(op, A, limit=_chunk_limit(A.shape[3], output_dtype)):
        return reference.solve_tril(A, cu_seqlens, output_dtype)
    inverse: Tensor = torch.ops.mindspeed_ops.invert_triangles(A, cu_seqlens, output_dtype or A.dtype)
    return inverse
