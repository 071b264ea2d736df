"""The depthwise causal convolution of linear-attention layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator, register_gradient
from .._samples import Samples
from ..reference import convolution as reference
from ._widen import differs, parameters_for, widen

KERNELS = ("causal_conv1d_forward", "causal_conv1d_backward")


def _sample(s: Samples) -> dict[str, Any]:
    return {
        "x": s.floats(1, 90, 300),
        "weight": s.floats(4, 300),
        "bias": s.floats(300),
        "initial_state": s.floats(4, 300, 4),
        "activation": "silu",
        "cu_seqlens": s.indices(0, 2, 2, 41, 90),
        "output_final_state": True,
    }


@operator(reference.causal_conv1d, KERNELS, _sample)
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    output_final_state: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns `(activation(conv(x) + bias) + residual, final state or None)`, in the type of x.

    x is `[B, T, D]` and weight `[W, D]`; the last row of weight meets the current token. A state is `[N, D, W]`: each
    sequence's last W inputs, oldest first. Extra keywords are ignored.
    """
    op = "causal_conv1d"
    check.tensor(op, "x", x, dims="B,T,D")
    check.tensor(op, "weight", weight, beside=x, dims="W,D")
    channels, taps = x.shape[2], weight.shape[0]
    if weight.shape[1] != channels or taps < 1:
        raise ValueError(f"{op}: weight must have shape [W, {channels}] with W above zero, got {list(weight.shape)}")
    check.optional(op, "bias", bias, beside=x, shape=[channels])
    check.optional(op, "residual", residual, beside=x, shape=x.shape)
    state_shape = [check.sequence_count(op, x, cu_seqlens), channels, taps]
    check.optional(op, "initial_state", initial_state, beside=x, shape=state_shape)
    check.one_of(op, "activation", activation, (None, "silu", "swish"))

    fits = 2 <= taps <= 8 and channels < 2**27
    limit = None if fits else "the kernels take a width of 2 to 8 and fewer than 2**27 channels"
    if not has_kernel(op, x, weight, bias, residual, initial_state, limit=limit):
        return reference.causal_conv1d(
            x, weight, bias, residual, initial_state, activation, cu_seqlens, output_final_state
        )
    dtype = x.dtype
    if differs(residual, dtype) or differs(initial_state, dtype):
        x, residual, initial_state = x.float(), widen(residual), widen(initial_state)
    y, final_state = torch.ops.mindspeed_ops.causal_conv1d_forward(
        x,
        *parameters_for(x, weight, bias),
        residual,
        initial_state,
        cu_seqlens,
        activation is not None,
        output_final_state,
    )
    return y.to(dtype), final_state.to(dtype) if output_final_state else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, residual, initial_state, cu_seqlens, ctx.silu, keep_final_state = inputs
    ctx.has_residual = residual is not None
    ctx.set_materialize_grads(False)
    if not keep_final_state:
        ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(x, weight, bias, initial_state, cu_seqlens)


def _differentiate(ctx: Any, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, bias, initial_state, cu_seqlens = ctx.saved_tensors
    if dy is None:
        dy = torch.zeros_like(x)
    dx, dweight, dbias, dinitial = torch.ops.mindspeed_ops.causal_conv1d_backward(
        dy, dfinal, x, weight, bias, initial_state, cu_seqlens, ctx.silu
    )
    return (
        dx,
        dweight,
        None if bias is None else dbias,
        dy if ctx.has_residual else None,
        None if initial_state is None else dinitial,
        *[None] * 3,
    )


register_gradient(*KERNELS, _save, _differentiate)
