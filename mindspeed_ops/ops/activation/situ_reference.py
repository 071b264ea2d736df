"""Kimi-K3's activation in plain PyTorch."""

from __future__ import annotations

from torch import Tensor

from ..._core.precision import wide


def situ_glu(gate_up: Tensor, beta: float = 1.0, linear_beta: float | None = None) -> Tensor:
    gate, up = wide(gate_up).unflatten(-1, (2, gate_up.shape[-1] // 2)).unbind(-2)
    if linear_beta is not None:
        up = linear_beta * (up / linear_beta).tanh()
    y: Tensor = beta * (gate / beta).tanh() * gate.sigmoid() * up
    return y.to(gate_up.dtype)
