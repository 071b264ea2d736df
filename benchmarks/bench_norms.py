from __future__ import annotations

import torch
from case import Case
from torch import Tensor

import mindspeed_ops

EPS = 1e-6


def eager_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """As transformers' norms compute it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def eager_add_norm(x1: Tensor, x2: Tensor, gamma: Tensor) -> tuple[Tensor, ...]:
    x = x1 + x2
    return eager_rms_norm(x, gamma), x


def eager_gated_norm(x: Tensor, g: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return ((eager_rms_norm(x, weight) * torch.nn.functional.silu(g.float())).to(x.dtype),)


def eager_l2norm(x: Tensor) -> tuple[Tensor, ...]:
    """In float32 inside, as ours is, and as transformers' delta rule calls it."""
    wide = x.float()
    return ((wide * torch.rsqrt((wide * wide).sum(-1, keepdim=True) + EPS)).to(x.dtype),)


def gated_norm(x: Tensor, g: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    y = mindspeed_ops.rms_norm_gated(x, g, weight)
    assert isinstance(y, Tensor)
    return (y,)


CASES = [
    Case(
        "add-norm",
        lambda x1, x2, gamma: mindspeed_ops.npu_add_rms_norm_bias(x1, x2, gamma)[::2],
        eager_add_norm,
        lambda rows: [(rows, 4096), (rows, 4096), (4096,)],
        rows=2048,
    ),
    Case("gated norm", gated_norm, eager_gated_norm, lambda rows: [(rows, 128), (rows, 128), (128,)], rows=32768),
    Case("l2norm", lambda x: (mindspeed_ops.l2norm(x),), eager_l2norm, lambda rows: [(rows, 128)], rows=32768),
]
