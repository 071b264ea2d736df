"""Matrix products on the cube: into a given tensor, accumulated, and grouped by expert."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.dispatch import Call, call_kernel_as
from ..._core.operators import operator
from ..._core.precision import as_autocast_would
from ..._core.samples import InPlace, Samples
from ..._core.tensors import CUBE_TYPES, Rule, Tensors, factors, floats, indices
from . import gemm_reference as reference


def product_rules(a: str, b: str, d: str, names: Sequence[str] = "abd") -> dict[str, Rule]:
    """Two factors of one type, and a result of that type or float32."""
    rules = [factors(a), factors(b, like=names[0]), floats(d, like=names[0], or_float32=True)]
    return dict(zip(names, rules, strict=True))


def _plain(layout: str) -> dict[str, Rule]:
    a, b = "K,M" if layout[0] == "t" else "M,K", "N,K" if layout[1] == "t" else "K,N"
    return product_rules(a, b, "M,N") | {"c": floats("M,N")}


def _indexed(b: str) -> dict[str, Rule]:
    return product_rules("M,K", b, "M,N") | {"m_indices": indices("M")}


def _masked(b: str) -> dict[str, Rule]:
    return product_rules("G,M,K", b, "G,M,N") | {"masked_m": indices("G")}


# The kernels take each factor untransposed, as a view, and read it without a copy.
GEMM = Tensors(_plain("nn"), kernels=["gemm"]).kernels
GEMM_INDEXED = Tensors(_indexed("G,K,N"), kernels=["gemm_indexed"]).kernels
GEMM_MASKED = Tensors(_masked("G,K,N"), kernels=["gemm_masked"]).kernels
PLAIN = {layout: Tensors(_plain(layout)) for layout in ("nt", "nn", "tn", "tt")}
INDEXED, MASKED = Tensors(_indexed("G,N,K")), Tensors(_masked("G,N,K"))
MATMUL_ADD = Tensors(product_rules("rows,N", "rows,M", "M,N", ("total_input", "grad_output", "grad")))
GROUPED = Tensors(
    {
        "x": factors("M,K"),
        "weight": floats("G,N,K", like="x", or_float32=True),
        "group_sizes": indices("G"),
        "dy": factors("M,N", like="x"),
    },
    kernels=("grouped_matmul_forward", "grouped_matmul_backward"),
)


def _multiply(call: Call, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None, names: dict[str, str]) -> None:
    """`names` are the caller's for the kernel's arguments."""
    call_kernel_as(names | {"gemm": call.op}, call.choose(reference.gemm), a, b, d, None if c is d else c, c is d)


def _gemm(layout: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> None:
    call = Call(f"bf16_gemm_{layout}", PLAIN[layout], a=a, b=b, d=d, c=c)
    _multiply(call, a.t() if layout[0] == "t" else a, b.t() if layout[1] == "t" else b, d, c, {})


def _gemm_sample(a: tuple[int, int], b: tuple[int, int], adds: bool) -> Callable[[Samples], dict[str, Any]]:
    return lambda s: {
        "a": s.floats(*a, grad=False),
        "b": s.floats(*b, grad=False),
        "d": InPlace(s.floats(150, 70, grad=False)),
        "c": s.floats(150, 70, dtype=torch.float32, grad=False) if adds else None,
    }


@operator(GEMM, _gemm_sample((150, 300), (70, 300), False), CUBE_TYPES, overwrites=("d",))
def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "") -> None:
    """Computes `d = c + a @ b.T`, in place and without a gradient.

    Args:
        a: `[M, K]`, in bfloat16 or float16.
        b: `[N, K]`, in the same type.
        d: Receives the result, `[M, N]`, in that type or float32. It is rounded once, after `c` is added.
        c: An optional addend, `[M, N]`, in any float type. It may be `d`.
        compiled_dims: Has no effect.
    """
    _gemm("nt", a, b, d, c)


@operator(GEMM, _gemm_sample((150, 40), (40, 70), True), CUBE_TYPES, overwrites=("d",))
def bf16_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "") -> None:
    """Computes `d = c + a @ b` for `a [M, K]` and `b [K, N]`. See `bf16_gemm_nt`."""
    _gemm("nn", a, b, d, c)


@operator(GEMM, _gemm_sample((40, 150), (40, 70), False), CUBE_TYPES, overwrites=("d",))
def bf16_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "") -> None:
    """Computes `d = c + a.T @ b` for `a [K, M]` and `b [K, N]`. See `bf16_gemm_nt`."""
    _gemm("tn", a, b, d, c)


@operator(GEMM, _gemm_sample((40, 150), (70, 40), True), CUBE_TYPES, overwrites=("d",))
def bf16_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "") -> None:
    """Computes `d = c + a.T @ b.T` for `a [K, M]` and `b [N, K]`. See `bf16_gemm_nt`."""
    _gemm("tt", a, b, d, c)


def _matmul_add(op: str, total_input: Tensor, grad_output: Tensor, grad: Tensor) -> None:
    x, dy = (t.flatten(0, -2) if isinstance(t, Tensor) and t.dim() > 2 else t for t in (total_input, grad_output))
    call = Call(op, MATMUL_ADD, total_input=x, grad_output=dy, grad=grad)
    _multiply(call, dy.t(), x, grad, grad, {"a": "grad_output", "b": "total_input", "d": "grad"})


def _matmul_add_sample(dtype: torch.dtype | None) -> Callable[[Samples], dict[str, Any]]:
    return lambda s: {
        "total_input": s.floats(90, 50, grad=False),
        "grad_output": s.floats(90, 140, grad=False),
        "grad": InPlace(s.floats(140, 50, dtype=dtype, grad=False)),
    }


@operator(GEMM, _matmul_add_sample(torch.float32), CUBE_TYPES, overwrites=("grad",))
def npu_matmul_add_fp32(total_input: Tensor, grad_output: Tensor, grad: Tensor) -> None:
    """Accumulates a linear layer's weight gradient in place: `grad += grad_output.T @ total_input`.

    Args:
        total_input: The layer's input, `[..., K]`.
        grad_output: The gradient of its output, `[..., N]`.
        grad: The accumulator, `[N, K]`, in float32 or the type of the factors.
    """
    _matmul_add("npu_matmul_add_fp32", total_input, grad_output, grad)


@operator(GEMM, _matmul_add_sample(None), CUBE_TYPES, overwrites=("grad",))
def npu_matmul_add_fp16(total_input: Tensor, grad_output: Tensor, grad: Tensor) -> None:
    """The same as `npu_matmul_add_fp32`, under MindSpeed's name for a 16-bit `grad`. The sum is rounded once."""
    _matmul_add("npu_matmul_add_fp16", total_input, grad_output, grad)


def _contiguous_sample(s: Samples) -> dict[str, Any]:
    return {
        "a": s.floats(140, 40, grad=False),
        "b": s.floats(3, 50, 40, grad=False),
        "d": InPlace(s.floats(140, 50, grad=False)),
        "m_indices": s.indices(*[2] * 17, *[-1] * 3, *[0] * 120),
    }


@operator(GEMM_INDEXED, _contiguous_sample, CUBE_TYPES, overwrites=("d",))
def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor, b: Tensor, d: Tensor, m_indices: Tensor, compiled_dims: str = ""
) -> None:
    """Multiplies each row by the matrix of its group: `d[i] = a[i] @ b[m_indices[i]].T`.

    Args:
        a: `[M, K]`. The rows of a group must be adjacent, but need no alignment.
        b: `[G, N, K]`.
        d: Receives the result, `[M, N]`.
        m_indices: The group of each row, `[M]`. A row with -1 gives zeros.
        compiled_dims: Has no effect.
    """
    call = Call("m_grouped_bf16_gemm_nt_contiguous", INDEXED, a=a, b=b, d=d, m_indices=m_indices)
    call.choose(reference.gemm_indexed)(a, b.transpose(1, 2), d, m_indices)


def _masked_sample(s: Samples) -> dict[str, Any]:
    return {
        "a": s.floats(3, 40, 30, grad=False),
        "b": s.floats(3, 50, 30, grad=False),
        "d": InPlace(s.floats(3, 40, 50, grad=False)),
        "masked_m": s.indices(33, 0, 1),
        "expected_m": 12,
    }


@operator(GEMM_MASKED, _masked_sample, CUBE_TYPES, overwrites=("d",))
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = ""
) -> None:
    """Multiplies the first rows of each group: `d[g, :m] = a[g, :m] @ b[g].T`, where `m = masked_m[g]`.

    Args:
        a: `[G, M, K]`.
        b: `[G, N, K]`.
        d: Receives the result, `[G, M, N]`. Its other rows are not changed.
        masked_m: The number of valid rows in each group, `[G]`.
        expected_m: Has no effect.
        compiled_dims: Has no effect.
    """
    call = Call("m_grouped_bf16_gemm_nt_masked", MASKED, a=a, b=b, d=d, masked_m=masked_m)
    call.choose(reference.gemm_masked)(a, b.transpose(1, 2), d, masked_m)


def _grouped_sample(s: Samples) -> dict[str, Any]:
    return {"x": s.floats(160, 40), "weight": s.floats(4, 50, 40), "group_sizes": s.indices(130, 0, 1, 20)}


@operator(GROUPED.kernels, _grouped_sample, CUBE_TYPES)
def grouped_matmul(x: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    """Applies each expert's linear layer to its own rows: `x[rows] @ weight[g].T`. It has gradients.

    Args:
        x: The rows, `[M, K]`, sorted by expert.
        weight: `[G, N, K]`. A float32 weight is first rounded to the type of `x`, as under autocast, and so is its
            gradient.
        group_sizes: The number of rows of each expert, `[G]`.

    Returns:
        `[M, N]`, with zeros in the rows past the last group.
    """
    x, weight = as_autocast_would(x, weight)
    call = Call("grouped_matmul", GROUPED, x=x, weight=weight, group_sizes=group_sizes)
    return call.choose(reference.grouped_matmul_forward)(x, weight.to(x.dtype), group_sizes)
