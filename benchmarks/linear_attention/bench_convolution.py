from __future__ import annotations

import torch
from case import Case, floats, streaming
from torch import Tensor
from torch.nn import functional

import mindspeed_ops
from linear_attention.bench_delta_rule import one_padded_sequence


def eager_conv(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """As transformers' `causal_conv1d_fn` computes it."""
    taps, channels = weight.shape
    z = functional.conv1d(x.transpose(1, 2), weight.t().unsqueeze(1), padding=taps - 1, groups=channels)
    return (functional.silu(z[:, :, : x.shape[1]]).transpose(1, 2),)


def conv(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return mindspeed_ops.causal_conv1d(x, weight, activation="silu")[:1]


def packed_conv(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """Four unaligned sequences in every 4096 tokens."""
    starts = [block + start for block in range(0, x.shape[1], 4096) for start in (0, 175, 1024, 2764)]
    return mindspeed_ops.causal_conv1d(x, weight, activation="silu", cu_seqlens=torch.tensor([*starts, x.shape[1]]))[:1]


def padded_conv(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return mindspeed_ops.causal_conv1d(x, weight, activation="silu", cu_seqlens=one_padded_sequence(x.shape[1]))[:1]


CASES = [Case("conv", conv, eager_conv, lambda rows: floats((1, rows, 8192), (4, 8192)), rows=1024)]
ESTIMATES = [
    streaming("conv", conv, [(1, 16384, 8192), (4, 8192)], (2, 3), goals=(0.79, 0.505)),
    streaming("packed conv", packed_conv, [(1, 16384, 8192), (4, 8192)], (2, 3), goals=(0.78, 0.50)),
    streaming("conv, padded offsets", padded_conv, [(1, 4096, 8192), (4, 8192)], (2, 3), goals=(0.72, 0.47)),
]
