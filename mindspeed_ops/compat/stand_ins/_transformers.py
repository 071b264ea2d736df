"""transformers takes `fla` and `causal_conv1d` for CUDA's alone. These hooks let it call ours on our device."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..._bootstrap import runtime
from ._imports import Hook, replace
from .causal_conv1d import causal_conv1d_fn
from .fla import FusedRMSNormGated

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


def _keep_their_norm(module: ModuleType) -> None:
    """A 5.2 layer makes fla's norm on `torch.cuda.current_device()`, which raises unless CUDA has a stand-in."""
    names = vars(module)
    has_its_own = any(name.endswith("RMSNormGated") and name != "FusedRMSNormGated" for name in names)
    if names.get("FusedRMSNormGated") is FusedRMSNormGated and has_its_own and not torch.cuda.is_available():
        names["FusedRMSNormGated"] = None


def _convolve(conv1d: nn.Conv1d, x: Tensor) -> Any:
    return causal_conv1d_fn(x, conv1d.weight.squeeze(1), conv1d.bias)


def _reach_mamba(module: ModuleType, undo: ExitStack) -> None:
    """Off CUDA, a 5.2 Mamba never looks for the package. It runs its Conv1d, and keeps the causal part."""
    for name, mixer in vars(module).items():
        if name.endswith("MambaMixer") and hasattr(mixer, "slow_forward"):
            replace(mixer, "__init__", _with_our_convolution(mixer.__init__), undo)


def _with_our_convolution(initialise: Any) -> Any:
    @functools.wraps(initialise)
    def with_ours(mixer: Any, *args: Any, **kwargs: Any) -> None:
        initialise(mixer, *args, **kwargs)
        mixer.conv1d.forward = functools.partial(_convolve, mixer.conv1d)

    return with_ours


def hook_for(package: str, name: str) -> Hook | None:
    if name in ("transformers.utils.import_utils", "transformers.utils"):
        return functools.partial(_say_available, package)
    if name == "transformers.integrations.hub_kernels":
        return functools.partial(_allow_our_device, package)
    # MindSpeed-LLM and -MM keep copies of the model files.
    if package == "fla" and name.rpartition(".")[2].startswith("modeling_"):
        return lambda module, _: _keep_their_norm(module)
    if (
        package == "causal_conv1d"
        and name.startswith("transformers.")
        and name.endswith((".modeling_mamba", ".modeling_falcon_mamba"))
    ):
        return _reach_mamba
    return None
