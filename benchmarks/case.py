"""One benchmark: an operator, the code that it replaces, and its inputs."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable[..., tuple[Tensor, ...]]
    # The same function as model code writes it without us.
    eager: Callable[..., tuple[Tensor, ...]]
    # The inputs' shapes for a number of rows.
    shapes: Callable[[int], list[tuple[int, ...]]]
    rows: int


def all_cases() -> list[Case]:
    """The CASES of every bench_*.py beside this file."""
    files = sorted(Path(__file__).parent.glob("bench_*.py"))
    return [case for file in files for case in importlib.import_module(file.stem).CASES]
