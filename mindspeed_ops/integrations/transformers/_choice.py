"""What decides which operator serves a call, and in which type."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._bootstrap.environment import flag
from ..._core.dispatch import choose_kernel, outside_the_graph


def needs_gradient(*tensors: Tensor | None) -> bool:
    """The decoding kernels have none."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def type_on_cube(x: Tensor, cube_dtype: torch.dtype | None) -> torch.dtype:
    """Autocast's type, or else the one that the user chose for float32. Nothing is rounded unasked."""
    if x.dtype != torch.float64 and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return cube_dtype if x.dtype == torch.float32 and cube_dtype is not None else x.dtype


@outside_the_graph
def _refuse_float32_if_strict(op: str, device: torch.device) -> bool:
    limit = (
        "the kernels on the cube take bfloat16 and float16, and this call has float32. "
        "Use autocast, or give patch_transformers cube_dtype=torch.bfloat16"
    )
    return flag("MINDSPEED_OPS_STRICT") and choose_kernel(op, device, limit)


def type_for(op: str, x: Tensor, cube_dtype: torch.dtype | None) -> torch.dtype:
    """`type_on_cube`, with the remedy that the operator's own error could not know."""
    dtype = type_on_cube(x, cube_dtype)
    if dtype == torch.float32:
        _refuse_float32_if_strict(op, x.device)
    return dtype
