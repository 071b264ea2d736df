"""The gates of the delta rule."""

from __future__ import annotations

import torch
from torch import Tensor

from .._dispatch import Call
from .._operators import operator
from .._tensors import Tensors, floats
from ..reference import gates as reference
from ._widen import beside, of_one_type

TENSORS = Tensors(
    {"b a g dbeta dg": floats("...,H"), "A_log dt_bias": floats("H")},
    kernels=("gdn_beta_decay_forward", "gdn_beta_decay_backward"),
    rows=["...", "H"],
)


@operator(
    reference.gdn_beta_decay,
    TENSORS.kernels,
    lambda s: {"b": s.floats(2, 150, 24), "a": s.floats(2, 150, 24), "A_log": s.floats(24), "dt_bias": s.floats(24)},
)
def gdn_beta_decay(b: Tensor, a: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `beta = sigmoid(b)` in the type of b, and `g = -exp(A_log) * softplus(a + dt_bias)` in float32.

    b and a are `[..., H]`, and A_log and dt_bias `[H]`.
    """
    if not Call("gdn_beta_decay", TENSORS, b=b, a=a, A_log=A_log, dt_bias=dt_bias).has_kernel():
        return reference.gdn_beta_decay(b, a, A_log, dt_bias)
    inputs = of_one_type(b, a)
    beta, g = torch.ops.mindspeed_ops.gdn_beta_decay_forward(*inputs, *beside(inputs[0], A_log, dt_bias))
    return beta.to(b.dtype), g
