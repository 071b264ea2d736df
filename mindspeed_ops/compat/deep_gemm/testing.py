"""DeepGEMM's helpers for tests and benchmarks."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..._core.device import get_available_device


def calc_diff(x: Tensor, y: Tensor) -> Tensor:
    """`1 - 2 x.y / (x.x + y.y)`, which is zero for equal tensors. On the CPU, since an NPU has no float64."""
    x, y = x.cpu().double(), y.cpu().double()
    energy = (x.square() + y.square()).sum()
    return torch.zeros_like(energy) if energy == 0 else 1 - 2 * (x * y).sum() / energy


def count_bytes(*tensors: Any) -> int:
    """Of tensors, and of lists of them. None counts as nothing."""
    return sum(
        count_bytes(*item) if isinstance(item, (tuple, list)) else item.numel() * item.element_size()
        for item in tensors
        if item is not None
    )


def _synchronize() -> None:
    torch.get_device_module(get_available_device()).synchronize()


def bench(fn: Callable[[], Any], num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False) -> float:
    """The seconds that a call takes, by the host's clock."""
    for _ in range(num_warmups):
        fn()
    _synchronize()
    start = time.perf_counter()
    for _ in range(num_tests):
        fn()
    _synchronize()
    return (time.perf_counter() - start) / num_tests


class _KernelSpans(TorchDispatchMode):
    """Gives the profiler a span for each of our kernels, which lasts until the device has run it."""

    PREFIX = "kernel "

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "mindspeed_ops":
            return func(*args, **(kwargs or {}))
        # DeepGEMM's callers ask for the 16-bit GEMMs as "bf16_gemm".
        name = "bf16_" * func.__name__.startswith("gemm") + func.__name__
        _synchronize()
        with torch.profiler.record_function(self.PREFIX + name):
            result = func(*args, **(kwargs or {}))
            _synchronize()
        return result


def bench_kineto(
    fn: Callable[[], Any],
    kernel_names: str | Sequence[str],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
) -> float | tuple[float, ...]:
    """For each name, the mean seconds of the kernels whose names hold it, launch included. Zero if none ran."""
    fn()
    # More than any of the chips' L2 caches.
    filler = torch.empty(2**26 if flush_l2 else 0, dtype=torch.int32, device=get_available_device())
    with torch.autograd.profiler.profile() as profile:
        for _ in range(num_tests):
            filler.zero_()
            with _KernelSpans():
                fn()
    if trace_path is not None:
        profile.export_chrome_trace(trace_path)
    spans = [event for event in profile.key_averages() if event.key.startswith(_KernelSpans.PREFIX)]

    def seconds(name: str) -> float:
        found = [span for span in spans if name in span.key.removeprefix(_KernelSpans.PREFIX)]
        if len(found) > 1 and not with_multiple_kernels:
            raise ValueError(
                f"bench_kineto: {name!r} names {len(found)} kernels, which needs with_multiple_kernels=True"
            )
        return 1e-6 * float(sum(span.cpu_time_total for span in found)) / max(sum(int(span.count) for span in found), 1)

    return seconds(kernel_names) if isinstance(kernel_names, str) else tuple(map(seconds, kernel_names))
