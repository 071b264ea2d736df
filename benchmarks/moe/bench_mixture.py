from __future__ import annotations

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor

from mindspeed_ops import moe_experts


def routes(tokens: int, experts: int, choices: int) -> list[Tensor]:
    weights, ids = torch.rand(tokens, experts).topk(choices)
    return [ids, weights.bfloat16().requires_grad_()]


def ours(*tensors: Tensor) -> tuple[Tensor, ...]:
    hidden, w13, w2, ids, weights = tensors
    return (moe_experts(hidden, w13, w2, ids, weights),)


def eager(hidden: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    """The tokens are sorted once, which is faster than transformers' own loop over the experts."""
    order = ids.flatten().argsort(stable=True)
    tokens, counts = order // ids.shape[1], ids.flatten().bincount(minlength=len(w13)).tolist()
    outputs = []
    for rows, first, second in zip(hidden[tokens].split(counts), w13.unbind(), w2.unbind(), strict=True):
        gate, up = (rows @ first.T).chunk(2, dim=-1)
        outputs.append((torch.nn.functional.silu(gate) * up) @ second.T)
    return (torch.zeros_like(hidden).index_add(0, tokens, torch.cat(outputs) * weights.flatten()[order, None]),)


def inputs(tokens: int) -> list[Tensor]:
    return [*floats((tokens, 512), (16, 512, 512), (16, 512, 256)), *routes(tokens, 16, 4)]


def estimate(
    tokens: int, experts: int, choices: int, channels: int, goals: tuple[float, float], slow: bool
) -> Estimate:
    """At the least, the matrices and gate_up move once each way, and the backward writes the matrices' gradients."""
    width, rows = 2048, tokens * choices
    matrices, flops = 6 * experts * channels * width, 6 * rows * channels * width
    others = 4 * rows * channels + 4 * tokens * width
    return Estimate(
        "moe_experts",
        f"{tokens}x{width}, top-{choices} of {experts} experts of {channels}",
        ours,
        lambda: [
            *ones((tokens, width), (experts, 2 * channels, width), (experts, width, channels)),
            *routes(tokens, experts, choices),
        ],
        Work(matrices + others, goals[0], flops, most_traffic=1.35),
        Work(2 * matrices + others, goals[1], 2 * flops, most_traffic=1.35),
        slow=slow,
    )


CASES = [Case("moe_experts", ours, eager, inputs, 512, compiles=False)]
ESTIMATES = [estimate(4096, 128, 8, 768, (0.63, 0.63), slow=True), estimate(256, 32, 10, 512, (0.6, 0.6), slow=False)]
