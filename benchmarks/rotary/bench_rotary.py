from __future__ import annotations

from typing import Any

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor

from mindspeed_ops import inplace_rope
from mindspeed_ops.ops.rotary.rotary import apply_rotary

# DeepSeek-V4.
HEADS, CHANNELS, HALF = 64, 512, 32


class AsActivation(torch.autograd.Function):
    """A leaf as the output of a layer before it, which may change in place. It does no work in either direction."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return (inplace_rope(AsActivation.apply(x), cos, sin),)


def eager_rope(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """As model code writes a partial rotary: split, turn in float32, and join."""
    rest, rotary = x.split([x.shape[3] - 2 * cos.shape[2], 2 * cos.shape[2]], dim=-1)
    even, odd = rotary.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1)
    return (torch.cat([rest, turned.flatten(3).to(x.dtype)], dim=-1),)


def tables(tokens: int, half: int, learned: bool) -> list[Tensor]:
    angles = torch.randn(1, tokens, half)
    return [table.requires_grad_(learned) for table in (angles.cos(), angles.sin())]


def case(name: str, learned: bool) -> Case:
    return Case(
        name, rope, eager_rope, lambda rows: [*floats((1, rows, HEADS, CHANNELS)), *tables(rows, HALF, learned)], 512
    )


def estimate(name: str, shape: tuple[int, int, int], half: int, learned: bool, goals: tuple[float, float]) -> Estimate:
    """The forward moves only the rotary channels. The backward must leave dy as it is, so it moves them all."""
    tokens, heads, channels = shape
    whole, rotary, table = 2 * tokens * heads * channels, 2 * tokens * heads * 2 * half, 2 * 4 * tokens * half
    return Estimate(
        name,
        f"{tokens}x{heads}x{channels}, {2 * half} rotary",
        rope,
        lambda: [*ones((1, *shape)), *tables(tokens, half, learned)],
        Work((2 + learned) * rotary + table, goals[0]),
        Work(2 * whole + learned * rotary + (1 + learned) * table, goals[1]),
    )


def eager_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """As Llama's code writes it, on the transposed queries and in their type."""
    x, (first, second) = x.transpose(1, 2), x.transpose(1, 2).chunk(2, dim=-1)
    return ((x * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]).transpose(1, 2),)


def rotary_inputs(tokens: int, heads: int, channels: int) -> list[Tensor]:
    return [*floats((1, tokens, heads, channels)), *(table.bfloat16() for table in tables(tokens, channels, False))]


def rotary_estimate(shape: tuple[int, int, int], rotary: int, interleaved: bool, goal: float) -> Estimate:
    tokens, heads, channels = shape
    work = Work(2 * 2 * tokens * (heads * channels + rotary), goal)
    return Estimate(
        "apply_rotary, interleaved" if interleaved else "apply_rotary",
        f"{tokens}x{heads}x{channels}, {rotary} rotary",
        lambda x, cos, sin: (apply_rotary(x, cos, sin, interleaved),),
        lambda: [*ones((1, *shape)), *ones((1, tokens, rotary), (1, tokens, rotary), grad=False)],
        work,
        work,
    )


CASES = [
    Case("apply_rotary", lambda *x: (apply_rotary(*x),), eager_rotary, lambda rows: rotary_inputs(rows, 32, 128), 1024),
    case("rope", learned=False),
    case("rope, learned tables", learned=True),
]
ESTIMATES = [
    rotary_estimate((8192, 32, 128), 128, False, 0.92),
    rotary_estimate((8192, 16, 256), 64, False, 0.92),
    rotary_estimate((8192, 32, 64), 64, True, 0.60),
    estimate("rope", (4096, HEADS, CHANNELS), HALF, False, (0.66, 0.70)),
    estimate("rope, learned tables", (4096, HEADS, CHANNELS), HALF, True, (0.70, 0.70)),
    estimate("rope", (4096, HEADS, 128), 64, False, (0.70, 0.70)),
]
