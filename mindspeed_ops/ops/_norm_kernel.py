"""The one kernel pair behind every norm, and its gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._dispatch import register_gradient
from ._widen import differs, parameters_for, widen

KERNELS = ("norm_forward", "norm_backward")


def norm(
    x: Tensor,
    *,
    eps: float,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    mean: bool = True,
    silu_gate: bool = True,
    y_dtype: torch.dtype,
    sum_dtype: torch.dtype | None = None,
    round_sum: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y, rstd and x + residual, which is empty without a `sum_dtype`."""
    mixed = differs(gate, x.dtype) or differs(residual, x.dtype, torch.float32)
    if mixed or (y_dtype != x.dtype and residual is not None):
        x, residual, gate = x.float(), widen(residual), widen(gate)
    weight, bias = parameters_for(x, weight, bias)
    stored_sum = torch.float32 if sum_dtype is not None and x.dtype == torch.float32 else sum_dtype
    y, rstd, total = torch.ops.mindspeed_ops.norm_forward(
        x, residual, gate, weight, bias, eps, mean, silu_gate, y_dtype, stored_sum, round_sum
    )
    return y, rstd, total if sum_dtype is None else total.to(sum_dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, residual, gate, weight, bias, _, ctx.mean, ctx.silu_gate, _, sum_dtype, round_sum = inputs
    y, rstd, total = output
    ctx.y_dtype, ctx.has_residual = y.dtype, residual is not None
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*([rstd, total] if sum_dtype is None else [rstd]))
    # A rounded sum is what the norm saw. Any other stored sum is not, so the backward adds the two parts again.
    if round_sum and sum_dtype == x.dtype:
        x, residual = total, None
    ctx.save_for_backward(x, rstd, residual, gate, weight, bias)


def _differentiate(ctx: Any, dy: Tensor | None, _: None, dsum: Tensor | None) -> tuple[Tensor | None, ...]:
    x, rstd, residual, gate, weight, bias = ctx.saved_tensors
    if dy is None:
        dy = torch.zeros_like(x, dtype=ctx.y_dtype)
    dx, dresidual, dgate, dweight, dbias = torch.ops.mindspeed_ops.norm_backward(
        dy, x, rstd, residual, gate, weight, bias, dsum, ctx.mean, ctx.silu_gate
    )
    return (
        dx,
        (dresidual if differs(residual, x.dtype) else dx) if ctx.has_residual else None,
        None if gate is None else dgate,
        None if weight is None else dweight,
        None if bias is None else dbias,
        *[None] * 6,
    )


register_gradient(*KERNELS, _save, _differentiate)
