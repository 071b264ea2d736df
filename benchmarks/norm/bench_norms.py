from __future__ import annotations

import torch
from case import Case, floats, streaming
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


def add_norm(x1: Tensor, x2: Tensor, gamma: Tensor) -> tuple[Tensor, ...]:
    return mindspeed_ops.npu_add_rms_norm_bias(x1, x2, gamma)[::2]


def rms_norm(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return (mindspeed_ops.rms_norm(x, weight),)


def l2norm(x: Tensor) -> tuple[Tensor, ...]:
    return (mindspeed_ops.l2norm(x),)


def gated_norm(x: Tensor, g: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    y = mindspeed_ops.rms_norm_gated(x, g, weight)
    assert isinstance(y, Tensor)
    return (y,)


CASES = [
    Case(
        "add-norm",
        add_norm,
        eager_add_norm,
        lambda rows: floats((rows, 4096), (rows, 4096), (4096,)),
        rows=2048,
    ),
    Case("gated norm", gated_norm, eager_gated_norm, lambda rows: floats((rows, 128), (rows, 128), (128,)), rows=32768),
    Case("l2norm", l2norm, eager_l2norm, lambda rows: floats((rows, 128)), rows=32768),
]

# 16384 tokens of Qwen3-Next (hidden 2048, 32 value and 16 key heads of 128), DeepSeek-V4 (4096) and V3 (7168).
TOKENS = 16384
GOALS = (0.91, 0.86)
ESTIMATES = [
    *(streaming("add-norm", add_norm, [(TOKENS, d), (TOKENS, d), (d,)], (4, 4), GOALS) for d in (2048, 4096, 7168)),
    *(streaming("rms_norm", rms_norm, [(TOKENS, d), (d,)], (2, 3), GOALS) for d in (2048, 4096, 7168)),
    # DeepSeek-V4's 64 heads of 512, for 2048 tokens.
    streaming("rms_norm", rms_norm, [(2048 * 64, 512), (512,)], (2, 3), GOALS),
    streaming("gated norm", gated_norm, [(TOKENS * 32, 128), (TOKENS * 32, 128), (128,)], (3, 5), (0.95, 0.86)),
    streaming("l2norm", l2norm, [(TOKENS * 16, 128)], (2, 3), GOALS),
]
