from __future__ import annotations

import torch
from bench_cross_entropy import VOCABULARY, labels
from case import Case, Estimate, floats
from torch import Tensor
from torch.nn import functional

from mindspeed_ops import linear_cross_entropy


def eager_head(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """In float32 throughout, since a CPU multiplies bfloat16 slowly. The peak is three float32 logits either way."""
    return (functional.cross_entropy(functional.linear(hidden.float(), weight.float()), labels),)


def head(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    return (linear_cross_entropy(hidden, weight, labels),)


def head_inputs(rows: int) -> list[Tensor]:
    return [*floats((rows, 256)), (torch.randn(VOCABULARY, 256) / 16).bfloat16().requires_grad_(), labels(rows)]


CASES = [
    Case("linear cross entropy", head, eager_head, head_inputs, rows=4096, compiles=False, grows=False, most_rounds=1),
]
ESTIMATES: list[Estimate] = []
