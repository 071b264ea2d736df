"""The gates of the delta rule and of KDA."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import beside, of_one_type, wide, widen
from ..._core.tensors import Tensors, floats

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


def gdn_beta_decay_forward(b: Tensor, a: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    g = -wide(A_log).exp() * torch.nn.functional.softplus(wide(a) + dt_bias, threshold=40)
    return wide(b).sigmoid().to(b.dtype), g


def kda_gate_forward(
    g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None, output_dtype: torch.dtype
) -> Tensor:
    x = wide(g) if dt_bias is None else wide(g) + dt_bias
    rate = 1.0 if A_log is None else wide(A_log)[:, None].exp()
    if lower_bound is None:
        y = -rate * torch.nn.functional.softplus(x, threshold=40)
    else:
        y = lower_bound * (rate * x).sigmoid()
    return y.to(output_dtype)


@operator(
    TENSORS.kernels,
    lambda s: {"b": s.floats(2, 150, 24), "a": s.floats(2, 150, 24), "A_log": s.floats(24), "dt_bias": s.floats(24)},
)
def gdn_beta_decay(b: Tensor, a: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Computes the gates of a gated DeltaNet layer. All four inputs get gradients.

    Args:
        b: The logits of `beta`, `[..., H]`.
        a: The input of the decay, `[..., H]`.
        A_log: `[H]`.
        dt_bias: `[H]`.

    Returns:
        `beta = sigmoid(b)` in the type of `b`, and `g = -exp(A_log) * softplus(a + dt_bias)` in float32.
    """
    call = Call("gdn_beta_decay", TENSORS, b=b, a=a, A_log=A_log, dt_bias=dt_bias)
    wide_b, wide_a = of_one_type(b, a)
    beta, g = call.choose(gdn_beta_decay_forward)(wide_b, wide_a, *beside(wide_b, A_log, dt_bias))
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
    """Computes the log decay of Kimi delta attention: `-exp(A_log) * softplus(g + dt_bias)`. It has gradients.

    Args:
        g: `[..., H, K]`.
        A_log: `H` elements, in any shape. `None` counts as zero.
        dt_bias: `H * K` elements, in any shape. `None` counts as zero.
        lower_bound: If it is given, the result is `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))` instead.
        output_dtype: The type of the result. `None` means the type of `g`.
    """
    op = "fused_kda_gate"
    A_log, dt_bias = gate_parameters(op, g, A_log, dt_bias)
    call = Call(op, CHANNELS, g=g, A_log=A_log, dt_bias=dt_bias)
    bound = check.optional_number(op, "lower_bound", lower_bound)
    forward = call.choose(kda_gate_forward, check.output_limit(op, output_dtype))
    return forward(g, widen(A_log), widen(dt_bias), bound, output_dtype or g.dtype)


def sigmoid_top(allow_neg_eigval: bool) -> float:
    """The sigmoid of beta is doubled for negative eigenvalues."""
    return 2.0 if allow_neg_eigval else 1.0


def check_gate_flag(op: str, use_gate_in_kernel: bool, **parameters: object) -> None:
    given = [name for name, value in parameters.items() if value is not None]
    if given and not use_gate_in_kernel:
        raise ValueError(f"{op}: {given[0]} belongs to the gate, so it needs use_gate_in_kernel=True")


def check_beta_flags(op: str, use_beta_sigmoid_in_kernel: bool, allow_neg_eigval: bool) -> None:
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError(f"{op}: allow_neg_eigval doubles the sigmoid, so it needs use_beta_sigmoid_in_kernel=True")
