"""An estimate of what the launches would take on a chip. It is a model's figure, and no measurement."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._core.text import format_table
from . import _settings

PIPES = ("S", "V", "MTE2", "MTE3")
CUBE_PIPES = ("cube S", "cube MTE2", "MTE1", "M", "FIX")


@dataclass(frozen=True)
class KernelEstimate:
    """The estimate for one launch.

    A vector core's pipes are S (scalar), V (vector), MTE2 (copies in) and MTE3 (copies out). A launch that uses the
    cube also has cube S, cube MTE2, MTE1 (from L1 to L0), M (products) and FIX (results out).

    Attributes:
        name: The kernel's name.
        blocks: The number of blocks that were launched.
        read_bytes: The bytes read from global memory.
        written_bytes: The bytes written to it.
        missed_bytes: How many of those bytes miss the L2 cache.
        estimated_us: The estimated duration, in microseconds.
        instructions: The instructions of each pipe on all cores, without flags and barriers.
        busy_us: Each pipe's busy time on its busiest core. A copy counts as busy while it waits for memory.
        timeline: Up to 20,000 instructions of the first vector core and cube, as `(name, pipe, start, duration)` in
            microseconds.
    """

    name: str
    blocks: int
    read_bytes: int
    written_bytes: int
    missed_bytes: int
    estimated_us: float
    instructions: dict[str, int]
    busy_us: dict[str, float]
    timeline: list[tuple[str, str, float, float]] = field(repr=False)

    @property
    def gm_bytes(self) -> int:
        return self.read_bytes + self.written_bytes

    @property
    def limiting_pipe(self) -> str:
        return max(self.busy_us, key=self.busy_us.__getitem__)


class Profile:
    """The estimates that `profile` collects. It prints as a table.

    Attributes:
        kernels: A `KernelEstimate` for each launch so far.
        gm_bytes: The total bytes copied to and from global memory.
        missed_bytes: How many of those miss the L2 cache.
        estimated_us: The total estimated time, in microseconds.
    """

    def __init__(self, soc: str) -> None:
        self.soc = soc
        self._kernels: list[KernelEstimate] = []
        self._is_open = True

    def _collect(self) -> None:
        take = _settings.library().mindspeed_sim_take_reports
        take.restype = ctypes.c_char_p
        self._kernels += [KernelEstimate(**json.loads(line)) for line in take().splitlines()]

    @property
    def kernels(self) -> list[KernelEstimate]:
        if self._is_open:
            self._collect()
        return list(self._kernels)

    @property
    def gm_bytes(self) -> int:
        return sum(kernel.gm_bytes for kernel in self.kernels)

    @property
    def missed_bytes(self) -> int:
        return sum(kernel.missed_bytes for kernel in self.kernels)

    @property
    def _pipes(self) -> tuple[str, ...]:
        return PIPES + CUBE_PIPES * any("M" in kernel.busy_us for kernel in self.kernels)

    @property
    def estimated_us(self) -> float:
        return sum(kernel.estimated_us for kernel in self.kernels)

    def __str__(self) -> str:
        pipes = self._pipes
        rows = [["kernel", "cores", "MB", "us", *(f"{pipe} us" for pipe in pipes), "limit"]]
        for kernel in self.kernels:
            times = [f"{us:.1f}" for us in (kernel.estimated_us, *(kernel.busy_us.get(pipe, 0) for pipe in pipes))]
            rows.append([kernel.name, str(kernel.blocks), f"{kernel.gm_bytes / 1e6:.2f}", *times, kernel.limiting_pipe])
        rows.append(["total", "", f"{self.gm_bytes / 1e6:.2f}", f"{self.estimated_us:.1f}", *[""] * (len(pipes) + 1)])
        return f"Estimated for {self.soc}, not measured\n{format_table(rows)}"

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes the launches one after another, with the first core's pipes, for Perfetto or chrome://tracing."""
        tracks = ["kernel", *self._pipes]
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": 0, "args": {"name": f"{self.soc}, core 0 (estimate)"}},
            *(
                {"ph": "M", "name": "thread_name", "pid": 0, "tid": i, "args": {"name": t}}
                for i, t in enumerate(tracks)
            ),
        ]
        now = 0.0
        for kernel in self.kernels:
            for name, track, start, duration in [(kernel.name, "kernel", 0.0, kernel.estimated_us), *kernel.timeline]:
                events.append(
                    {"ph": "X", "name": name, "pid": 0, "tid": tracks.index(track), "ts": now + start, "dur": duration}
                )
            now += kernel.estimated_us
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}))


@contextlib.contextmanager
def profile(soc: str = "ascend910b1") -> Iterator[Profile]:
    """Returns a context manager that estimates each launch's time on the chip `soc`. Results are still computed."""
    with _settings.changed(estimating=True), _settings.chip(soc):
        result = Profile(soc)
        try:
            yield result
        finally:
            result._collect()
            result._is_open = False
