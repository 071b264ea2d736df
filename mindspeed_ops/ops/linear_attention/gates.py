"""The gates of the delta rule and of KDA."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.tensors import Tensors, floats
from ..._core.widen import beside, of_one_type, widen
from . import gates_reference as reference

TENSORS = Tensors(
    {"b a g dbeta dg": floats("...,H"), "A_log dt_bias": floats("H")},
    kernels=("gdn_beta_decay_forward", "gdn_beta_decay_backward"),
    rows=["...", "H"],
)
CHANNELS = Tensors(
    {"g dy": floats("...,H,K", above_zero=("K",)), "A_log": floats("H"), "dt_bias": floats("H,K")},
    kernels=("kda_gate_forward", "kda_gate_backward"),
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


def gate_parameters(op: str, g: Any, A_log: Any, dt_bias: Any) -> tuple[Any, Any]:
    """As `[H]` and `[H, K]`, whatever shape the model stores them in. The table refuses what is no tensor."""
    if not isinstance(g, Tensor) or g.dim() < 2:
        return A_log, dt_bias

    def shaped(name: str, parameter: Any, shape: list[int], count: int, each: str) -> Any:
        if not isinstance(parameter, Tensor):
            return parameter
        if parameter.numel() != count:
            raise ValueError(
                f"{op}: {name} must have {count} elements, one for each {each} of g {list(g.shape)}, "
                f"got shape {list(parameter.shape)}"
            )
        return parameter.reshape(shape)

    heads, channels = g.shape[-2:]
    return (
        shaped("A_log", A_log, [heads], heads, "head"),
        shaped("dt_bias", dt_bias, [heads, channels], heads * channels, "head and channel"),
    )


@operator(
    reference.fused_kda_gate,
    CHANNELS.kernels,
    lambda s: {"g": s.floats(2, 50, 6, 40), "A_log": s.floats(1, 1, 6, 1), "dt_bias": s.floats(240)},
)
def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype | None = torch.float32,
) -> Tensor:
    """KDA's log decay, for g of `[..., H, K]`. With `x = g + dt_bias` it is `-exp(A_log) * softplus(x)`.

    With a `lower_bound` it is `lower_bound * sigmoid(exp(A_log) * x)`. A_log has H elements and dt_bias `H * K`, in any
    shape, and one that is absent counts as zero.
    """
    op = "fused_kda_gate"
    A_log, dt_bias = gate_parameters(op, g, A_log, dt_bias)
    call = Call(op, CHANNELS, g=g, A_log=A_log, dt_bias=dt_bias)
    bound = check.optional_number(op, "lower_bound", lower_bound)
    if not call.has_kernel(check.output_limit(op, output_dtype)):
        return reference.fused_kda_gate(g, A_log, dt_bias, bound, output_dtype)
    y: Tensor = torch.ops.mindspeed_ops.kda_gate_forward(
        g, widen(A_log), widen(dt_bias), bound, output_dtype or g.dtype
    )
    return y


def beta_sigmoid(beta: Tensor, allow_neg_eigval: bool = False) -> Tensor:
    """The float32 sigmoid of beta `[..., H]`, doubled for negative eigenvalues. The bounded gate is just that."""
    return fused_kda_gate(beta.unsqueeze(-2), lower_bound=2.0 if allow_neg_eigval else 1.0).squeeze(-2)


def check_gate_flag(op: str, use_gate_in_kernel: bool, **parameters: object) -> None:
    given = [name for name, value in parameters.items() if value is not None]
    if given and not use_gate_in_kernel:
        raise ValueError(f"{op}: {given[0]} belongs to the gate, so it needs use_gate_in_kernel=True")


def check_beta_flags(op: str, use_beta_sigmoid_in_kernel: bool, allow_neg_eigval: bool) -> None:
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError(f"{op}: allow_neg_eigval doubles the sigmoid, so it needs use_beta_sigmoid_in_kernel=True")
