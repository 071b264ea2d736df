from __future__ import annotations

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor
from torch.nn import functional

from mindspeed_ops import fused_cross_entropy, linear_cross_entropy

VOCABULARY = 151936


def eager_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """As transformers' `ForCausalLMLoss` computes it."""
    return (functional.cross_entropy(logits.float(), labels),)


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    return (fused_cross_entropy(logits, labels),)


def eager_head(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """In float32 throughout, since a CPU multiplies bfloat16 slowly. The peak is three float32 logits either way."""
    return (functional.cross_entropy(functional.linear(hidden.float(), weight.float()), labels),)


def head(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    return (linear_cross_entropy(hidden, weight, labels),)


def head_inputs(rows: int) -> list[Tensor]:
    return [*floats((rows, 256)), (torch.randn(VOCABULARY, 256) / 16).bfloat16().requires_grad_(), labels(rows)]


def labels(rows: int, classes: int = VOCABULARY) -> Tensor:
    return torch.randint(classes, (rows,))


def estimate(rows: int, classes: int) -> Estimate:
    size = 2 * rows * classes
    return Estimate(
        "cross entropy",
        f"{rows}x{classes}",
        cross_entropy,
        lambda: [*ones((rows, classes)), labels(rows, classes)],
        Work(size, 0.70),
        Work(2 * size, 0.70),
    )


CASES = [
    Case(
        "cross entropy",
        cross_entropy,
        eager_cross_entropy,
        lambda rows: [*floats((rows, VOCABULARY)), labels(rows)],
        rows=96,
    ),
    Case("linear cross entropy", head, eager_head, head_inputs, rows=4096, compiles=False, grows=False, most_rounds=1),
]
ESTIMATES = [estimate(1024, 248320), estimate(4096, 32000)]
