from __future__ import annotations

import torch
from torch import Tensor

from ._precision import wide


def inplace_rope(x: Tensor, cos_half: Tensor, sin_half: Tensor) -> Tensor:
    rotary = x[..., x.shape[3] - 2 * cos_half.shape[2] :]
    # A copy, since the gradients of cos and sin need these values after x has changed.
    pairs = wide(rotary).clone()
    even, odd = pairs[..., ::2], pairs[..., 1::2]
    cos, sin = wide(cos_half)[:, :, None], wide(sin_half)[:, :, None]
    rotary.copy_(torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(3).to(x.dtype))
    return x
