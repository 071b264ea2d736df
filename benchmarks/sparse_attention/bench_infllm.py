from __future__ import annotations

import torch
from attention.bench_attention import sdpa
from case import Case, Estimate, Function, Work, floats, ones
from torch import Tensor

import mindspeed_ops as ops

# MiniCPM4's heads and choice. Of the blocks, the first and the last 33 are forced.
HEADS, KEY_HEADS, DIM, BLOCK, CHOSEN, LOCAL = 32, 2, 128, 64, 96, 33
QUERIES = 256


def offsets(x: Tensor) -> Tensor:
    return torch.tensor([0, x.shape[0]], dtype=torch.int32, device=x.device)


def stage2(q: Tensor, k: Tensor, v: Tensor, chosen: Tensor | None = None, *_: Tensor) -> tuple[Tensor, ...]:
    places = (offsets(q), offsets(k), q.shape[0], k.shape[0])
    out = ops.infllmv2_attn_varlen_func(q, k, v, *places, causal=True, topk_idx=chosen)
    assert isinstance(out, Tensor)
    return (out,)


def layer(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    return (ops.infllmv2_attention(q, k, v, offsets(q), offsets(k), q.shape[0], k.shape[0]),)


def choice(key_heads: int, queries: int, keys: int, count: int, local: int) -> Tensor:
    """The first block, the local ones, and others that each token draws for itself."""
    own, block = torch.arange(keys - queries, keys)[:, None] // BLOCK, torch.arange(keys // BLOCK)
    scores = torch.rand(key_heads, queries, len(block)) + ((block == 0) | (block > own - local))
    return scores.masked_fill(block > own, -1).topk(count).indices.int()


def host_inputs(tokens: int) -> list[Tensor]:
    """Eager gets its mask for nothing."""
    chosen = choice(1, tokens, tokens, 4, 2)
    mask = torch.zeros(tokens, tokens // BLOCK, dtype=torch.bool).scatter(1, chosen[0].long(), True)
    return [*floats((tokens, 16, DIM), *2 * [(tokens, 1, DIM)]), chosen, mask.repeat_interleave(BLOCK, 1).tril()]


def masked_sdpa(q: Tensor, k: Tensor, v: Tensor, _: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    return (sdpa(q[None], k[None], v[None], mask)[0][0],)


def estimate(name: str, ours: Function, queries: int, keys: int, goals: tuple[float, ...], traffic: float) -> Estimate:
    """For the last queries of a sequence. Each token may choose the same blocks, so only those count as least bytes."""
    seen = keys if name == "dense" else CHOSEN * BLOCK
    least, flops = 4 * DIM * (queries * HEADS + seen * KEY_HEADS), 4 * queries * seen * HEADS * DIM

    def inputs() -> list[Tensor]:
        shapes = ((queries, HEADS, DIM), *2 * [(keys, KEY_HEADS, DIM)])
        # The whole layer's choice depends on the values.
        tensors = (floats if ours is layer else ones)(*shapes, grad=len(goals) > 1)
        return [*tensors, choice(KEY_HEADS, queries, keys, CHOSEN, LOCAL)] if name == "stage 2" else tensors

    backward = Work(2 * least, goals[1], 5 * flops // 2, traffic) if len(goals) > 1 else None
    forward = Work(least, goals[0], flops, traffic)
    return Estimate("infllm", f"{name}, {queries} on {keys} tokens", ours, inputs, forward, backward, queries > 1)


CASES = [Case("infllm stage 2", stage2, masked_sdpa, host_inputs, 1024, compiles=False, most_rounds=7)]
ESTIMATES = [
    estimate("dense", stage2, QUERIES, 32768, (0.4,), 4.6),
    estimate("layer", layer, QUERIES, 32768, (0.085,), 14),
    estimate("dense", stage2, QUERIES, 131072, (0.43,), 2.1),
    estimate("layer", layer, QUERIES, 131072, (0.06,), 42),
    estimate("stage 2", stage2, QUERIES, 131072, (0.11, 0.09), 24),
    estimate("stage 2", stage2, 1, 32768, (0.11,), 1.3),
]
