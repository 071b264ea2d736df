"""All the experts of a mixture in one call, for training and for prefill."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.indices import within
from ..._core.layouts import Layout
from ..._core.operators import operator
from ..._core.precision import as_autocast_would, beside, no_autocast
from ..._core.samples import Samples
from ..._core.tensors import CUBE_TYPES, Rule, Tensors, factors, floats, indices
from ..activation.swiglu import swiglu_constants, swiglu_forward
from ..gemm.gmm import npu_gmm_forward
from .permute import moe_permute_forward, moe_unpermute_forward


def _int32(layout: str) -> Rule:
    return Rule(Layout(layout), (torch.int32,), (torch.int32,))


_RULES = {
    "hidden": factors("T,H"),
    "w13": floats("E,2*I,H", like="hidden", or_float32=True),
    "w2": floats("E,H,I", like="hidden", or_float32=True),
    "expert_ids": indices("T,K"),
    "weights": floats("T,K"),
    "w13_bias": floats("E,2*I"),
}
TENSORS = Tensors(_RULES | {"w2_bias": floats("E,H")})
_MATRICES = {"w13": factors("E,2*I,H"), "w2": factors("E,H,I", like="w13")}

KERNELS = Tensors(
    _MATRICES
    | {
        "hidden dy": factors("T,H", like="w13"),
        "expert_ids": indices("T,K"),
        "sources": _int32("T,K"),
        "weights": floats("T,K"),
        "w13_bias": floats("E,2*I", like="w13", or_float32=True),
        "permuted": factors("T*K,H", like="w13"),
        "gate_up": factors("T*K,2*I", like="w13"),
        "activations": factors("T*K,I", like="w13"),
        "row_tokens": _int32("T*K"),
        "row_weights": floats("T*K", (torch.float32,)),
        "counts": _int32("E"),
    },
    kernels=("moe_experts_forward", "moe_experts_backward"),
).kernels
# The cube writes this many columns at a time.
FRACTAL = 16


def _gathers(slots: int, experts: int, widest: int) -> bool:
    """Whether the products gather their tokens, which saves a copy to each slot's row.

    Each core then has experts to itself, so the L2 cache must hold the rows of one for every core. It also starts by
    waiting for the rows of its first, which only many experts make up for if those are many.
    """
    most_cores, cached_elements = 24, 32 << 20
    most_rows = min(cached_elements // (most_cores * max(widest, 1)), max(320, 4 * experts))
    # torch.compile in 2.7 cannot call bool on a symbolic size.
    return True if slots <= most_rows * experts else False  # noqa: SIM210


def moe_experts_forward(
    hidden: Tensor,
    w13: Tensor,
    w2: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w13_bias: Tensor | None,
    alpha: float,
    limit: float,
    up_bias: float,
    interleaved: bool,
    gathers: bool,
) -> tuple[Tensor]:
    rows, places, _, counts = moe_permute_forward(hidden, expert_ids, expert_ids.numel(), w13.shape[0])
    gate_up = npu_gmm_forward(rows, w13.mT, w13_bias, counts, False)
    gate, up = (gate_up[:, 0::2], gate_up[:, 1::2]) if interleaved else gate_up.tensor_split(2, dim=-1)
    outputs = npu_gmm_forward(swiglu_forward(gate, up, alpha, limit, up_bias), w2.mT, None, counts, False)
    present = torch.where(within(expert_ids, w13.shape[0]), weights, 0)
    return (moe_unpermute_forward(outputs, places.view(expert_ids.shape), present),)


def _more_channels(pairs: Tensor, count: int, interleaved: bool) -> Tensor:
    """Appends zeros to gate and to up, which share dimension 1. A gate of zero adds nothing to the result."""
    others = (0, 0) * (pairs.dim() - 2)
    if interleaved:
        return pad(pairs, (*others, 0, 2 * count))
    return pad(pairs.unflatten(1, (2, pairs.shape[1] // 2)), (*others, 0, count)).flatten(1, 2)


def _weighted_biases(bias: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """As a product with each token's weight for every expert, so that no bias is written out for each slot."""
    chosen = expert_ids[..., None] == torch.arange(bias.shape[0], device=bias.device, dtype=expert_ids.dtype)
    dtype = torch.promote_types(weights.dtype, bias.dtype)
    with no_autocast(bias):
        return torch.where(chosen, weights[..., None], 0).sum(1).to(dtype) @ bias.to(dtype)


def _sample(s: Samples) -> dict[str, Any]:
    return {
        "hidden": s.floats(50, 48),
        "w13": s.floats(5, 160, 48, through=lambda w: w / 7),
        "w2": s.floats(5, 48, 80, through=lambda w: w / 9),
        "expert_ids": s.indices(*[[t % 3, 4, t * t % 2] for t in range(50)]),
        "weights": s.floats(50, 3, dtype=torch.float32),
    }


@operator(KERNELS, _sample, CUBE_TYPES, tolerance=1e-2)
def moe_experts(
    hidden: Tensor,
    w13: Tensor,
    w2: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    swiglu_alpha: float = 1.0,
    swiglu_limit: float | None = None,
    up_bias: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    """Runs each token's experts, which are SwiGLU MLPs, and sums their weighted outputs.

    With `e = expert_ids[t, k]`, token `t` gets the sum over `k` of
    `weights[t, k] * (w2[e] @ swiglu(w13[e] @ hidden[t] + w13_bias[e]) + w2_bias[e])`. Every float tensor gets a
    gradient.

    Args:
        hidden: The tokens, `[T, H]`.
        w13: The gate and up projections, `[E, 2 * I, H]`. A transposed view is read without a copy, and its gradient
            has the same strides. Float32 matrices are first rounded to the type of `hidden`.
        w2: The down projections, `[E, H, I]`, likewise.
        expert_ids: `[T, K]`. An id that names no expert, such as one on another rank, adds nothing and costs no
            product.
        weights: The router's weights, `[T, K]`.
        w13_bias: An optional bias, `[E, 2 * I]`.
        w2_bias: An optional bias, `[E, H]`.
        swiglu_alpha: As in `clipped_swiglu`.
        swiglu_limit: As in `clipped_swiglu`. `None` means no limit.
        up_bias: As in `clipped_swiglu`.
        interleaved: Whether the channels of gate and up alternate, as in gpt-oss. Otherwise the gate's come first.

    Returns:
        `[T, H]`, in the type of `hidden`.
    """
    op = "moe_experts"
    hidden, w13 = as_autocast_would(hidden, w13)
    hidden, w2 = as_autocast_would(hidden, w2)
    given = {"expert_ids": expert_ids, "weights": weights, "w13_bias": w13_bias, "w2_bias": w2_bias}
    call = Call(op, TENSORS, hidden=hidden, w13=w13, w2=w2, **given)
    constants = swiglu_constants(op, swiglu_alpha, swiglu_limit, up_bias)
    check.one_of(op, "interleaved", interleaved, (False, True))
    tokens, choices, experts, width, channels = (call.sizes[size] for size in "TKEHI")
    x, w13, w2 = hidden, w13.to(hidden.dtype), w2.to(hidden.dtype)
    bias = None if w13_bias is None else beside(x, w13_bias)[0]
    if width % FRACTAL or channels % FRACTAL:
        columns, more = -width % FRACTAL, -channels % FRACTAL
        x, w13 = pad(x, (0, columns)), _more_channels(pad(w13, (0, columns)), more, interleaved)
        w2, bias = pad(w2, (0, more, 0, columns)), None if bias is None else _more_channels(bias, more, interleaved)
    gathers = _gathers(tokens * choices, experts, max(width, 2 * channels))
    y = call.choose(moe_experts_forward)(x, w13, w2, expert_ids, weights, bias, *constants, interleaved, gathers)[0]
    if width % FRACTAL:
        y = y[:, :width].contiguous()
    return y if w2_bias is None else (y + _weighted_biases(w2_bias, expert_ids, weights)).to(y.dtype)
