"""transformers takes `fla` and `causal_conv1d` for CUDA's alone. These hooks let it call ours on our device."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from types import ModuleType

from ..._bootstrap import runtime
from ._group import Hook
from ._imports import replace

AVAILABILITY = {"fla": "is_flash_linear_attention_available", "causal_conv1d": "is_causal_conv1d_available"}


def _say_available(package: str, module: ModuleType, undo: ExitStack) -> None:
    """In 5.2, a model file asks these once, and they ask for CUDA. The CUDA test itself must stay truthful."""
    if AVAILABILITY[package] in vars(module):
        replace(module, AVAILABILITY[package], lambda: True, undo)


def _allow_our_device(package: str, module: ModuleType, undo: ExitStack) -> None:
    """In 5.27, a table says which devices' tensors go to each package."""
    table = getattr(module, "_PACKAGE_SUPPORTED_DEVICES", {})
    if package in table:
        device = runtime.manifest and runtime.manifest.device
        undo.callback(table.__setitem__, package, table[package])
        table[package] = (*table[package], *([device] if device else ["cpu", "npu"]))


def hook_for(package: str, name: str) -> Hook | None:
    if name in ("transformers.utils.import_utils", "transformers.utils"):
        return functools.partial(_say_available, package)
    if name == "transformers.integrations.hub_kernels":
        return functools.partial(_allow_our_device, package)
    return None
