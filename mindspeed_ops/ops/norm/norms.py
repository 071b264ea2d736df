"""Norms over the last dimension."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import differs, parameters_for, wide, widen
from ..._core.tensors import Tensors, floats

# One pair of kernels serves every norm.
KERNELS = ("norm_forward", "norm_backward")
TENSORS = Tensors(
    {
        "x x1 x2 y residual g gate dy dsum": floats("...,D"),
        "weight bias gamma beta": floats("D"),
        "rstd": floats("...", (torch.float32, torch.float64)),
    },
    KERNELS,
    rows=["..."],
)
GATES = ("swish", "silu", "sigmoid")


def norm_forward(
    x: Tensor,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mean: bool = True,
    silu_gate: bool = True,
    y_dtype: torch.dtype | None = None,
    sum_dtype: torch.dtype | None = None,
    round_sum: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    total = wide(x) if residual is None else wide(x) + residual
    stored = x.new_empty(0) if sum_dtype is None else total.to(sum_dtype, copy=True)
    if round_sum:
        # The norm sees the rounded sum, and its gradient skips the rounding.
        total = total + (stored - total).detach()
    squares = total.square().sum(-1, keepdim=True)
    rstd = torch.rsqrt((squares / max(x.shape[-1], 1) if mean else squares) + eps)
    y = total * rstd
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    if gate is not None:
        y = y * (torch.nn.functional.silu(wide(gate)) if silu_gate else wide(gate).sigmoid())
    return y.to(y_dtype or x.dtype), rstd.detach().squeeze(-1), stored


def norm_backward(dy: Tensor, x: Tensor, rstd: Tensor, *, mean: bool, x_is_normalised: bool) -> tuple[Tensor]:
    unit = x if x_is_normalised else x * rstd.unsqueeze(-1)
    along_unit = (wide(dy) * unit).sum(-1, keepdim=True) / (max(x.shape[-1], 1) if mean else 1)
    return ((rstd.unsqueeze(-1) * (dy - unit * along_unit)).to(x.dtype),)


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _norm(
    forward: Callable[..., tuple[Tensor, Tensor, Tensor]],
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
        x, residual, gate = wide(x), widen(residual), widen(gate)
    weight, bias = parameters_for(x, weight, bias)
    stored_sum = _at_least_float32(sum_dtype) if sum_dtype is not None and x.dtype == torch.float32 else sum_dtype
    y, rstd, total = forward(x, residual, gate, weight, bias, eps, mean, silu_gate, y_dtype, stored_sum, round_sum)
    return y, rstd, total if sum_dtype is None else total.to(sum_dtype)


@operator(
    KERNELS,
    lambda s: {"x1": s.floats(2, 9, 600), "x2": s.floats(2, 9, 600), "gamma": s.floats(600), "beta": s.floats(600)},
)
def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Adds a residual and applies an RMS norm: `x = x1 + x2`, and `y = x * rstd * gamma + beta`.

    The sum is rounded to its type before the norm, as it is in unfused code.

    Args:
        x1: The input, `[..., D]`.
        x2: The residual, with the same shape.
        gamma: The weight, `[D]`.
        beta: An optional bias, `[D]`.
        epsilon: Added to the mean of the squares.

    Returns:
        `(y, rstd, x)`. `rstd` is the reciprocal of the RMS, as float32 `[..., 1]`, and has no gradient.
    """
    op = "npu_add_rms_norm_bias"
    call = Call(op, TENSORS, x1=x1, x2=x2, gamma=gamma, beta=beta)
    epsilon = check.not_negative(op, "epsilon", epsilon)
    forward, dtype = call.choose(norm_forward), torch.promote_types(x1.dtype, x2.dtype)
    y, rstd, x = _norm(
        forward, x1, residual=x2, weight=gamma, bias=beta, eps=epsilon, y_dtype=dtype, sum_dtype=dtype, round_sum=True
    )
    return y, rstd.unsqueeze(-1), x


# The sample's rows are wider than a tile, so that the calls that cover every operator also use a workspace.
@operator(KERNELS, lambda s: {"x": s.floats(3, 20000), "weight": s.floats(20000)})
def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """Applies an RMS norm over the last dimension: `x / sqrt(mean(x²) + eps) * weight`.

    Args:
        x: The input, `[..., D]`.
        weight: An optional weight, `[D]`.
        eps: Added to the mean of the squares.

    Returns:
        A tensor with the shape and type of `x`.
    """
    op = "rms_norm"
    call = Call(op, TENSORS, x=x, weight=weight)
    eps = check.not_negative(op, "eps", eps)
    # This is the commonest call of a step, and PyTorch inspects each argument that is given, a dtype most slowly.
    return call.choose(norm_forward)(x, None, None, *parameters_for(x, weight, None), eps)[0]


@operator(
    KERNELS,
    lambda s: {"x": s.floats(70, 128), "g": s.floats(70, 128), "weight": s.floats(128)},
    # A tensor, or a pair with prenorm.
    results="Any",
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
    """Applies an RMS norm and a gate: `y = (rms_norm(x + residual) * weight + bias) * activation(g)`.

    Args:
        x: The input, `[..., D]`.
        g: The gate before its activation, with the same shape.
        weight: The weight, `[D]`, or `None`.
        bias: An optional bias, `[D]`.
        activation: `"swish"`, `"silu"` (which is the same) or `"sigmoid"`.
        residual: Added to `x` before the norm, without rounding. It may be float32 at no extra cost.
        prenorm: Whether to return `x + residual` too.
        residual_in_fp32: Whether to return that sum in float32, instead of the promoted type of its two terms.
        eps: Added to the mean of the squares.

    Returns:
        `y` in the type of `x`, or `(y, x + residual)` with `prenorm`.
    """
    op = "rms_norm_gated"
    call = Call(op, TENSORS, x=x, g=g, weight=weight, bias=bias, residual=residual)
    check.one_of(op, "activation", activation, GATES)
    eps = check.not_negative(op, "eps", eps)
    sum_dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    sum_dtype = _at_least_float32(sum_dtype) if residual_in_fp32 else sum_dtype
    y, _, total = _norm(
        call.choose(norm_forward),
        x,
        residual=residual,
        gate=g,
        weight=weight,
        bias=bias,
        eps=eps,
        silu_gate=activation != "sigmoid",
        y_dtype=x.dtype,
        sum_dtype=sum_dtype if prenorm else None,
    )
    return (y, total) if prenorm else y


def _l2norm(op: str, x: Tensor, eps: float, output_dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    call = Call(op, TENSORS, x=x)
    eps = check.not_negative(op, "eps", eps)
    forward = call.choose(norm_forward, check.output_limit(op, output_dtype))
    y, rstd, _ = _norm(forward, x, eps=eps, mean=False, y_dtype=output_dtype or x.dtype)
    return y, rstd


@operator(KERNELS, lambda s: {"x": s.floats(2, 35, 128)})
def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    """Scales each row to unit length: `x / sqrt(sum(x²) + eps)`.

    Args:
        x: The input, `[..., D]`.
        eps: Added to the sum of the squares.
        output_dtype: The type of the result. The default is the type of `x`.
    """
    return _l2norm("l2norm", x, eps, output_dtype)[0]


@operator(KERNELS, lambda s: {"x": s.floats(2, 35, 100)})
def l2norm_fwd(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    """Computes `l2norm`, and also returns what `l2norm_bwd` needs. It takes the same arguments.

    Returns:
        `(y, rstd)`. `rstd` is the reciprocal of each row's length, in float32, with shape `x.shape[:-1]`.
    """
    return _l2norm("l2norm_fwd", x, eps, output_dtype)


@operator(
    KERNELS,
    lambda s: {
        "y": s.floats(70, 100, grad=False),
        "rstd": s.floats(70, dtype=torch.float32, grad=False),
        "dy": s.floats(70, 100, grad=False),
    },
)
def l2norm_bwd(y: Tensor, rstd: Tensor, dy: Tensor, eps: float = 1e-6) -> Tensor:
    """Computes the gradient of `l2norm` from the results of `l2norm_fwd`.

    Args:
        y: The normalised rows, `[..., D]`.
        rstd: The reciprocal of each row's length, `[...]`.
        dy: The gradient of `y`.
        eps: Not used, because `rstd` already includes it.

    Returns:
        The gradient of `x`, in the type of `y`.
    """
    call = Call("l2norm_bwd", TENSORS, y=y, rstd=rstd, dy=dy)
    return call.choose(norm_backward)(dy, y, rstd, mean=False, x_is_normalised=True)[0]
