"""The gated delta rule in chunks, on the cube, and the stages that callers put together themselves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.context import CPContext, compare
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import widen
from ..._core.samples import Samples
from ..._core.tensors import CU_SEQLENS, CUBE_TYPES, FLOAT_TYPES, Rule, Tensors, factors, floats
from . import delta_rule_reference as reference
from .context_parallel import ChunkedRule, across_ranks


def rule_tensors(keys: Callable[..., Rule], **like_q: Any) -> dict[str, Rule]:
    """Of the chunked rule and of the recurrent one. G value heads share each key head."""
    return {
        "q": keys("B,T,Hk,K", above_zero=("Hk", "K")),
        "k": keys("B,T,Hk,K", **like_q),
        "v d_o": keys("B,T,G*Hk,V", **like_q),
        "g beta": floats("B,T,G*Hk"),
        "cu_seqlens": CU_SEQLENS,
        "initial_state": floats("N,G*Hk,K,V"),
        "d_final_state": floats("N,G*Hk,K,V", (torch.float32,)),
    }


def kept_tensors(gates: str, inverses: int) -> dict[str, Rule]:
    """What the forward's kernel may keep for the backward's, given the widths that depend on the kind of decay."""
    return {
        "gates": floats(f"G*Hk,B,T,{gates}", (torch.float32,)),
        "inverses": factors(f"G*Hk,B,T,{inverses}", kernel_like="q"),
        "scores": factors("G*Hk,B,T,64", kernel_like="q"),
        "writes": factors("G*Hk,B,T,K", kernel_like="q"),
        "residuals": factors("G*Hk,B,T,V", kernel_like="q"),
        "states": factors("chunks,G*Hk,K,V", kernel_like="q"),
    }


RULE = Tensors(
    rule_tensors(factors, kernel_like="q") | kept_tensors("4", 128),
    kernels=("delta_rule_chunks_forward", "delta_rule_chunks_backward"),
)
PRODUCTS = Tensors(
    {
        "k": factors("B,T,Hk,K", above_zero=("Hk",)),
        "gk": floats("B,T,Hk,K"),
        "g beta": floats("B,T,G*Hk"),
        "cu_seqlens": CU_SEQLENS,
    },
    kernels=["key_products"],
)
TRIANGLES = Tensors(
    {"A a": floats("B,T,H,chunk", above_zero=("chunk",)), "cu_seqlens": CU_SEQLENS}, kernels=["invert_triangles"]
)


def rule_sample(s: Samples) -> dict[str, Any]:
    return {
        "q": s.floats(1, 75, 1, 48),
        "k": s.floats(1, 75, 1, 48),
        "v": s.floats(1, 75, 2, 32),
        "g": s.floats(1, 75, 2, through=lambda x: -x.abs() / 10),
        "beta": s.floats(1, 75, 2, through=torch.sigmoid),
        "initial_state": s.floats(3, 2, 48, 32),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": s.indices(0, 5, 5, 75),
    }


@operator(RULE.kernels, rule_sample, CUBE_TYPES, 2e-2)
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
    skip_recompute: bool = False,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    *,
    cp_context: CPContext | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes the gated delta rule in chunks, for training and prefill.

    Each value head has a state `S [K, V]`. For each token, `S = exp(g) * S`, then
    `S += outer(k, beta * (v - S.T @ k))`, and the output is `o = scale * S.T @ q`. Gradients flow from the output and
    the final state to all float inputs.

    Args:
        q: The queries, `[B, T, Hk, K]`.
        k: The keys, `[B, T, Hk, K]`.
        v: The values, `[B, T, Hv, V]`. Value head `h` uses key head `h // (Hv / Hk)`.
        g: The logarithm of the decay, `[B, T, Hv]`, in any float type. Values below -100 count as -100.
        beta: The strength of each update, `[B, T, Hv]`, in any float type.
        scale: The default is `K ** -0.5`.
        initial_state: `[N, Hv, K, V]`. The default is zero.
        output_final_state: Whether to return the final state.
        use_qk_l2norm_in_kernel: Whether to normalise `q` and `k` as `l2norm` does, but without rounding the result.
        cu_seqlens: The offsets of `N` sequences that are packed into `B = 1`, `[N + 1]`. Without it, `N = B`. An empty
            sequence keeps its state.
        chunk_size: Has no effect, because the kernels always use chunks of 64.
        head_first: Whether the heads come before `T` in the first five arguments and the output.
        skip_recompute: Whether to save the forward's intermediate values for a faster backward. The results do not
            change.
        cu_seqlens_cpu: Has no effect.
        chunk_indices: Has no effect.
        cp_context: For context parallelism. The inputs are then this rank's part of one packed row, and the context
            gives the offsets.

    Returns:
        `(o, final_state)`. `o` is like `v`. The state is float32 `[N, Hv, K, V]`, or `None` unless it was requested.
    """
    op = "chunk_gated_delta_rule"
    if cp_context is not None:
        compare(op, cp_context, locals())
        cu_seqlens = None
    if head_first:
        for name, tensor in (("q", q), ("k", k), ("v", v), ("g", g), ("beta", beta)):
            check.rank(op, name, tensor, ["B,H,T" if name in ("g", "beta") else "B,H,T,D"])
        q, k, v, g, beta = (tensor.transpose(1, 2) for tensor in (q, k, v, g, beta))
    call = Call(op, RULE, q=q, k=k, v=v, g=g, beta=beta, cu_seqlens=cu_seqlens, initial_state=initial_state)
    check.count(op, "chunk_size", chunk_size)
    scale = q.shape[3] ** -0.5 if scale is None else check.number(op, "scale", scale)
    flags = output_final_state, use_qk_l2norm_in_kernel, skip_recompute and torch.is_grad_enabled()
    chunks = call.choose(reference.delta_rule_chunks_forward)
    if cp_context is None:
        o, final_state = chunks(q, k, v, g, beta, widen(initial_state), cu_seqlens, scale, *flags)[:2]
    else:
        o, final_state = across_ranks(ChunkedRule(op, chunks, scale, *flags[1:]), (q, k, v, g, beta), cp_context), None
    return o.transpose(1, 2) if head_first else o, final_state if output_final_state else None


def _products_sample(s: Samples) -> dict[str, Any]:
    return {
        "k": s.floats(1, 75, 2, 24, grad=False),
        "g": s.floats(1, 75, 2, grad=False),
        "beta": s.floats(1, 75, 2, grad=False),
        "cu_seqlens": s.indices(0, 5, 5, 75),
    }


@operator(PRODUCTS.kernels, _products_sample, CUBE_TYPES)
def chunk_scaled_dot_kkt_fwd(
    k: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    beta: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Computes the matrix `A` that the chunked delta rule inverts. It has no gradient.

    Within a chunk, `A[i, j] = beta[i] * (k[i] @ k[j]) * exp(g[i] - g[j])` for `j < i`. Its other entries are 0.

    Args:
        k: The keys, `[B, T, Hk, K]`.
        g: The log decay, `[B, T, H]`, already summed by `chunk_local_cumsum`.
        gk: A log decay for each channel, summed likewise. With it, the PyTorch reference runs.
        beta: `[B, T, H]`.
        cu_seqlens: The offsets of packed sequences, `[N + 1]`.
        chunk_size: The number of tokens in a chunk.
        output_dtype: The type of the result.

    Returns:
        `[B, T, H, chunk_size]`.
    """
    op = "chunk_scaled_dot_kkt_fwd"
    call = Call(op, PRODUCTS, k=k, gk=gk, g=g, beta=beta, cu_seqlens=cu_seqlens)
    call.sizes["chunk_size"] = chunk_size = check.count(op, "chunk_size", chunk_size)
    check.one_of(op, "output_dtype", output_dtype, FLOAT_TYPES)
    limit = check.output_limit(op, output_dtype) if gk is None else "the kernel has no gate for each channel"
    beyond_the_kernel = () if gk is None else (gk,)
    return call.choose(reference.key_products, limit)(
        k, g, beta, cu_seqlens, chunk_size, output_dtype, *beyond_the_kernel
    )


def _solve_sample(s: Samples) -> dict[str, Any]:
    return {"A": s.floats(1, 75, 2, 64, grad=False, through=lambda x: x / 8), "cu_seqlens": s.indices(0, 5, 5, 75)}


@operator(TRIANGLES.kernels, _solve_sample)
def solve_tril(A: Tensor, cu_seqlens: Tensor | None = None, output_dtype: torch.dtype | None = torch.float) -> Tensor:
    """Inverts `I + A` for each chunk, by substitution in float32. It has no gradient.

    Args:
        A: `[B, T, H, chunk_size]`. Only the entries below each chunk's diagonal are read.
        cu_seqlens: The offsets of packed sequences, `[N + 1]`.
        output_dtype: The type of the result. `None` means the type of `A`.
    """
    op = "solve_tril"
    call = Call(op, TRIANGLES, A=A, cu_seqlens=cu_seqlens)
    invert = call.choose(reference.invert_triangles, check.output_limit(op, output_dtype))
    return invert(A, cu_seqlens, output_dtype or A.dtype)
