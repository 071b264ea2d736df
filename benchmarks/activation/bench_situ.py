from __future__ import annotations

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor

from mindspeed_ops import situ_glu

BETA, LINEAR_BETA, ROWS, HALF = 4.0, 25.0, 4096, 3072


def eager_situ(gate_up: Tensor) -> tuple[Tensor, ...]:
    gate, up = gate_up.float().chunk(2, dim=-1)
    y = BETA * torch.tanh(gate / BETA) * torch.sigmoid(gate) * LINEAR_BETA * torch.tanh(up / LINEAR_BETA)
    return (y.to(gate_up.dtype),)


def situ(gate_up: Tensor) -> tuple[Tensor, ...]:
    return (situ_glu(gate_up, BETA, LINEAR_BETA),)


SIZE = 2 * ROWS * HALF
CASES = [Case("situ", situ, eager_situ, lambda rows: floats((rows, 2 * HALF)), rows=512)]
# The two tanh bind the vector unit before memory does. These shares guard what is reached.
ESTIMATES = [
    Estimate(
        "situ", f"{ROWS}x{2 * HALF}", situ, lambda: ones((ROWS, 2 * HALF)), Work(3 * SIZE, 0.36), Work(5 * SIZE, 0.35)
    )
]
