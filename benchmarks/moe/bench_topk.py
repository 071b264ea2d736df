from __future__ import annotations

import torch
from case import Case, Estimate, Work, ones
from torch import Tensor

from mindspeed_ops import moe_biased_topk, moe_topk_softmax, topk_softmax

EXPERTS, K, TOKENS = 512, 10, 16384


def eager_router(logits: Tensor) -> tuple[Tensor, ...]:
    """As transformers' Qwen3-Next router computes it."""
    weights, ids = torch.softmax(logits, dim=-1, dtype=torch.float32).topk(K, dim=-1)
    return weights / weights.sum(dim=-1, keepdim=True), ids


def router(logits: Tensor) -> tuple[Tensor, ...]:
    return moe_topk_softmax(logits, K, renormalize=True)


def eager_vllm_router(logits: Tensor) -> tuple[Tensor, ...]:
    return torch.softmax(logits, dim=-1, dtype=torch.float32).topk(K, dim=-1)


def vllm_router(logits: Tensor) -> tuple[Tensor, ...]:
    weights, ids, positions = (
        logits.new_empty(len(logits), K, dtype=t) for t in (torch.float32, torch.int32, torch.int32)
    )
    topk_softmax(weights, ids, positions, logits)
    return weights, ids


def untied_logits(tokens: int, grad: bool) -> list[Tensor]:
    """Each row shuffles the same distinct values, since torch.topk breaks a tie in no stated way."""
    magnitudes = torch.arange(0x3F00, 0x3F00 + EXPERTS // 2, dtype=torch.int16).view(torch.bfloat16)
    return [torch.cat([magnitudes, -magnitudes])[torch.rand(tokens, EXPERTS).argsort()].requires_grad_(grad)]


def eager_biased_router(logits: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """DeepSeek-V3's: 8 of 256 experts, from 4 of 8 groups."""
    scores = logits.sigmoid()
    ranks = (scores + bias).unflatten(1, (8, -1))
    worst = ranks.topk(2).values.sum(2).topk(4, largest=False).indices
    ids = ranks.scatter(1, worst[..., None].expand(-1, -1, 32), -torch.inf).flatten(1).topk(8).indices
    weights = scores.gather(1, ids)
    return 2.5 * weights / (weights.sum(1, keepdim=True) + 1e-20), ids


def biased_router(logits: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return moe_biased_topk(logits, bias, 8, n_group=8, topk_group=4, scale=2.5)


def biased_inputs(tokens: int) -> list[Tensor]:
    return [torch.randn(tokens, 256, requires_grad=True), 0.1 * torch.randn(256)]


LOGITS, CHOSEN = 2 * TOKENS * EXPERTS, 4 * TOKENS * K
CASES = [
    Case("top-k", vllm_router, eager_vllm_router, lambda rows: untied_logits(rows, False), rows=4096),
    Case("top-k, training", router, eager_router, lambda rows: untied_logits(rows, True), rows=4096),
    Case("biased top-k", biased_router, eager_biased_router, biased_inputs, rows=4096),
]
# The sort, and the scalar unit's scatter, bind long before memory does. The forwards' shares stand for 80 us.
ESTIMATES = [
    Estimate(name, f"{K} of {TOKENS}x{EXPERTS}", function, lambda: ones((TOKENS, EXPERTS)), forward, backward)
    for name, function, forward, backward in [
        ("top-k", vllm_router, Work(LOGITS + 3 * CHOSEN, 0.156), None),
        ("top-k, training", router, Work(LOGITS + 2 * CHOSEN, 0.151), Work(LOGITS + 3 * CHOSEN, 0.10)),
    ]
]
ESTIMATES.append(
    Estimate(
        "biased top-k",
        "8 of 4096x256, in 4 of 8 groups",
        biased_router,
        lambda: biased_inputs(4096),
        Work(4 * 4096 * (256 + 2 * 8), 0.085),
        Work(4 * 4096 * (2 * 256 + 3 * 8), 0.17),
    )
)
