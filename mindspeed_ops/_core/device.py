"""The device that the operators run on, and its cores."""

from __future__ import annotations

from typing import cast

import torch

from .._bootstrap import process, runtime
from . import checks as check


def get_available_device() -> str:
    """Returns `"npu"` if torch_npu is loaded and finds a chip, and otherwise `"cpu"`."""
    return "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"


def _core_counts() -> tuple[int, int]:
    if get_available_device() == "npu":
        npu = torch.get_device_module("npu")
        properties = npu.get_device_properties(npu.current_device())
        return properties.cube_core_num, properties.vector_core_num
    if runtime.extension is not None and runtime.manifest is not None and runtime.manifest.device == "cpu":
        return cast(tuple[int, int], runtime.extension.core_counts(0))
    return torch.get_num_threads(), torch.get_num_threads()


def get_aicore_num() -> int:
    """Counts the cube cores of the current or the simulated NPU. With neither, returns PyTorch's thread count."""
    return _core_counts()[0]


def get_vector_num() -> int:
    """Counts the vector cores of the current or the simulated NPU. With neither, returns PyTorch's thread count."""
    return _core_counts()[1]


def set_num_cores(n: int | None) -> None:
    """Limits how many cube cores the process's kernels use, to leave some for communication. `None` lifts it."""
    if isinstance(n, bool):
        raise TypeError("set_num_cores: n must be an integer, got bool")
    n = None if n is None else check.count("set_num_cores", "n", n)
    process["cube_core_cap"] = cap = min(n or 2**31, 2**31)
    if runtime.extension is not None:
        runtime.extension.cap_cube_cores(cap)


def get_num_cores() -> int:
    """Counts the cube cores that kernels use, which is all of them unless `set_num_cores` has set a limit."""
    cap: int = process.get("cube_core_cap", 2**31)
    return min(cap, get_aicore_num())
