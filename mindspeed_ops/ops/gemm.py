"""Matrix products on the cube: into a given tensor, accumulated, and grouped by expert."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator, register_gradient
from .._samples import InPlace, Samples
from ..reference import gemm as reference
from ._cube import CUBE_TYPES, type_limit

GROUPED = ("grouped_matmul_forward", "grouped_matmul_backward")


def _check_result(op: str, name: str, d: Tensor, a: Tensor, shape: list[int]) -> None:
    check.tensor(op, name, d, beside=a, shape=shape, dtypes=[a.dtype] + [torch.float32] * (a.dtype != torch.float32))
    if d.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{op}: {name} changes in place with no gradient, so it must not require one")


def _check_depths(op: str, names: str, first: Tensor, second: Tensor, depths: tuple[int, int]) -> None:
    if depths[0] != depths[1]:
        raise ValueError(f"{op}: {names}, got shapes {list(first.shape)} and {list(second.shape)}")


def _limit(a: Tensor, columns: int) -> str | None:
    return type_limit(a) or (None if columns < 2**30 else "the kernels write fewer than 2**30 columns")


def _multiply(op: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> None:
    if not has_kernel(op, a, c, limit=_limit(a, d.shape[1])):
        return reference.gemm(a, b, d, c)
    other = None if c is None or c is d else c.detach()
    torch.ops.mindspeed_ops.gemm(a.detach(), b.detach(), d, other, c is d)


def _gemm(layout: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> None:
    op = f"bf16_gemm_{layout}"
    a_dims, b_dims = "K,M" if layout[0] == "t" else "M,K", "N,K" if layout[1] == "t" else "K,N"
    check.tensor(op, "a", a, dims=a_dims)
    check.tensor(op, "b", b, beside=a, dims=b_dims, dtypes=[a.dtype])
    left, right = a.t() if layout[0] == "t" else a, b.t() if layout[1] == "t" else b
    _check_depths(op, f"a [{a_dims}] and b [{b_dims}] must have one K", a, b, (left.shape[1], right.shape[0]))
    _check_result(op, "d", d, a, [left.shape[0], right.shape[1]])
    check.optional(op, "c", c, beside=a, shape=d.shape)
    _multiply(op, left, right, d, c)


def _gemm_sample(a: tuple[int, int], b: tuple[int, int], adds: bool) -> Callable[[Samples], dict[str, Any]]:
    return lambda s: {
        "a": s.floats(*a, grad=False),
        "b": s.floats(*b, grad=False),
        "d": InPlace(s.floats(150, 70, grad=False)),
        "c": s.floats(150, 70, dtype=torch.float32, grad=False) if adds else None,
    }


@operator(reference.bf16_gemm_nt, ("gemm",), _gemm_sample((150, 300), (70, 300), False), CUBE_TYPES)
def bf16_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a @ b.T`, for a `[M, K]` and b `[N, K]`. d has their type or float32, and c may be d."""
    _gemm("nt", a, b, d, c)


@operator(reference.bf16_gemm_nn, ("gemm",), _gemm_sample((150, 40), (40, 70), True), CUBE_TYPES)
def bf16_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a @ b`, for a `[M, K]` and b `[K, N]`."""
    _gemm("nn", a, b, d, c)


@operator(reference.bf16_gemm_tn, ("gemm",), _gemm_sample((40, 150), (40, 70), False), CUBE_TYPES)
def bf16_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a.T @ b`, for a `[K, M]` and b `[K, N]`."""
    _gemm("tn", a, b, d, c)


@operator(reference.bf16_gemm_tt, ("gemm",), _gemm_sample((40, 150), (70, 40), True), CUBE_TYPES)
def bf16_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """`d = c + a.T @ b.T`, for a `[K, M]` and b `[N, K]`."""
    _gemm("tt", a, b, d, c)


def _matmul_add(op: str, total_input: Tensor, grad_output: Tensor, grad: Tensor) -> None:
    check.tensor(op, "total_input", total_input)
    check.tensor(op, "grad_output", grad_output, beside=total_input, dtypes=[total_input.dtype])
    if min(total_input.dim(), grad_output.dim()) < 2:
        shapes = f"{list(total_input.shape)} and {list(grad_output.shape)}"
        raise ValueError(f"{op}: total_input must have shape [..., M, K] and grad_output [..., M, N], got {shapes}")
    x, dy = total_input.flatten(0, -2), grad_output.flatten(0, -2)
    _check_depths(op, "total_input and grad_output must have as many rows", x, dy, (x.shape[0], dy.shape[0]))
    _check_result(op, "grad", grad, x, [dy.shape[1], x.shape[1]])
    _multiply(op, dy.t(), x, grad, grad)


def _matmul_add_sample(dtype: torch.dtype | None) -> Callable[[Samples], dict[str, Any]]:
    return lambda s: {
        "total_input": s.floats(90, 50, grad=False),
        "grad_output": s.floats(90, 140, grad=False),
        "grad": InPlace(s.floats(140, 50, dtype=dtype, grad=False)),
    }


@operator(reference.npu_matmul_add_fp32, ("gemm",), _matmul_add_sample(torch.float32), CUBE_TYPES)
def npu_matmul_add_fp32(total_input: Tensor, grad_output: Tensor, grad: Tensor) -> None:
    """`grad [N, K] += grad_output [M, N].T @ total_input [M, K]`, in place. Leading dimensions count as rows."""
    _matmul_add("npu_matmul_add_fp32", total_input, grad_output, grad)


@operator(reference.npu_matmul_add_fp16, ("gemm",), _matmul_add_sample(None), CUBE_TYPES)
def npu_matmul_add_fp16(total_input: Tensor, grad_output: Tensor, grad: Tensor) -> None:
    """As `npu_matmul_add_fp32`, for a 16-bit `grad`. The sum is rounded once."""
    _matmul_add("npu_matmul_add_fp16", total_input, grad_output, grad)


def _contiguous_sample(s: Samples) -> dict[str, Any]:
    return {
        "a": s.floats(140, 40, grad=False),
        "b": s.floats(3, 50, 40, grad=False),
        "d": InPlace(s.floats(140, 50, grad=False)),
        "m_indices": s.indices(*[2] * 17, *[-1] * 3, *[0] * 120),
    }


@operator(reference.m_grouped_bf16_gemm_nt_contiguous, ("gemm_indexed",), _contiguous_sample, CUBE_TYPES)
def m_grouped_bf16_gemm_nt_contiguous(a: Tensor, b: Tensor, d: Tensor, m_indices: Tensor) -> None:
    """`d[i] = a[i] @ b[m_indices[i]].T`, and zero where the index is -1. A group's rows lie together."""
    op = "m_grouped_bf16_gemm_nt_contiguous"
    check.tensor(op, "a", a, dims="M,K")
    check.tensor(op, "b", b, beside=a, dims="G,N,K", dtypes=[a.dtype])
    _check_depths(op, "a [M,K] and b [G,N,K] must have one K", a, b, (a.shape[1], b.shape[2]))
    _check_result(op, "d", d, a, [a.shape[0], b.shape[1]])
    check.tensor(op, "m_indices", m_indices, beside=a, shape=[a.shape[0]], dtypes=check.INDEX_TYPES)
    if not has_kernel(op, a, limit=_limit(a, b.shape[1])):
        return reference.m_grouped_bf16_gemm_nt_contiguous(a, b, d, m_indices)
    torch.ops.mindspeed_ops.gemm_indexed(a.detach(), b.detach().transpose(1, 2), d, m_indices)


def _masked_sample(s: Samples) -> dict[str, Any]:
    return {
        "a": s.floats(3, 40, 30, grad=False),
        "b": s.floats(3, 50, 30, grad=False),
        "d": InPlace(s.floats(3, 40, 50, grad=False)),
        "masked_m": s.indices(33, 0, 1),
        "expected_m": 12,
    }


@operator(reference.m_grouped_bf16_gemm_nt_masked, ("gemm_masked",), _masked_sample, CUBE_TYPES)
def m_grouped_bf16_gemm_nt_masked(a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int) -> None:
    """`d[g, :m] = a[g, :m] @ b[g].T` with `m = masked_m[g]`. The other rows stay, and `expected_m` is not needed."""
    op = "m_grouped_bf16_gemm_nt_masked"
    check.tensor(op, "a", a, dims="G,M,K")
    check.tensor(op, "b", b, beside=a, dims="G,N,K", dtypes=[a.dtype])
    check.tensor(op, "b", b, shape=[a.shape[0], b.shape[1], a.shape[2]])
    _check_result(op, "d", d, a, [a.shape[0], a.shape[1], b.shape[1]])
    check.tensor(op, "masked_m", masked_m, beside=a, shape=[a.shape[0]], dtypes=check.INDEX_TYPES)
    if not has_kernel(op, a, limit=_limit(a, b.shape[1])):
        return reference.m_grouped_bf16_gemm_nt_masked(a, b, d, masked_m, expected_m)
    torch.ops.mindspeed_ops.gemm_masked(a.detach(), b.detach().transpose(1, 2), d, masked_m)


def _grouped_sample(s: Samples) -> dict[str, Any]:
    return {"x": s.floats(160, 40), "weight": s.floats(4, 50, 40), "group_sizes": s.indices(130, 0, 1, 20)}


@operator(reference.grouped_matmul, GROUPED, _grouped_sample, CUBE_TYPES)
def grouped_matmul(x: Tensor, weight: Tensor, group_sizes: Tensor) -> Tensor:
    """Multiplies each group's rows of x `[M, K]` by its `weight[g].T`. Rows past the last group give zero.

    weight is `[G, N, K]`. One in float32 is first rounded to the type of x, as autocast would round it.
    """
    op = "grouped_matmul"
    check.tensor(op, "x", x, dims="M,K")
    check.tensor(
        op, "weight", weight, beside=x, dims="G,N,K", dtypes=[x.dtype] + [torch.float32] * (x.dtype in CUBE_TYPES)
    )
    _check_depths(op, "x [M,K] and weight [G,N,K] must have one K", x, weight, (x.shape[1], weight.shape[2]))
    check.tensor(op, "group_sizes", group_sizes, beside=x, shape=[weight.shape[0]], dtypes=check.INDEX_TYPES)
    if not has_kernel(op, x, limit=_limit(x, max(weight.shape[1], weight.shape[2]))):
        return reference.grouped_matmul(x, weight, group_sizes)
    y: Tensor = torch.ops.mindspeed_ops.grouped_matmul_forward(x, weight.to(x.dtype), group_sizes)
    return y


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    for_x, for_weight = ctx.needs_input_grad[:2]
    dx, dweight = torch.ops.mindspeed_ops.grouped_matmul_backward(dy, *ctx.saved_tensors, for_x, for_weight)
    return dx if for_x else None, dweight if for_weight else None, None


register_gradient(*GROUPED, _save, _differentiate)
