"""The clipped SwiGLU of gpt-oss and DeepSeek-V4."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import clip, wide
from ..._core.tensors import Tensors, floats

TENSORS = Tensors(
    {"gate_up": floats("...,2*I"), "dy": floats("...,I")},
    kernels=("clipped_swiglu_forward", "clipped_swiglu_backward"),
    rows=["..."],
)


def clipped_swiglu_forward(gate_up: Tensor, alpha: float, limit: float, up_bias: float) -> Tensor:
    gate, up = wide(gate_up).tensor_split(2, dim=-1)
    gate, up = clip(gate, -torch.inf, limit), clip(up, -limit, limit)
    return ((up + up_bias) * gate * torch.sigmoid(alpha * gate)).to(gate_up.dtype)


@operator(TENSORS.kernels, lambda s: {"gate_up": s.floats(3, 21, 602), "swiglu_limit": 1.5})
def clipped_swiglu(
    gate_up: Tensor, swiglu_alpha: float = 1.702, swiglu_limit: float = 7.0, up_bias: float = 1.0
) -> Tensor:
    """Returns `(up + up_bias) * gate * sigmoid(swiglu_alpha * gate)`, for gate_up of `[..., 2 * I]`.

    gate is the first half, capped at `swiglu_limit`. up is the second, clamped to that limit both ways.
    """
    op = "clipped_swiglu"
    call = Call(op, TENSORS, gate_up=gate_up)
    alpha, bias = check.number(op, "swiglu_alpha", swiglu_alpha), check.number(op, "up_bias", up_bias)
    limit = check.not_negative(op, "swiglu_limit", swiglu_limit)
    return call.choose(clipped_swiglu_forward)(gate_up, alpha, limit, bias)
