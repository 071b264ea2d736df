"""Kimi-K3's attention over residuals in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.precision import wide


def attn_res(
    prefix_sum: Tensor, block_residual: Tensor, proj_weight: Tensor, norm_weight: Tensor, variance_epsilon: float
) -> Tensor:
    """It uses no matmul, which autocast would narrow."""
    sources = torch.cat([wide(block_residual), wide(prefix_sum).unsqueeze(-2)], dim=-2)
    dots = (sources * (wide(norm_weight) * wide(proj_weight).flatten())).sum(-1, keepdim=True)
    scores = dots * (sources.square().mean(-1, keepdim=True) + variance_epsilon).rsqrt()
    return (scores.softmax(-2) * sources).sum(-2).to(torch.promote_types(prefix_sum.dtype, block_residual.dtype))
