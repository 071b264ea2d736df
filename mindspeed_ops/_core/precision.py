from __future__ import annotations

import contextlib

import torch
from torch import Tensor


def no_autocast(beside: Tensor) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if beside.is_meta else torch.autocast(beside.device.type, enabled=False)


def wide(tensor: Tensor) -> Tensor:
    """In float32, as the kernels compute, unless it is float64 already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def clip(x: Tensor, least: float, most: float) -> Tensor:
    """`clamp`, with a gradient that passes at the bounds. PyTorch's own stopped doing that in 2.14."""
    return torch.where(x < least, least, torch.where(x > most, most, x))
