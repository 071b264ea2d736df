"""What a bench_*.py file declares: CASES to time, and ESTIMATES to put through the simulator's model of a chip."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindspeed_ops import sim

# What a 910B1 sustains on a streaming add.
LIMIT_BYTES_PER_US = 1.5e6


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable[..., tuple[Tensor, ...]]
    # The same function as model code writes it without us.
    eager: Callable[..., tuple[Tensor, ...]]
    # The inputs' shapes for a number of rows.
    shapes: Callable[[int], list[tuple[int, ...]]]
    rows: int


@dataclass(frozen=True)
class Direction:
    profile: sim.Profile
    least_bytes: int

    @property
    def traffic(self) -> float:
        return self.profile.gm_bytes / self.least_bytes

    @property
    def share_of_limit(self) -> float:
        return self.least_bytes / LIMIT_BYTES_PER_US / self.profile.estimated_us


@dataclass(frozen=True)
class Estimate:
    name: str
    ours: Callable[..., Sequence[Tensor]]
    shapes: list[tuple[int, ...]]
    # How many tensors of the first input's size the forward, and the backward, must read or write.
    tensors_moved: tuple[int, int]

    @property
    def label(self) -> str:
        return f"{self.name} {'x'.join(map(str, self.shapes[0]))}"

    def run(self) -> tuple[Direction, Direction]:
        inputs = [torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in self.shapes]
        with sim.profile("ascend910b1") as forward:
            outputs = self.ours(*inputs)
        with sim.profile("ascend910b1") as backward:
            torch.autograd.grad(outputs, inputs, [output.detach() for output in outputs])
        least_forward, least_backward = (count * inputs[0].nbytes for count in self.tensors_moved)
        return Direction(forward, least_forward), Direction(backward, least_backward)


def declared(name: str) -> list[Any]:
    """The list of this name from every bench_*.py beside this file."""
    files = sorted(Path(__file__).parent.glob("bench_*.py"))
    return [item for file in files for item in getattr(importlib.import_module(file.stem), name)]
