"""The types that an operator computes in.

The kernels take a short list of type combinations. Any other is brought onto it by widening, which is exact.
"""

from __future__ import annotations

import contextlib
from typing import TypeVar

import torch
from torch import Tensor

from .tensors import VECTOR_TYPES

Given = TypeVar("Given", Tensor, Tensor | None)
AlsoGiven = TypeVar("AlsoGiven", Tensor, Tensor | None)


def no_autocast(beside: Tensor) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if beside.is_meta else torch.autocast(beside.device.type, enabled=False)


def wide(tensor: Tensor) -> Tensor:
    """In float32, as the kernels compute, unless it is float64 already."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def clip(x: Tensor, least: float, most: float) -> Tensor:
    """`clamp`, with a gradient that passes at the bounds. PyTorch's own stopped doing that in 2.14."""
    return torch.where(x < least, least, torch.where(x > most, most, x))


def widen(tensor: Given) -> Given:
    return None if tensor is None else wide(tensor)


def differs(tensor: Tensor | None, *dtypes: torch.dtype) -> bool:
    return tensor is not None and tensor.dtype not in dtypes


def parameters_for(x: Tensor, weight: Given, bias: AlsoGiven) -> tuple[Given, AlsoGiven]:
    """A weight and a bias share one type: that of x, or float32."""
    if differs(weight, x.dtype) or differs(bias, x.dtype):
        return widen(weight), widen(bias)
    return weight, bias


def of_one_type(*activations: Tensor) -> list[Tensor]:
    same = all(tensor.dtype == activations[0].dtype for tensor in activations)
    return [tensor if same else wide(tensor) for tensor in activations]


def beside(x: Tensor, *others: Tensor) -> list[Tensor]:
    """Each in the type of x, or in float32."""
    return [tensor if tensor.dtype == x.dtype else wide(tensor) for tensor in others]


def as_autocast_would(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Under autocast, factors whose types do not go together take its type, as in `F.linear`."""
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)) or weight.dtype in (x.dtype, torch.float32):
        return x, weight
    if (
        x.is_meta
        or not torch.is_autocast_enabled(x.device.type)
        or not all(t.dtype in VECTOR_TYPES for t in (x, weight))
    ):
        return x, weight
    dtype = torch.get_autocast_dtype(x.device.type)
    return x.to(dtype), weight.to(dtype)
