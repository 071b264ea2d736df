from __future__ import annotations

import torch
from case import Case, Estimate, Work, floats
from torch import Tensor

from mindspeed_ops import chunk_gated_delta_rule

DIM = 128


def inputs(batch: int, tokens: int, key_heads: int, heads: int) -> list[Tensor]:
    keys, gates = (batch, tokens, key_heads, DIM), (batch, tokens, heads)
    g, beta = -torch.rand(gates) / 10, torch.rand(gates).bfloat16()
    return [*floats(keys, keys, (*gates, DIM)), g.requires_grad_(), beta.requires_grad_()]


def ours(*arguments: Tensor) -> tuple[Tensor, ...]:
    q, k, v, g, beta = arguments
    return chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[:1]


def transformers_fallback(*arguments: Tensor) -> tuple[Tensor, ...]:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    # transformers 5.2 needs a q and a k for each value head, and 5.27 makes them itself.
    q, k = (x.repeat_interleave(arguments[2].shape[2] // x.shape[2], dim=2) for x in arguments[:2])
    return (torch_chunk_gated_delta_rule(q, k, *arguments[2:], use_qk_l2norm_in_kernel=True)[0],)


def estimate(batch: int, tokens: int, key_heads: int, heads: int, ns_a_token: float, slow: bool = False) -> Estimate:
    """The goals are a time for the forward, and three times that for the backward."""
    keys, values = (2 * batch * tokens * count * DIM for count in (key_heads, heads))
    # The token loop has three products of a state's size, and its backward twice as many.
    flops = 3 * 2 * batch * tokens * heads * DIM**2
    works = []
    for least_bytes, products, times in ((2 * keys + 2 * values, 1, 1), (4 * keys + 3 * values, 2, 3)):
        limit_us = Work(least_bytes, 0, products * flops).limit_us
        works.append(Work(least_bytes, limit_us / (times * ns_a_token * batch * tokens / 1000), products * flops, 9))
    shape = f"{batch}x{tokens}, {key_heads} and {heads} heads"
    return Estimate(
        "delta rule", shape, ours, lambda: inputs(batch, tokens, key_heads, heads), works[0], works[1], slow
    )


CASES = [Case("delta rule", ours, transformers_fallback, lambda rows: inputs(1, rows, 16, 32), 1024, compiles=False)]
ESTIMATES = [
    # The shape on which MegaGDN measures 211 ns a token, and then one sequence of Qwen3-Next.
    estimate(16, 8192, 16, 16, 211, slow=True),
    estimate(1, 16384, 16, 32, 2 * 211),
    estimate(6, 320, 16, 16, 211),
    estimate(1, 512, 16, 32, 2 * 211),
]
