from __future__ import annotations

import torch
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    """In float32, as the kernels compute, unless it is float64 already."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
