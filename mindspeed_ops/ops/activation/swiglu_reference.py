"""The clipped SwiGLU in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.precision import clip, wide


def clipped_swiglu(
    gate_up: Tensor, swiglu_alpha: float = 1.702, swiglu_limit: float = 7.0, up_bias: float = 1.0
) -> Tensor:
    gate, up = wide(gate_up).tensor_split(2, dim=-1)
    gate, up = clip(gate, -torch.inf, swiglu_limit), clip(up, -swiglu_limit, swiglu_limit)
    return ((up + up_bias) * gate * torch.sigmoid(swiglu_alpha * gate)).to(gate_up.dtype)
