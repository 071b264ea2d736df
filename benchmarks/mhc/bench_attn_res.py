from __future__ import annotations

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor

from mindspeed_ops import attn_res

TOKENS, BLOCKS, HIDDEN, EPS = 1024, 8, 7168, 1e-5


def eager_mix(prefix_sum: Tensor, blocks: Tensor, proj: Tensor, norm: Tensor) -> tuple[Tensor, ...]:
    sources = torch.cat([blocks, prefix_sum[:, None]], dim=1).float()
    normed = sources * (sources.square().mean(-1, keepdim=True) + EPS).rsqrt()
    probs = (normed @ (norm.float() * proj.float())).softmax(-1)
    return (torch.einsum("ts,tsh->th", probs, sources).to(prefix_sum.dtype),)


def mix(prefix_sum: Tensor, blocks: Tensor, proj: Tensor, norm: Tensor) -> tuple[Tensor, ...]:
    return (attn_res(prefix_sum, blocks, proj, norm, EPS),)


def shapes(tokens: int) -> list[tuple[int, ...]]:
    return [(tokens, HIDDEN), (tokens, BLOCKS, HIDDEN), (HIDDEN,), (HIDDEN,)]


def inputs(tokens: int) -> list[Tensor]:
    prefix_sum, blocks, proj, norm = floats(*shapes(tokens))
    return [prefix_sum, blocks, (proj.detach() / HIDDEN**0.5).requires_grad_(), norm]


ROW, SOURCES = 2 * TOKENS * HIDDEN, BLOCKS + 1
CASES = [Case("attn_res", mix, eager_mix, inputs, rows=64)]
# Each direction reads the sources a second time, from the L2 cache. The vector unit binds.
ESTIMATES = [
    Estimate(
        "attn_res",
        f"{TOKENS}x{SOURCES}x{HIDDEN}",
        mix,
        lambda: ones(*shapes(TOKENS)),
        Work((SOURCES + 1) * ROW, 0.43, most_traffic=1.95),
        Work((2 * SOURCES + 1) * ROW, 0.45, most_traffic=1.6),
    )
]
