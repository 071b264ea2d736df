"""Kimi-K3's activation: a SwiGLU whose factors a tanh caps softly."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.tensors import Tensors
from . import situ_reference as reference
from . import swiglu

TENSORS = Tensors(swiglu.TENSORS.rules, kernels=("situ_glu_forward", "situ_glu_backward"), rows=["..."])


def _bound(name: str, value: float) -> float:
    # The kernels take it, and its reciprocal, as float32.
    if not 1e-30 <= (bound := check.number("situ_glu", name, value)) <= 1e30:
        raise ValueError(f"situ_glu: {name} must be above zero, from 1e-30 to 1e30, got {value}")
    return bound


@operator(
    reference.situ_glu, TENSORS.kernels, lambda s: {"gate_up": s.floats(3, 21, 602), "beta": 4.0, "linear_beta": 2.5}
)
def situ_glu(gate_up: Tensor, beta: float = 1.0, linear_beta: float | None = None) -> Tensor:
    """Returns `beta * tanh(gate / beta) * sigmoid(gate) * up`, for gate_up of `[..., 2 * I]` with gate first.

    With a `linear_beta` of b, up becomes `b * tanh(up / b)`.
    """
    call = Call("situ_glu", TENSORS, gate_up=gate_up)
    bounds = _bound("beta", beta), None if linear_beta is None else _bound("linear_beta", linear_beta)
    if not call.has_kernel():
        return reference.situ_glu(gate_up, *bounds)
    y: Tensor = torch.ops.mindspeed_ops.situ_glu_forward(gate_up, *bounds)
    return y
