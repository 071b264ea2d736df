from __future__ import annotations

import torch
from case import Case, Estimate, Work, floats, ones, streaming
from torch import Tensor

import mindspeed_ops.ops.activation.swiglu as ops


def eager_swiglu(gate_up: Tensor) -> tuple[Tensor, ...]:
    """As transformers' gpt-oss experts compute it, with the halves side by side."""
    gate, up = gate_up.chunk(2, dim=-1)
    gate, up = gate.clamp(max=7.0), up.clamp(-7.0, 7.0)
    return ((up + 1) * (gate * torch.sigmoid(gate * 1.702)),)


def swiglu(gate_up: Tensor) -> tuple[Tensor, ...]:
    return (ops.clipped_swiglu(gate_up),)


def eager_apart(gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return (torch.nn.functional.silu(gate) * up,)


def apart(gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return (ops.swiglu(gate, up),)


def estimate(rows: int, half: int) -> Estimate:
    size = 2 * rows * half
    shape = (rows, 2 * half)
    return Estimate(
        "swiglu", f"{rows}x{2 * half}", swiglu, lambda: ones(shape), Work(3 * size, 0.70), Work(5 * size, 0.70)
    )


CASES = [
    Case("swiglu", swiglu, eager_swiglu, lambda rows: floats((rows, 4096)), rows=2048),
    Case("swiglu, gate and up apart", apart, eager_apart, lambda rows: floats(*[(rows, 2048)] * 2), rows=2048),
]
ESTIMATES = [
    estimate(16384, 2048),
    estimate(65536, 512),
    streaming("swiglu, gate and up apart", apart, [(1024, 12288)] * 2, (3, 5), (0.85, 0.85)),
]
