from __future__ import annotations

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor
from torch.nn import functional

from mindspeed_ops import fused_cross_entropy

VOCABULARY = 151936


def eager_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """As transformers' `ForCausalLMLoss` computes it."""
    return (functional.cross_entropy(logits.float(), labels),)


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    return (fused_cross_entropy(logits, labels),)


def labels(rows: int, classes: int = VOCABULARY) -> Tensor:
    return torch.randint(classes, (rows,))


def estimate(rows: int, classes: int, goal: float) -> Estimate:
    size = 2 * rows * classes
    return Estimate(
        "cross entropy",
        f"{rows}x{classes}",
        cross_entropy,
        lambda: [*ones((rows, classes)), labels(rows, classes)],
        Work(size, goal),
        Work(2 * size, 0.96),
    )


CASES = [
    Case(
        "cross entropy",
        cross_entropy,
        eager_cross_entropy,
        lambda rows: [*floats((rows, VOCABULARY)), labels(rows)],
        rows=96,
    ),
]
ESTIMATES = [estimate(1024, 248320, 0.91), estimate(4096, 32000, 0.81)]
