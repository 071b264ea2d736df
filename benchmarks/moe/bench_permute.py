from __future__ import annotations

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor

from mindspeed_ops import npu_moe_token_permute, npu_moe_token_unpermute

TOKENS, EXPERTS, K, HIDDEN = 4096, 512, 10, 2048


def choices(tokens: int) -> Tensor:
    return torch.rand(tokens, EXPERTS).topk(K).indices


def permute(tokens: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    return npu_moe_token_permute(tokens, ids)[:1]


def eager_permute(tokens: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    """As Megatron computes it."""
    return (tokens.index_select(0, ids.flatten().argsort(stable=True) // K),)


def unpermute(permuted: Tensor, probs: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    return (npu_moe_token_unpermute(permuted, rows, probs),)


def eager_unpermute(permuted: Tensor, probs: Tensor, rows: Tensor) -> tuple[Tensor, ...]:
    return ((permuted.index_select(0, rows).view(-1, K, HIDDEN) * probs[..., None]).sum(1),)


def rows_of(tokens: int) -> Tensor:
    return torch.randperm(tokens * K, dtype=torch.int32)


CASES = [
    Case("permute", permute, eager_permute, lambda rows: [*floats((rows, HIDDEN)), choices(rows)], rows=256),
    Case(
        "unpermute",
        unpermute,
        eager_unpermute,
        lambda rows: [*floats((rows * K, HIDDEN), (rows, K)), rows_of(rows)],
        rows=256,
    ),
]
PLAIN, PERMUTED, SHAPE = 2 * TOKENS * HIDDEN, 2 * TOKENS * K * HIDDEN, f"{TOKENS}x{HIDDEN}, top-{K} of {EXPERTS}"
ESTIMATES = [
    Estimate(
        "permute",
        SHAPE,
        permute,
        lambda: [*ones((TOKENS, HIDDEN)), choices(TOKENS)],
        # Each core also reads every core's counts, from the L2 cache.
        Work(PLAIN + PERMUTED, 0.8, most_traffic=1.08),
        Work(PLAIN + PERMUTED, 0.8),
    ),
    Estimate(
        "unpermute",
        SHAPE,
        unpermute,
        lambda: [*ones((TOKENS * K, HIDDEN), (TOKENS, K)), rows_of(TOKENS)],
        Work(PLAIN + PERMUTED, 0.8),
        Work(PLAIN + 2 * PERMUTED, 0.8),
    ),
]
