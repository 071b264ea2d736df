"""What the operators on the cube share: autocast, errors in the caller's words, and the cap on its cores."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._bootstrap import process, runtime
from ..utils import get_aicore_num
from . import checks as check
from .tensors import VECTOR_TYPES


def as_autocast_would(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Under autocast, factors whose types do not go together take its type, as in `F.linear`."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)) or weight.dtype in (x.dtype, torch.float32):
        return x, weight
    if (
        x.is_meta
        or not torch.is_autocast_enabled(x.device.type)
        or not all(t.dtype in VECTOR_TYPES for t in (x, weight))
    ):
        return x, weight
    dtype = torch.get_autocast_dtype(x.device.type)
    return x.to(dtype), weight.to(dtype)


def call_kernel_as(names: dict[str, str], kernel: Callable[..., None], *arguments: Any) -> None:
    """Only the binding can tell whether tensors overlap, and it says so by its own names. `names` are the caller's."""
    try:
        kernel(*arguments)
    except ValueError as error:
        raise ValueError(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))) from None


def set_num_cores(n: int | None) -> None:
    """Caps the cube cores that kernels use, in the whole process, to leave some for communication. None lifts it."""
    if isinstance(n, bool):
        raise TypeError("set_num_cores: n must be an integer, got bool")
    n = None if n is None else check.count("set_num_cores", "n", n)
    process["cube_core_cap"] = cap = min(n or 2**31, 2**31)
    if runtime.extension is not None:
        runtime.extension.cap_cube_cores(cap)


def get_num_cores() -> int:
    """The cube cores that kernels use: those of the device, or fewer under a cap."""
    cap: int = process.get("cube_core_cap", 2**31)
    return min(cap, get_aicore_num())
