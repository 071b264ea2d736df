"""What the operators on the cube share: its types, and the cap on its cores."""

from __future__ import annotations

import torch
from torch import Tensor

from .._bootstrap import process, runtime
from ..utils import get_aicore_num

CUBE_TYPES = (torch.bfloat16, torch.float16)


def type_limit(x: Tensor) -> str | None:
    return (
        None
        if x.dtype in CUBE_TYPES
        else "the kernels on the cube take bfloat16 and float16, and this call has float32"
    )


def set_num_cores(n: int | None) -> None:
    """Caps the cube cores that kernels use, in the whole process, to leave some for communication. None lifts it."""
    if n is not None and (not isinstance(n, int) or isinstance(n, bool)):
        raise TypeError(f"set_num_cores: n must be a whole number or None, got {type(n).__name__}")
    if n is not None and n < 1:
        raise ValueError(f"set_num_cores: n must be above zero, got {n}")
    process["cube_core_cap"] = cap = min(n or 2**31, 2**31)
    if runtime.extension is not None:
        runtime.extension.cap_cube_cores(cap)


def get_num_cores() -> int:
    """The cube cores that kernels use: those of the device, or fewer under a cap."""
    cap: int = process.get("cube_core_cap", 2**31)
    return min(cap, get_aicore_num())
