"""Kimi-K3's attention over residuals, which mixes a token's earlier blocks in place of summing them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import of_one_type, parameters_for, wide
from ..._core.samples import Samples
from ..._core.tensors import Tensors, floats

TENSORS = Tensors(
    {"prefix_sum dy": floats("...,H"), "block_residual": floats("...,n,H"), "proj_weight norm_weight": floats("H")},
    kernels=("attn_res_forward", "attn_res_backward"),
    rows=["..."],
)


def attn_res_forward(
    prefix_sum: Tensor, block_residual: Tensor, proj_weight: Tensor, norm_weight: Tensor, eps: float
) -> Tensor:
    """It uses no matmul, which autocast would narrow."""
    sources = torch.cat([wide(block_residual), wide(prefix_sum).unsqueeze(-2)], dim=-2)
    dots = (sources * (wide(norm_weight) * wide(proj_weight))).sum(-1, keepdim=True)
    scores = dots * (sources.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (scores.softmax(-2) * sources).sum(-2).to(torch.promote_types(prefix_sum.dtype, block_residual.dtype))


def _sample(s: Samples) -> dict[str, Any]:
    return {
        "prefix_sum": s.floats(21, 300),
        "block_residual": s.floats(21, 3, 300),
        "proj_weight": s.floats(1, 300, through=lambda values: values / 16),
        "norm_weight": s.floats(300),
        "variance_epsilon": 1e-5,
    }


@operator(TENSORS.kernels, _sample)
def attn_res(
    prefix_sum: Tensor, block_residual: Tensor, proj_weight: Tensor, norm_weight: Tensor, variance_epsilon: float
) -> Tensor:
    """Mixes each token's residuals by attention, as Kimi-K3 does.

    A token's sources are its `n` rows of `block_residual`, followed by its row of `prefix_sum`. The score of a source
    is `rms_norm(source) @ (norm_weight * proj_weight)`.

    Args:
        prefix_sum: The running residual, `[..., H]`.
        block_residual: The residuals of earlier blocks, `[..., n, H]`. With `n = 0` the result is `prefix_sum`.
        proj_weight: `[H]`, or `[1, H]` as a linear layer stores it.
        norm_weight: The weight of the norm, `[H]`.
        variance_epsilon: The epsilon of the norm.

    Returns:
        The sum of the sources, not normalised, weighted by the softmax of their scores. It is `[..., H]`, in the type
        of the sources, or in float32 if they have two types.
    """
    op = "attn_res"
    is_matrix = check.rank(op, "proj_weight", proj_weight, ("H", "1,H")) == 2
    proj = proj_weight.squeeze(0) if is_matrix else proj_weight
    call = Call(
        op, TENSORS, prefix_sum=prefix_sum, block_residual=block_residual, proj_weight=proj, norm_weight=norm_weight
    )
    eps = check.not_negative(op, "variance_epsilon", variance_epsilon)
    last, blocks = of_one_type(prefix_sum, block_residual)
    weights = parameters_for(last, proj, norm_weight)
    return call.choose(attn_res_forward)(last, blocks, *weights, eps)
