"""The gates of the delta rule."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator, register_gradient
from ..reference import gates as reference
from ._decode_checks import beside, gate_inputs, of_one_type

KERNELS = ("gdn_beta_decay_forward", "gdn_beta_decay_backward")


@operator(
    reference.gdn_beta_decay,
    KERNELS,
    lambda s: {"b": s.floats(2, 150, 24), "a": s.floats(2, 150, 24), "A_log": s.floats(24), "dt_bias": s.floats(24)},
)
def gdn_beta_decay(b: Tensor, a: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `beta = sigmoid(b)` in the type of b, and `g = -exp(A_log) * softplus(a + dt_bias)` in float32.

    b and a are `[..., H]`, and A_log and dt_bias `[H]`.
    """
    op = "gdn_beta_decay"
    check.tensor(op, "b", b, dims="...,H")
    gate_inputs(op, b, a, A_log, dt_bias)
    limit = None if b.shape[-1] < 2**30 else "the kernels take fewer than 2**30 heads"
    if not has_kernel(op, b, a, A_log, dt_bias, limit=limit):
        return reference.gdn_beta_decay(b, a, A_log, dt_bias)
    inputs = of_one_type(b, a)
    beta, g = torch.ops.mindspeed_ops.gdn_beta_decay_forward(*inputs, *beside(inputs[0], A_log, dt_bias))
    return beta.to(b.dtype), g


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[1])


def _differentiate(ctx: Any, dbeta: Tensor, dg: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.ops.mindspeed_ops.gdn_beta_decay_backward(dbeta, dg, *ctx.saved_tensors))


register_gradient(*KERNELS, _save, _differentiate)
