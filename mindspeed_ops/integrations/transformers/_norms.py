"""The RMS norms, plain and gated."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from ...ops.norms import rms_norm, rms_norm_gated
from ._swap import find, replace_forward


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    # These models store the weight less one.
    return rms_norm(x, 1.0 + module.weight.float(), module.eps)


def _rms_norm_gated(module: Any, hidden_states: Tensor, gate: Tensor) -> Any:
    activation = getattr(module, "activation", "silu")
    return rms_norm_gated(hidden_states, gate, module.weight, activation=activation, eps=module.variance_epsilon)


def patch_norms(model: nn.Module, undo: ExitStack) -> None:
    for role, forward in (("RMSNorm", _rms_norm), ("RMSNormGated", _rms_norm_gated)):
        for module in find(model, role):
            replace_forward(module, forward, undo)
