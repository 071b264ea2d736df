"""What a bench_*.py file declares: CASES to time, and ESTIMATES to put through the simulator's model of a chip."""

from __future__ import annotations

import contextlib
import importlib
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mindspeed_ops import sim
from mindspeed_ops.sim._settings import CHIPS

# What a 910B1 sustains on a streaming add, and the peak of one cube in 16-bit types.
LIMIT_BYTES_PER_US = 1.5e6
CUBE_FLOPS_PER_CYCLE = 2 * 16**3

Function = Callable[..., Sequence[Tensor]]


def floats(*shapes: tuple[int, ...], grad: bool = True) -> list[Tensor]:
    return [torch.randn(shape).bfloat16().requires_grad_(grad) for shape in shapes]


def ones(*shapes: tuple[int, ...], grad: bool = True) -> list[Tensor]:
    """Quicker to make, for an estimate that does not depend on the values."""
    return [torch.ones(shape, dtype=torch.bfloat16, requires_grad=grad) for shape in shapes]


def factor(x: Tensor) -> Tensor:
    """A peer multiplies in bf16, as we do. A CPU without bf16 instructions gets float32, since there PyTorch's bf16
    products are up to 40 times as slow, which would flatter us."""
    return x.float() if x.is_cpu and not torch.cpu._is_avx512_bf16_supported() else x.bfloat16()


@dataclass(frozen=True)
class Case:
    name: str
    ours: Function
    # The same function as model code writes it without us.
    eager: Function
    # CPU tensors for a number of rows. If any requires a gradient, the backward is timed too.
    inputs: Callable[[int], list[Tensor]]
    rows: int
    # Whether to time torch.compile on `eager`, and ours at ten times the rows.
    compiles: bool = True
    grows: bool = True
    most_rounds: int = sys.maxsize


@dataclass(frozen=True)
class Work:
    """The least that a direction must move and multiply, and the goals that the tests hold it to."""

    least_bytes: int
    least_share: float
    flops: int = 0
    most_traffic: float = 1.05
    soc: str = "ascend910b1"

    @property
    def limit_us(self) -> float:
        cubes, _, megahertz, _ = CHIPS[self.soc]
        return max(self.least_bytes / LIMIT_BYTES_PER_US, self.flops / (cubes * megahertz * CUBE_FLOPS_PER_CYCLE))

    @property
    def limit(self) -> str:
        return "cube" if self.limit_us > self.least_bytes / LIMIT_BYTES_PER_US else "memory"


@dataclass
class Direction:
    profile: sim.Profile
    work: Work
    # PyTorch's own copies read and write this much, if the estimate counts them.
    copied_bytes: int = 0

    @property
    def estimated_us(self) -> float:
        return self.profile.estimated_us + self.copied_bytes / LIMIT_BYTES_PER_US

    @property
    def traffic(self) -> float:
        """The cube reads its operands many times over, so for it only what misses the L2 cache counts."""
        return (self.profile.missed_bytes if self.work.flops else self.profile.gm_bytes) / self.work.least_bytes

    @property
    def share_of_limit(self) -> float:
        return self.work.limit_us / self.estimated_us

    @property
    def limiting_pipe(self) -> str:
        return max(self.profile.kernels, key=lambda kernel: kernel.estimated_us).limiting_pipe


@dataclass(frozen=True)
class Estimate:
    name: str
    shape: str
    ours: Function
    inputs: Callable[[], list[Tensor]]
    forward: Work
    backward: Work | None = None
    # It takes minutes, so the tests run it only with `-m slow`.
    slow: bool = False
    # Whether PyTorch's copies count too, at the limit of the memory.
    counts_copies: bool = False
    # What others have measured for the same work on a chip.
    published: str = ""

    @property
    def label(self) -> str:
        return f"{self.name} {self.shape}"

    def run(self) -> list[Direction]:
        torch.manual_seed(0)
        inputs = self.inputs()
        with self._profile(self.forward) as forward:
            outputs = [output for output in self.ours(*inputs) if output.requires_grad]
        if self.backward is None:
            return [forward]
        leaves = [value for value in inputs if value.requires_grad]
        # Copies: a gradient that lay in a saved output's memory would be found in the cache.
        upstream = [output.detach().clone() for output in outputs]
        with self._profile(self.backward) as backward:
            torch.autograd.grad(outputs, leaves, upstream)
        return [forward, backward]

    @contextlib.contextmanager
    def _profile(self, work: Work) -> Iterator[Direction]:
        """PyTorch's profiler also sees the copies that a binding makes. Each element counts as a float32."""
        copies = torch.autograd.profiler.profile(self.counts_copies, record_shapes=True)
        with copies, sim.profile(work.soc) as profile:
            direction = Direction(profile, work)
            yield direction
        for event in copies.function_events if self.counts_copies else ():
            if event.name == "aten::copy_":
                direction.copied_bytes += 2 * 4 * math.prod(event.input_shapes[0])


def streaming(
    name: str, ours: Function, shapes: list[tuple[int, ...]], moved: tuple[int, int], goals: tuple[float, float]
) -> Estimate:
    """For bf16 inputs, where the forward and the backward each move some tensors of the first input's size."""
    forward, backward = (Work(2 * count * math.prod(shapes[0]), goal) for count, goal in zip(moved, goals, strict=True))
    return Estimate(name, "x".join(map(str, shapes[0])), ours, lambda: ones(*shapes), forward, backward)


def modules() -> dict[str, ModuleType]:
    """Every family's bench_<stem>.py, in the order of the stems."""
    files = sorted(Path(__file__).parent.glob("*/bench_*.py"), key=lambda file: file.name)
    return {
        file.stem.removeprefix("bench_"): importlib.import_module(f"{file.parent.name}.{file.stem}") for file in files
    }


def declared(name: str) -> list[Any]:
    """The list of this name from every family's bench_*.py."""
    return [item for module in modules().values() for item in getattr(module, name)]
