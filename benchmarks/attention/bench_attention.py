from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from case import Case, Estimate, Work, floats, ones
from torch import Tensor

import mindspeed_ops as ops

DIM, WINDOW = 128, 256


def ours(q: Tensor, k: Tensor, v: Tensor, causal: bool = True, left: int = -1) -> tuple[Tensor, ...]:
    out = ops.flash_attn_func(q, k, v, causal=causal, window_size=(left, -1))
    assert isinstance(out, Tensor)
    return (out,)


def sdpa(dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
    query, key, value = (x.transpose(1, 2).to(dtype) for x in (q, k, v))
    out = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
    return (out.transpose(1, 2).to(q.dtype),)


def sdpa_in_window(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril().triu(1 - WINDOW)
    return sdpa(torch.float32, q, k, v, mask)


def inputs(tokens: int) -> list[Tensor]:
    return floats(*3 * [(1, tokens, 8, DIM)])


def training(tokens: int, heads: int, causal: bool, goals: tuple[float, ...], traffic: float) -> Estimate:
    """The backward needs five products for the forward's two."""
    size, flops = 2 * tokens * heads * DIM, 4 * tokens**2 * heads * DIM // (1 + causal)
    return Estimate(
        "attention",
        f"{tokens} tokens, {heads}x{DIM}" + ", causal" * causal,
        functools.partial(ours, causal=causal),
        lambda: ones(*3 * [(1, tokens, heads, DIM)], grad=len(goals) > 1),
        Work(4 * size, goals[0], flops, traffic),
        Work(8 * size, goals[1], 5 * flops // 2, traffic) if len(goals) > 1 else None,
        slow=tokens > 1024,
    )


def decoding(sequences: int, page: int | None, goal: float) -> Estimate:
    keys = sequences * 8192
    cache = (sequences, 8192, 8, DIM) if page is None else (keys // page, page, 8, DIM)

    def step(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> tuple[Tensor, ...]:
        table = None if page is None else torch.randperm(keys // page).view(sequences, -1).int()
        out = ops.flash_attn_with_kvcache(q, k_cache, v_cache, block_table=table)
        assert isinstance(out, Tensor)
        return (out,)

    return Estimate(
        "attention decoding",
        f"{sequences}x8192, 32 and 8 heads" + ("" if page is None else f", pages of {page}"),
        step,
        lambda: ones((sequences, 1, 32, DIM), cache, cache, grad=False),
        Work(2 * 2 * keys * 8 * DIM, goal, 4 * keys * 32 * DIM),
        slow=sequences > 4,
    )


def prefill(queries: int, context: int, goal: float) -> Estimate:
    """At the heads of the kernel that `fused_paged_prefill` stands for."""
    heads, dim, page = 6, 256, 16
    new, blocks = (queries, 1, dim), context // page
    return Estimate(
        "paged prefill",
        f"{queries} on {context} tokens, {heads}x{dim}",
        lambda q, k, v, keys, values: ops.fused_paged_prefill(
            q, k, v, keys, values, torch.randperm(blocks).int(), context, dim**-0.5
        ),
        lambda: ones(
            (queries, heads, dim), new, new, (blocks, 1, dim // 8, page, 8), (blocks, 1, dim, page), grad=False
        ),
        Work(
            4 * dim * (queries * (heads + 1) + context), goal, 4 * heads * dim * queries * (context + queries // 2), 6
        ),
        slow=True,
    )


CASES = [
    Case(
        "attention, float32 sdpa",
        ours,
        functools.partial(sdpa, torch.float32),
        inputs,
        2048,
        False,
        False,
        most_rounds=7,
    ),
    Case(
        "attention, bf16 sdpa", ours, functools.partial(sdpa, torch.bfloat16), inputs, 2048, False, False, most_rounds=3
    ),
    Case(
        "attention in a window", functools.partial(ours, left=WINDOW - 1), sdpa_in_window, inputs, 1024, False, True, 7
    ),
]
# The cores' rings of scores count as traffic once each, when they are first written.
ESTIMATES = [
    training(1024, 6, True, (0.08, 0.07), 8),
    training(4096, 12, False, (0.39, 0.33), 4.4),
    training(4096, 12, True, (0.34, 0.29), 4.4),
    training(32768, 1, False, (0.44,), 4.5),
    decoding(32, None, 0.80),
    decoding(4, 16, 0.74),
    prefill(1024, 8192, 0.21),
]
