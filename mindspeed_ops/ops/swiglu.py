"""The clipped SwiGLU of gpt-oss and DeepSeek-V4."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator, register_gradient
from ..reference import swiglu as reference

KERNELS = ("clipped_swiglu_forward", "clipped_swiglu_backward")


@operator(reference.clipped_swiglu, KERNELS, lambda s: {"gate_up": s.floats(3, 21, 602), "swiglu_limit": 1.5})
def clipped_swiglu(
    gate_up: Tensor, swiglu_alpha: float = 1.702, swiglu_limit: float = 7.0, up_bias: float = 1.0
) -> Tensor:
    """Returns `(up + up_bias) * gate * sigmoid(swiglu_alpha * gate)`, for gate_up of `[..., 2 * I]`.

    gate is the first half, capped at `swiglu_limit`. up is the second, clamped to that limit both ways.
    """
    op = "clipped_swiglu"
    check.tensor(op, "gate_up", gate_up, dims="...,2*I")
    if gate_up.shape[-1] % 2:
        raise ValueError(f"{op}: gate_up must have an even last dimension, got shape {list(gate_up.shape)}")
    check.epsilon(op, "swiglu_limit", swiglu_limit)
    for name, value in (("swiglu_alpha", swiglu_alpha), ("up_bias", up_bias)):
        if not isinstance(value, int | float):
            raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")
    if not has_kernel(op, gate_up):
        return reference.clipped_swiglu(gate_up, swiglu_alpha, swiglu_limit, up_bias)
    y: Tensor = torch.ops.mindspeed_ops.clipped_swiglu_forward(gate_up, swiglu_alpha, swiglu_limit, up_bias)
    return y


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate_up, *ctx.constants = inputs
    ctx.save_for_backward(gate_up)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.mindspeed_ops.clipped_swiglu_backward(dy, *ctx.saved_tensors, *ctx.constants), None, None, None


register_gradient(*KERNELS, _save, _differentiate)
