"""Norms over the last dimension."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator, publish
from ..reference import norms as reference
from ._norm_kernel import KERNELS, norm


def _has_kernel(op: str, x: Tensor, *others: Tensor | None, output_dtype: torch.dtype | None = None) -> bool:
    limit = None
    if x.shape[-1] >= 2**30:
        limit = "the kernels take rows of fewer than 2**30 elements"
    elif output_dtype == torch.float64:
        limit = "the kernels write bfloat16, float16 and float32, and this call asks for float64"
    return has_kernel(op, x, *others, limit=limit)


@operator(
    reference.npu_add_rms_norm_bias,
    KERNELS,
    lambda s: {"x1": s.floats(2, 9, 600), "x2": s.floats(2, 9, 600), "gamma": s.floats(600), "beta": s.floats(600)},
)
def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `(y, rstd, x)`, where `x = x1 + x2` and `y = x * rstd * gamma + beta`.

    x is rounded to its type before the norm. rstd is float32, has a last dimension of 1, and takes no gradient.
    """
    op = "npu_add_rms_norm_bias"
    check.tensor(op, "x1", x1, dims="...,D")
    check.tensor(op, "x2", x2, beside=x1, shape=x1.shape)
    check.tensor(op, "gamma", gamma, beside=x1, shape=x1.shape[-1:])
    check.optional(op, "beta", beta, beside=x1, shape=x1.shape[-1:])
    check.epsilon(op, "epsilon", epsilon)
    if not _has_kernel(op, x1, x2, gamma, beta):
        return reference.npu_add_rms_norm_bias(x1, x2, gamma, beta, epsilon)
    dtype = torch.promote_types(x1.dtype, x2.dtype)
    y, rstd, x = norm(
        x1, residual=x2, weight=gamma, bias=beta, eps=epsilon, y_dtype=dtype, sum_dtype=dtype, round_sum=True
    )
    return y, rstd.unsqueeze(-1), x


publish(
    npu_add_rms_norm_bias,
    "(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None, float epsilon=1e-6) -> (Tensor, Tensor, Tensor)",
)


# The sample's rows are wider than a tile, so that the calls that cover every operator also use a workspace.
@operator(reference.rms_norm, KERNELS, lambda s: {"x": s.floats(3, 20000), "weight": s.floats(20000)})
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * weight`."""
    op = "rms_norm"
    check.tensor(op, "x", x, dims="...,D")
    check.optional(op, "weight", weight, beside=x, shape=x.shape[-1:])
    check.epsilon(op, "eps", eps)
    if not _has_kernel(op, x, weight):
        return reference.rms_norm(x, weight, eps)
    return norm(x, weight=weight, eps=eps, y_dtype=x.dtype)[0]


@operator(
    reference.rms_norm_gated,
    KERNELS,
    lambda s: {"x": s.floats(70, 128), "g": s.floats(70, 128), "weight": s.floats(128)},
)
def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor | tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual) * weight + bias) * activation(g)`, in the type of x.

    With `prenorm`, returns `(y, x + residual)`; `residual_in_fp32` keeps that sum in float32.
    """
    op = "rms_norm_gated"
    check.tensor(op, "x", x, dims="...,D")
    check.tensor(op, "g", g, beside=x, shape=x.shape)
    check.optional(op, "weight", weight, beside=x, shape=x.shape[-1:])
    check.optional(op, "bias", bias, beside=x, shape=x.shape[-1:])
    check.one_of(op, "activation", activation, ("swish", "silu", "sigmoid"))
    check.optional(op, "residual", residual, beside=x, shape=x.shape)
    check.epsilon(op, "eps", eps)
    if not _has_kernel(op, x, g, weight, bias, residual):
        return reference.rms_norm_gated(x, g, weight, bias, activation, residual, prenorm, residual_in_fp32, eps)
    y, _, total = norm(
        x,
        residual=residual,
        gate=g,
        weight=weight,
        bias=bias,
        eps=eps,
        silu_gate=activation != "sigmoid",
        y_dtype=x.dtype,
        sum_dtype=reference.prenorm_dtype(x, residual, residual_in_fp32) if prenorm else None,
    )
    return (y, total) if prenorm else y


def _l2norm(op: str, x: Tensor, eps: float, output_dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    check.tensor(op, "x", x, dims="...,D")
    check.epsilon(op, "eps", eps)
    check.one_of(op, "output_dtype", output_dtype, (None, *check.FLOAT_TYPES))
    if not _has_kernel(op, x, output_dtype=output_dtype):
        return reference.l2norm_fwd(x, eps, output_dtype)
    y, rstd, _ = norm(x, eps=eps, mean=False, y_dtype=x.dtype if output_dtype is None else output_dtype)
    return y, rstd


@operator(reference.l2norm, KERNELS, lambda s: {"x": s.floats(2, 35, 128)})
def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """`x / sqrt(sum(x²) + eps)`."""
    return _l2norm("l2norm", x, eps, output_dtype)[0]


@operator(reference.l2norm_fwd, KERNELS, lambda s: {"x": s.floats(2, 35, 100)})
def l2norm_fwd(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Returns `l2norm(x)` and the float32 factor `rstd`, of shape `x.shape[:-1]`, for `l2norm_bwd`."""
    return _l2norm("l2norm_fwd", x, eps, output_dtype)


@operator(
    reference.l2norm_bwd,
    KERNELS,
    lambda s: {
        "y": s.floats(70, 100, grad=False),
        "rstd": s.floats(70, dtype=torch.float32, grad=False),
        "dy": s.floats(70, 100, grad=False),
    },
)
def l2norm_bwd(y: Tensor, rstd: Tensor, dy: Tensor, eps: float = 1e-6) -> Tensor:
    """The gradient of x, in the type of y, from the results of `l2norm_fwd`. rstd already includes `eps`."""
    op = "l2norm_bwd"
    check.tensor(op, "y", y, dims="...,D")
    check.tensor(op, "rstd", rstd, beside=y, shape=y.shape[:-1], dtypes=(torch.float32, torch.float64))
    check.tensor(op, "dy", dy, beside=y, shape=y.shape)
    if not _has_kernel(op, y, rstd, dy):
        return reference.l2norm_bwd(y, rstd, dy, eps)
    dx: Tensor = torch.ops.mindspeed_ops.norm_backward(dy, y, rstd, mean=False, x_is_normalised=True)[0]
    return dx
