"""Kimi-K3's activation: a SwiGLU whose factors a tanh caps softly."""

from __future__ import annotations

from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import wide
from ..._core.tensors import Tensors
from . import swiglu

TENSORS = Tensors(swiglu.TENSORS.rules, kernels=("situ_glu_forward", "situ_glu_backward"), rows=["..."])


def situ_glu_forward(gate_up: Tensor, beta: float, linear_beta: float | None) -> Tensor:
    gate, up = wide(gate_up).unflatten(-1, (2, gate_up.shape[-1] // 2)).unbind(-2)
    if linear_beta is not None:
        up = linear_beta * (up / linear_beta).tanh()
    y: Tensor = beta * (gate / beta).tanh() * gate.sigmoid() * up
    return y.to(gate_up.dtype)


def _bound(name: str, value: float) -> float:
    # The kernels take it, and its reciprocal, as float32.
    if not 1e-30 <= (bound := check.number("situ_glu", name, value)) <= 1e30:
        raise ValueError(f"situ_glu: {name} must be above zero, from 1e-30 to 1e30, got {value}")
    return bound


@operator(TENSORS.kernels, lambda s: {"gate_up": s.floats(3, 21, 602), "beta": 4.0, "linear_beta": 2.5})
def situ_glu(gate_up: Tensor, beta: float = 1.0, linear_beta: float | None = None) -> Tensor:
    """Computes Kimi-K3's activation: `beta * tanh(gate / beta) * sigmoid(gate) * up`.

    Args:
        gate_up: `[..., 2 * I]`, with the gate in the first half.
        beta: The soft cap of the gate, from 1e-30 to 1e30.
        linear_beta: An optional soft cap in the same range. `up` then becomes `linear_beta * tanh(up / linear_beta)`.

    Returns:
        `[..., I]`.
    """
    call = Call("situ_glu", TENSORS, gate_up=gate_up)
    bounds = _bound("beta", beta), None if linear_beta is None else _bound("linear_beta", linear_beta)
    return call.choose(situ_glu_forward)(gate_up, *bounds)
