"""Small helpers that MindSpeed code imports beside the operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ._core import checks as check
from ._core.chips import compute_unit
from ._core.device import get_aicore_num, get_available_device, get_vector_num
from ._core.tensors import Tensors, indices

__all__ = [
    "autocast_custom_bwd",
    "autocast_custom_fwd",
    "get_aicore_num",
    "get_available_device",
    "get_vector_num",
    "input_guard",
    "is_arch35",
    "prepare_chunk_indices",
]

Function = TypeVar("Function", bound=Callable[..., Any])


def is_arch35() -> bool:
    """Tells whether the current device is an Ascend 950."""
    return (
        get_available_device() == "npu"
        and compute_unit(torch.get_device_module("npu").get_device_name()) == "ascend950"
    )


def input_guard(fn: Function) -> Function:
    """Decorates a function so that its tensor arguments arrive contiguous."""

    def contiguous(value: object) -> object:
        return value.contiguous() if isinstance(value, Tensor) else value

    @functools.wraps(fn)
    def guarded(*args: object, **kwargs: object) -> object:
        return fn(*map(contiguous, args), **{name: contiguous(value) for name, value in kwargs.items()})

    return cast(Function, guarded)


def autocast_custom_fwd(fn: Function) -> Function:
    """Applies `torch.amp.custom_fwd` for the available device."""
    return cast(Function, torch.amp.custom_fwd(fn, device_type=get_available_device()))


def autocast_custom_bwd(fn: Function) -> Function:
    """Applies `torch.amp.custom_bwd` for the available device."""
    return cast(Function, torch.amp.custom_bwd(fn, device_type=get_available_device()))


def prepare_chunk_indices(cu_seqlens: Tensor, chunk_size: int) -> Tensor:
    """Lists the chunks of packed sequences. It reads the offsets, and so waits for the device.

    Args:
        cu_seqlens: The offsets of the sequences, `[N + 1]`.
        chunk_size: The number of tokens in a chunk.

    Returns:
        `[chunks, 2]`. Each row has the number of a sequence, and the number of the chunk within it.
    """
    op = "prepare_chunk_indices"
    Tensors({"cu_seqlens": indices("N+1")}).check(op, {"cu_seqlens": cu_seqlens}, ())
    chunk_size = check.count(op, "chunk_size", chunk_size)
    lengths = cu_seqlens.cpu().diff().tolist()
    if any(length < 0 for length in lengths):
        raise ValueError(f"{op}: cu_seqlens must not decrease, got {cu_seqlens.tolist()}")
    rows = [(sequence, chunk) for sequence, length in enumerate(lengths) for chunk in range(-(-length // chunk_size))]
    return torch.tensor(rows, dtype=cu_seqlens.dtype, device=cu_seqlens.device).view(len(rows), 2)
