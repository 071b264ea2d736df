"""What decides which operator serves a call, and in which type."""

from __future__ import annotations

import torch
from torch import Tensor


def needs_gradient(*tensors: Tensor | None) -> bool:
    """The decoding kernels have none."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def type_on_cube(x: Tensor, cube_dtype: torch.dtype | None) -> torch.dtype:
    """Autocast's type, or else the one that the user chose for float32. Nothing is rounded unasked."""
    if x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return cube_dtype if x.dtype == torch.float32 and cube_dtype is not None else x.dtype
