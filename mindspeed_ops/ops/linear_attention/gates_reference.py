from __future__ import annotations

import torch
from torch import Tensor

from ..._core.precision import wide


def gdn_beta_decay(b: Tensor, a: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    g = -wide(A_log).exp() * torch.nn.functional.softplus(wide(a) + dt_bias, threshold=40)
    return wide(b).sigmoid().to(b.dtype), g


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype | None = torch.float32,
) -> Tensor:
    x = wide(g) if dt_bias is None else wide(g) + dt_bias.reshape(g.shape[-2:])
    rate = 1.0 if A_log is None else wide(A_log).reshape(g.shape[-2], 1).exp()
    if lower_bound is None:
        y = -rate * torch.nn.functional.softplus(x, threshold=40)
    else:
        y = lower_bound * (rate * x).sigmoid()
    return y.to(output_dtype or g.dtype)


def beta_sigmoid(beta: Tensor, allow_neg_eigval: bool = False) -> Tensor:
    return wide(beta).sigmoid() * (2 if allow_neg_eigval else 1)
