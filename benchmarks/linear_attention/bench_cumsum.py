from __future__ import annotations

import torch
from case import Case, Estimate, Work
from torch import Tensor

from mindspeed_ops import chunk_local_cumsum

TOKENS, HEADS, CHUNK = 16384, 32, 64


def eager_cumsum(g: Tensor) -> tuple[Tensor, ...]:
    return (g.unflatten(1, (-1, CHUNK)).cumsum(2).flatten(1, 2),)


def cumsum(g: Tensor) -> tuple[Tensor, ...]:
    return (chunk_local_cumsum(g, CHUNK),)


def eager_head_first(g: Tensor) -> tuple[Tensor, ...]:
    return (g.unflatten(2, (-1, CHUNK)).cumsum(3).flatten(2, 3),)


def head_first(g: Tensor) -> tuple[Tensor, ...]:
    return (chunk_local_cumsum(g, CHUNK, head_first=True),)


def estimate(shape: tuple[int, ...], goal: float) -> Estimate:
    work = Work(8 * torch.Size(shape).numel(), goal)
    return Estimate("cumsum", "x".join(map(str, shape)), cumsum, lambda: [torch.ones(shape)], work)


CASES = [
    Case("cumsum", cumsum, eager_cumsum, lambda rows: [torch.randn(1, rows, HEADS)], rows=TOKENS),
    Case("cumsum head first", head_first, eager_head_first, lambda rows: [torch.randn(1, HEADS, rows)], rows=TOKENS),
]
# The first is so small that the launch is much of its time.
ESTIMATES = [estimate((1, TOKENS, HEADS), 0.28), estimate((1, 4096, HEADS, 128), 0.85)]
