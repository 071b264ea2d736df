"""Time and memory of one step: a forward, and its backward if it has one."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from case import Case, Function
from torch import Tensor

Step = Callable[[], Sequence[Tensor]]


def make_steps(case: Case, functions: Sequence[Function], rows: int, device: str) -> list[Step]:
    """A step for each function, all on equal inputs. A step returns its outputs and its gradients."""
    torch.manual_seed(0)
    values = case.inputs(rows)

    def fresh() -> list[Tensor]:
        return [value.detach().to(device, copy=True).requires_grad_(value.requires_grad) for value in values]

    tracked = [output for output in case.ours(*fresh()) if output.requires_grad]
    upstream = [torch.randn(output.shape).to(device, output.dtype) for output in tracked]

    def step_of(function: Function) -> Step:
        inputs = fresh()
        leaves = [value for value in inputs if value.requires_grad]

        def step() -> Sequence[Tensor]:
            outputs = function(*inputs)
            if not leaves:
                return outputs
            return [*outputs, *torch.autograd.grad([o for o in outputs if o.requires_grad], leaves, upstream)]

        return step

    return [step_of(function) for function in functions]


def median_ms(steps: Sequence[Step], rounds: int, device: str) -> list[float]:
    """The steps take turns, so that a busy moment of the machine falls on all of them."""
    synchronize = torch.get_device_module(torch.device(device)).synchronize
    warm_up = 2
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(warm_up + rounds):
        for step, taken in zip(steps, times, strict=True):
            synchronize()
            start = time.perf_counter()
            step()
            synchronize()
            taken.append(time.perf_counter() - start)
    return [1000 * statistics.median(taken[warm_up:]) for taken in times]


def peak_bytes(step: Step, device: str) -> int:
    """The most that the step holds at once beyond its inputs, by PyTorch's allocator."""
    if torch.device(device).type != "cpu":
        module = torch.get_device_module(torch.device(device))
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        step()
        return int(module.max_memory_allocated() - before)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return int(max(itertools.accumulate((event.nbytes() for event in events), initial=0)))


def result_bytes(step: Step) -> int:
    """What the outputs and the gradients take: the least that any implementation holds."""
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in step()}.values())
