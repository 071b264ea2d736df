"""The call with which upstream's instructions check an install."""

from torch import Tensor

__all__ = ["add"]


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y
