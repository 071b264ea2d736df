from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from case import Case, Estimate, Work, factor, floats, ones
from torch import Tensor

import mindspeed_ops as ops
from mindspeed_ops._core.packing import padded_offsets

DIM, WINDOW = 128, 256
# pto-isa measured these microseconds on a 910B2, for the forward of one unmasked head of 128 at so many tokens.
PTO_ISA = {1024: 21.0, 2048: 32.5, 4096: 88.9, 8192: 292.6, 16384: 909, 32768: 3263}
SHORT_SEQUENCES = (*range(20, 329, 7), 362)


def ours(q: Tensor, k: Tensor, v: Tensor, causal: bool = True, left: int = -1) -> tuple[Tensor, ...]:
    out = ops.flash_attn_func(q, k, v, causal=causal, window_size=(left, -1))
    assert isinstance(out, Tensor)
    return (out,)


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> tuple[Tensor, ...]:
    query, key, value = (factor(x.transpose(1, 2)) for x in (q, k, v))
    out = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)
    return (out.transpose(1, 2).to(q.dtype),)


def sdpa_in_window(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril().triu(1 - WINDOW)
    return sdpa(q, k, v, mask)


def inputs(tokens: int) -> list[Tensor]:
    return floats(*3 * [(1, tokens, 8, DIM)])


@dataclass(frozen=True)
class Model:
    """The attention of one layer. With a window, it has sinks too."""

    name: str
    heads: int
    key_heads: int
    dim: int
    value_dim: int
    window: int | None = None


QWEN3 = Model("Qwen3-8B", 32, 8, 128, 128)


def layer(
    model: Model, goals: tuple[float, float], traffic: float, packs: tuple[int, ...] = (), soc: str = "ascend910b1"
) -> Estimate:
    """Calls causal attention as the patch does: on one row of 4096 tokens, or on sequences with padded offsets."""
    lengths = packs or (4096,)
    tokens = sum(lengths)
    scores = model.heads * sum(min(i + 1, model.window or n) for n in lengths for i in range(n))
    size = 2 * tokens * (model.heads + model.key_heads) * (model.dim + model.value_dim)
    starts = torch.cat([torch.arange(n) == 0 for n in lengths])

    def inputs() -> list[Tensor]:
        heads = [(model.heads, model.dim), (model.key_heads, model.dim), (model.key_heads, model.value_dim)]
        tensors = ones(*((1, tokens, *head) for head in heads), *[(model.heads,)] * bool(model.window))
        return [padded_offsets(starts), *tensors]

    def attend(offsets: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> tuple[Tensor, ...]:
        options: dict[str, Any] = {"causal": True, "window_size": ((model.window or 0) - 1, 0), "s_aux": sinks}
        if packs:
            packed = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), offsets, offsets, tokens, tokens)
            out = ops.flash_attn_varlen_func(*packed, **options)
        else:
            out = ops.flash_attn_func(q, k, v, **options)
        assert isinstance(out, Tensor)
        return (out,)

    notes = [f"{tokens} tokens" + (f" in {len(packs)} sequences" if len(packs) > 1 else " packed" * len(packs))]
    notes += [f"window {model.window}"] * bool(model.window) + ["on a 910B3"] * (soc == "ascend910b3")
    return Estimate(
        "attention",
        ", ".join([model.name, *notes]),
        attend,
        inputs,
        Work(size, goals[0], 2 * scores * (model.dim + model.value_dim), traffic, soc),
        Work(2 * size, goals[1], 2 * scores * (3 * model.dim + 2 * model.value_dim), traffic, soc),
        slow=True,
        counts_copies=True,
    )


def plain(
    tokens: int, heads: int, causal: bool, goals: tuple[float, ...], traffic: float, published: str = ""
) -> Estimate:
    """The backward needs five products for the forward's two. A published figure is a 910B2's, or an A3's like it."""
    size, flops = 2 * tokens * heads * DIM, 4 * tokens**2 * heads * DIM // (1 + causal)
    soc = "ascend910b2" if published else "ascend910b1"
    return Estimate(
        "attention",
        f"{tokens} tokens, {heads}x{DIM}" + ", causal" * causal + ", on a 910B2" * bool(published),
        functools.partial(ours, causal=causal),
        lambda: ones(*3 * [(1, tokens, heads, DIM)], grad=len(goals) > 1),
        Work(4 * size, goals[0], flops, traffic, soc),
        Work(8 * size, goals[1], 5 * flops // 2, traffic) if len(goals) > 1 else None,
        slow=tokens > 1024,
        published=published,
    )


def one_head(tokens: int, goal: float, traffic: float) -> Estimate:
    return plain(tokens, 1, False, (goal,), traffic, f"{PTO_ISA[tokens]} us, pto-isa")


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
    Case("attention", ours, sdpa, inputs, 2048, compiles=False, grows=False, most_rounds=7),
    Case(
        "attention in a window", functools.partial(ours, left=WINDOW - 1), sdpa_in_window, inputs, 1024, False, True, 7
    ),
]
# The cores' rings of scores count as traffic once each, when they are first written.
ESTIMATES = [
    layer(QWEN3, (0.36, 0.49), 2.6, (4096,)),
    layer(QWEN3, (0.38, 0.57), 2.6, (4096,), "ascend910b3"),
    layer(QWEN3, (0.37, 0.44), 1.6, SHORT_SEQUENCES),
    layer(Model("Qwen3-30B-A3B", 32, 4, 128, 128), (0.36, 0.52), 2.7),
    layer(Model("Qwen3-Next", 16, 2, 256, 256), (0.5, 0.485), 3.4),
    layer(Model("DeepSeek-V2-Lite", 16, 16, 192, 128), (0.41, 0.44), 3.2),
    layer(Model("GPT-OSS", 64, 8, 64, 64, window=128), (0.185, 0.24), 1.7),
    plain(1024, 6, True, (0.08, 0.15), 6),
    plain(4096, 12, False, (0.4,), 2.2, "563 to 596 us at torch_npu's 173 to 183 TFLOPS on an A3"),
    one_head(1024, 0.065, 6),
    one_head(2048, 0.12, 16),
    one_head(4096, 0.21, 14),
    one_head(8192, 0.35, 9),
    one_head(16384, 0.4, 8.5),
    one_head(32768, 0.45, 4.5),
    decoding(32, None, 0.80),
    decoding(4, 16, 0.74),
    prefill(1024, 8192, 0.21),
]
