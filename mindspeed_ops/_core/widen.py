"""The kernels take a short list of type combinations. Any other is brought onto it by widening, which is exact."""

from __future__ import annotations

import torch
from torch import Tensor


def widen(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def differs(tensor: Tensor | None, *dtypes: torch.dtype) -> bool:
    return tensor is not None and tensor.dtype not in dtypes


def parameters_for(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """A weight and a bias share one type: that of x, or float32."""
    if differs(weight, x.dtype) or differs(bias, x.dtype):
        return widen(weight), widen(bias)
    return weight, bias


def of_one_type(*activations: Tensor) -> list[Tensor]:
    same = all(tensor.dtype == activations[0].dtype for tensor in activations)
    return [tensor if same else tensor.float() for tensor in activations]


def beside(x: Tensor, *others: Tensor) -> list[Tensor]:
    """Each in the type of x, or in float32."""
    return [tensor if tensor.dtype == x.dtype else tensor.float() for tensor in others]
