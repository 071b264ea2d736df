from __future__ import annotations

import torch
from case import Case, floats, streaming
from torch import Tensor

import mindspeed_ops


def eager(gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return (torch.nn.functional.gelu(gate, approximate="tanh") * up,)


def ours(gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return (mindspeed_ops.geglu(gate, up),)


CASES = [Case("geglu", ours, eager, lambda rows: floats(*[(rows, 2048)] * 2), rows=2048)]
# Gemma-2-9B's width.
ESTIMATES = [streaming("geglu", ours, [(4096, 14336)] * 2, (3, 5), (0.85, 0.85))]
