from __future__ import annotations

import torch
from torch import Tensor

from ._precision import wide


def gdn_beta_decay(b: Tensor, a: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    g = -wide(A_log).exp() * torch.nn.functional.softplus(wide(a) + dt_bias, threshold=40)
    return wide(b).sigmoid().to(b.dtype), g
