from __future__ import annotations

import torch
from case import Case, Estimate, Work, factor, floats, ones
from torch import Tensor
from torch.nn import functional

from loss.bench_cross_entropy import VOCABULARY, labels
from mindspeed_ops import linear_cross_entropy


def head_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """As transformers makes them. They are rounded to bf16 on the way, which ours are not."""
    return functional.linear(factor(hidden), factor(weight)).float()


def eager_head(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    return (functional.cross_entropy(head_logits(hidden, weight), labels),)


def head(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    return (linear_cross_entropy(hidden, weight, labels),)


def head_inputs(rows: int) -> list[Tensor]:
    return [*floats((rows, 256)), (torch.randn(VOCABULARY, 256) / 16).bfloat16().requires_grad_(), labels(rows)]


def step(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """Both directions as one, since the forward does most of the backward's work."""
    return torch.autograd.grad(linear_cross_entropy(hidden, weight, labels), [hidden, weight])


def estimate(tokens: int, width: int, classes: int, goal: float, most_traffic: float) -> Estimate:
    """The logits and their gradient pass through memory, as extra traffic."""
    moved = 2 * 2 * (tokens + classes) * width
    return Estimate(
        "linear cross entropy, step",
        f"{tokens}x{width}x{classes}",
        step,
        lambda: [*ones((tokens, width), (classes, width)), labels(tokens, classes)],
        Work(moved, goal, flops=6 * tokens * width * classes, most_traffic=most_traffic),
        slow=True,
    )


CASES = [
    Case("linear cross entropy", head, eager_head, head_inputs, rows=4096, compiles=False, grows=False, most_rounds=1),
]
# Qwen's whole vocabulary, and an eighth of it, as on one of eight ranks.
ESTIMATES = [estimate(1024, 2048, VOCABULARY, 0.72, 3.5), estimate(2048, 2048, 18992, 0.65, 5.5)]
