from __future__ import annotations

import functools
import math

import torch
from case import Case, Estimate, Function, Work, floats
from torch import Tensor

from mindspeed_ops import chunk_gated_delta_rule

DIM = 128


def inputs(batch: int, tokens: int, key_heads: int, heads: int, *gate_channels: int) -> list[Tensor]:
    keys, gates = (batch, tokens, key_heads, DIM), (batch, tokens, heads)
    g, beta = -torch.rand(*gates, *gate_channels) / 10, torch.rand(gates).bfloat16()
    return [*floats(keys, keys, (*gates, DIM)), g.requires_grad_(), beta.requires_grad_()]


def one_padded_sequence(tokens: int) -> Tensor:
    """The cu_seqlens that a patched model passes on an NPU, where nothing may wait to count the sequences."""
    return torch.tensor([0, *[tokens] * tokens], dtype=torch.int32)


def ours(*arguments: Tensor, keep: bool = False, padded: bool = False) -> tuple[Tensor, ...]:
    q, k, v, g, beta = arguments
    offsets = one_padded_sequence(q.shape[1]) if padded else None
    return chunk_gated_delta_rule(
        q, k, v, g, beta, use_qk_l2norm_in_kernel=True, cu_seqlens=offsets, skip_recompute=keep
    )[:1]


def transformers_fallback(*arguments: Tensor) -> tuple[Tensor, ...]:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    # transformers 5.2 needs a q and a k for each value head, and 5.27 makes them itself.
    q, k = (x.repeat_interleave(arguments[2].shape[2] // x.shape[2], dim=2) for x in arguments[:2])
    return (torch_chunk_gated_delta_rule(q, k, *arguments[2:], use_qk_l2norm_in_kernel=True)[0],)


def estimate(
    name: str, function: Function, sizes: tuple[int, ...], ns_a_token: tuple[float, float], slow: bool = True
) -> Estimate:
    """`sizes` are the arguments of `inputs`. The goals are times for the forward and for the backward."""
    batch, tokens, key_heads, heads, *gate_channels = sizes
    keys, values = (2 * batch * tokens * count * DIM for count in (key_heads, heads))
    gates = 4 * batch * tokens * heads * math.prod(gate_channels)
    # The token loop has three products of a state's size, and its backward twice as many.
    flops = 3 * 2 * batch * tokens * heads * DIM**2
    moved = (2 * keys + 2 * values + gates, 4 * keys + 3 * values + 2 * gates)
    # KDA's stages also pass a set of products for each of six levels through the workspace.
    most_traffic = 12.5 if gate_channels else 9
    forward, backward = (
        Work(least, Work(least, 0, times * flops).limit_us / (ns * batch * tokens / 1000), times * flops, most_traffic)
        for least, times, ns in zip(moved, (1, 2), ns_a_token, strict=True)
    )
    shape = f"{batch}x{tokens}, {key_heads} and {heads} heads"
    return Estimate(name, shape, function, lambda: inputs(*sizes), forward, backward, slow)


CASES = [Case("delta rule", ours, transformers_fallback, lambda rows: inputs(1, rows, 16, 32), 1024, compiles=False)]
ESTIMATES = [
    # One sequence of Qwen3-Next, whole and as a tensor-parallel shard.
    estimate("delta rule", ours, (1, 4096, 16, 32), (110, 244)),
    estimate("delta rule, padded offsets", functools.partial(ours, padded=True), (1, 4096, 16, 32), (112, 249)),
    estimate("delta rule, skip_recompute", functools.partial(ours, keep=True), (1, 4096, 16, 32), (115, 173)),
    estimate("delta rule", ours, (1, 8192, 4, 8), (58, 105)),
    # The shape on which MegaGDN measures 211 ns a token.
    estimate("delta rule", ours, (16, 8192, 16, 16), (80, 190)),
    # The shape of KDA's estimate.
    estimate("delta rule", ours, (1, 2048, 32, 32), (125, 295)),
    estimate("delta rule", ours, (1, 512, 16, 32), (170, 365), slow=False),
]
