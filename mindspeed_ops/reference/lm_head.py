"""The LM head and its cross entropy in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from ._opaque import opaque
from ._precision import wide
from .cross_entropy import _counts, _losses, _reduce


# Each chunk's logits are dropped until the backward needs them.
@opaque(lambda weight, labels, **_: weight.new_empty(labels.shape), always=True)
def _head_losses(hidden: Tensor, weight: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    return _losses(wide(hidden) @ weight.t(), labels, counts)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    chunk_size: int = 1024,
) -> Tensor:
    counts = _counts("linear_cross_entropy", labels, weight.shape[0], ignore_index)
    rows, matrix = hidden.reshape(labels.numel(), hidden.shape[-1]), wide(weight.to(hidden.dtype))
    chunks = zip(*(tensor.split(chunk_size) for tensor in (rows, labels.flatten(), counts.flatten())), strict=True)
    losses = [_head_losses(x, matrix, *rest) for x, *rest in chunks]
    return _reduce(torch.cat(losses).view(labels.shape), counts, reduction)
