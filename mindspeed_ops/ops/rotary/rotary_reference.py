from __future__ import annotations

import torch
from torch import Tensor

from ..._core.precision import wide


def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    channels = cos.shape[2]
    rotary = wide(x[..., :channels])
    if interleaved:
        partners = torch.stack([-rotary[..., 1::2], rotary[..., ::2]], dim=-1).flatten(3)
    else:
        partners = torch.cat([-rotary[..., channels // 2 :], rotary[..., : channels // 2]], dim=-1)
    turned = rotary * wide(cos)[:, :, None] + partners * wide(sin)[:, :, None]
    return torch.cat([turned.to(x.dtype), x[..., channels:]], dim=-1)


def inplace_rope(x: Tensor, cos_half: Tensor, sin_half: Tensor) -> Tensor:
    rotary = x[..., x.shape[3] - 2 * cos_half.shape[2] :]
    # A copy, since the gradients of cos and sin need these values after x has changed.
    pairs = wide(rotary).clone()
    even, odd = pairs[..., ::2], pairs[..., 1::2]
    cos, sin = wide(cos_half)[:, :, None], wide(sin_half)[:, :, None]
    rotary.copy_(torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(3).to(x.dtype))
    return x
