from __future__ import annotations

import torch
from case import Case, Estimate, Work, factor, floats, ones
from torch import Tensor

from mindspeed_ops import npu_gmm, npu_groupmatmul_add_fp32

EXPERTS, ROWS, K, N = 16, 8192, 2048, 512


def totals(rows: int) -> Tensor:
    return torch.randint(EXPERTS, (rows,)).bincount(minlength=EXPERTS).cumsum(0)


def gmm(x: Tensor, weight: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    return (npu_gmm(x, weight, group_list=ends),)


def eager_gmm(x: Tensor, weight: Tensor, ends: Tensor) -> tuple[Tensor, ...]:
    parts = factor(x).tensor_split(ends[:-1])
    return (torch.cat([part @ matrix for part, matrix in zip(parts, factor(weight), strict=True)]).to(x.dtype),)


def add(x: Tensor, dy: Tensor, ends: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    npu_groupmatmul_add_fp32(x, dy, ends, grad)
    return (grad,)


def eager_add(x: Tensor, dy: Tensor, ends: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    """In float32, since PyTorch on a CPU cannot add a product of bf16 to float32 without rounding it."""
    for total, inputs, upstream in zip(grad, *(t.float().tensor_split(ends[:-1]) for t in (x, dy)), strict=True):
        total.addmm_(inputs.t(), upstream)
    return (grad,)


def add_inputs(rows: int) -> list[Tensor]:
    return [*floats((rows, N), (rows, N), grad=False), totals(rows)]


CASES = [
    Case(
        "npu_gmm",
        gmm,
        eager_gmm,
        lambda rows: [*floats((rows, N), (EXPERTS, N, N)), totals(rows)],
        1024,
        compiles=False,
    ),
    Case(
        "groupmatmul_add",
        lambda x, dy, ends: add(x, dy, ends, torch.zeros(EXPERTS, N, N)),
        lambda x, dy, ends: eager_add(x, dy, ends, torch.zeros(EXPERTS, N, N)),
        add_inputs,
        1024,
        compiles=False,
    ),
]
X, WEIGHT, Y, FLOPS = 2 * ROWS * K, 2 * EXPERTS * K * N, 2 * ROWS * N, 2 * ROWS * K * N
SHAPE = f"{ROWS} rows, {EXPERTS} experts of {K}x{N}"
ESTIMATES = [
    Estimate(
        "npu_gmm",
        SHAPE,
        gmm,
        lambda: [*ones((ROWS, K), (EXPERTS, K, N)), totals(ROWS)],
        Work(X + WEIGHT + Y, 0.65, FLOPS),
        Work(2 * X + 2 * WEIGHT + Y, 0.65, 2 * FLOPS),
        slow=True,
    ),
    Estimate(
        "groupmatmul_add",
        SHAPE,
        add,
        lambda: [*ones((ROWS, K), (ROWS, N), grad=False), totals(ROWS), torch.zeros(EXPERTS, K, N)],
        Work(X + Y + 4 * WEIGHT, 0.7, FLOPS),
    ),
]
