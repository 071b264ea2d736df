"""The SwiGLU, plain or clipped as in gpt-oss and DeepSeek-V4, with gate and up apart or in one tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import clip, of_one_type, wide
from ..._core.tensors import Tensors, floats

TENSORS = Tensors(
    {"gate_up": floats("...,2*I"), "dy": floats("...,I")},
    kernels=("clipped_swiglu_forward", "clipped_swiglu_backward"),
    rows=["..."],
)
APART = Tensors({"gate up dy": floats("...,I")}, kernels=("swiglu_forward", "swiglu_backward"), rows=["...", "I"])


def swiglu_constants(op: str, alpha: float, limit: float | None, up_bias: float) -> tuple[float, float, float]:
    """As the kernels take them."""
    return (
        check.number(op, "swiglu_alpha", alpha),
        torch.inf if limit is None else check.not_negative(op, "swiglu_limit", limit),
        check.number(op, "up_bias", up_bias),
    )


def swiglu_forward(gate: Tensor, up: Tensor, alpha: float, limit: float, up_bias: float) -> Tensor:
    g, u = clip(wide(gate), -torch.inf, limit), clip(wide(up), -limit, limit)
    return ((u + up_bias) * g * torch.sigmoid(alpha * g)).to(gate.dtype)


def clipped_swiglu_forward(gate_up: Tensor, alpha: float, limit: float, up_bias: float) -> Tensor:
    gate, up = gate_up.tensor_split(2, dim=-1)
    return swiglu_forward(gate, up, alpha, limit, up_bias)


@operator(APART.kernels, lambda s: {"gate": s.floats(3, 21, 301), "up": s.floats(3, 21, 301)})
def swiglu(
    gate: Tensor, up: Tensor, swiglu_alpha: float = 1.0, swiglu_limit: float | None = None, up_bias: float = 0.0
) -> Tensor:
    """Computes `silu(gate) * up` from two separate tensors, such as the outputs of two projections.

    The other arguments are those of `clipped_swiglu`. Their defaults here give the plain SwiGLU.

    Args:
        gate: `[..., I]`.
        up: `[..., I]`. If its type differs from that of `gate`, the result is float32.
    """
    call = Call("swiglu", APART, gate=gate, up=up)
    constants = swiglu_constants("swiglu", swiglu_alpha, swiglu_limit, up_bias)
    gate, up = of_one_type(gate, up)
    return call.choose(swiglu_forward)(gate, up, *constants)


@operator(TENSORS.kernels, lambda s: {"gate_up": s.floats(3, 21, 602), "swiglu_limit": 1.5})
def clipped_swiglu(
    gate_up: Tensor, swiglu_alpha: float = 1.702, swiglu_limit: float = 7.0, up_bias: float = 1.0
) -> Tensor:
    """Computes `(up + up_bias) * gate * sigmoid(swiglu_alpha * gate)`. The defaults are those of gpt-oss.

    Args:
        gate_up: `[..., 2 * I]`, with the gate in the first half and `up` in the second.
        swiglu_alpha: The factor inside the sigmoid.
        swiglu_limit: The gate is first capped at this value, and `up` is clamped to it in both directions.
        up_bias: Added to `up` after the clamp.

    Returns:
        `[..., I]`.
    """
    call = Call("clipped_swiglu", TENSORS, gate_up=gate_up)
    constants = swiglu_constants("clipped_swiglu", swiglu_alpha, swiglu_limit, up_bias)
    return call.choose(clipped_swiglu_forward)(gate_up, *constants)
