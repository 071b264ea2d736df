from __future__ import annotations

from case import Case
from torch import Tensor
from torch.nn import functional

import mindspeed_ops


def eager_conv(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """As transformers' `causal_conv1d_fn` computes it."""
    taps, channels = weight.shape
    z = functional.conv1d(x.transpose(1, 2), weight.t().unsqueeze(1), padding=taps - 1, groups=channels)
    return (functional.silu(z[:, :, : x.shape[1]]).transpose(1, 2),)


CASES = [
    Case(
        "conv",
        lambda x, weight: mindspeed_ops.causal_conv1d(x, weight, activation="silu")[:1],
        eager_conv,
        lambda rows: [(1, rows, 8192), (4, 8192)],
        rows=1024,
    )
]
