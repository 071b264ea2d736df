from __future__ import annotations

import torch
from case import Case, Estimate, Work, factor, floats, ones
from torch import Tensor

import mindspeed_ops as ops


def gemm(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    d = a.new_empty(a.shape[0], b.shape[0])
    ops.bf16_gemm_nt(a, b, d)
    return (d,)


def matrices(rows: int) -> list[Tensor]:
    return floats((rows, 2048), (2048, 2048), grad=False)


def matmul_add(x: Tensor, dy: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    ops.npu_matmul_add_fp32(x, dy, grad)
    return (grad,)


def uneven(experts: int, rows: int) -> Tensor:
    """From a quarter of the mean to nearly twice it, in no order, and none a multiple of a tile."""
    shares = 0.25 + 1.5 * (torch.arange(experts) * 13 % experts) / (experts - 1)
    return (shares.cumsum(0) * rows).round().long().diff(prepend=torch.zeros(1, dtype=torch.long))


def grouped(n: int, k: int, goals: tuple[float, float]) -> Estimate:
    experts, rows = 32, 32 * 512
    x, weight, y, flops = 2 * rows * k, 2 * experts * n * k, 2 * rows * n, 2 * rows * n * k
    return Estimate(
        "grouped_matmul",
        f"{experts} experts of {n}x{k}, {rows} rows",
        lambda *arguments: (ops.grouped_matmul(*arguments),),
        lambda: [*ones((rows, k), (experts, n, k)), uneven(experts, 512)],
        Work(x + weight + y, goals[0], flops),
        Work(2 * x + 2 * weight + y, goals[1], 2 * flops),
    )


CASES = [Case("gemm", gemm, lambda a, b: (factor(a) @ factor(b).t(),), matrices, 1024, compiles=False, grows=False)]
SIDE = 4096
ESTIMATES = [
    Estimate(
        "gemm",
        "4096x4096x4096",
        gemm,
        lambda: ones((SIDE, SIDE), (SIDE, SIDE), grad=False),
        Work(6 * SIDE**2, 0.84, 2 * SIDE**3),
    ),
    Estimate(
        "matmul_add",
        "4096 rows into 2048x2048",
        matmul_add,
        lambda: [*ones((SIDE, 2048), (SIDE, 2048), grad=False), torch.zeros(2048, 2048)],
        Work(4 * SIDE * 2048 + 8 * 2048**2, 0.70, 2 * SIDE * 2048**2, most_traffic=1.1),
    ),
    grouped(2048, 512, (0.74, 0.73)),
    grouped(512, 2048, (0.76, 0.73)),
]
