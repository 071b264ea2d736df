"""The routers in plain PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..._core.precision import wide


def _best(ranks: Tensor, k: int) -> Tensor:
    """Unlike torch.topk, a stable sort says who wins a tie. NaN ranks as -inf."""
    return ranks.masked_fill(ranks.isnan(), -math.inf).sort(descending=True, stable=True).indices[..., :k]


def moe_topk_softmax(logits: Tensor, k: int, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    x = wide(logits)
    ids = _best(x, k)
    if renormalize:
        weights = x.gather(1, ids).masked_fill(x.isnan().any(1, keepdim=True), math.nan).softmax(1)
    else:
        weights = x.softmax(1).gather(1, ids)
    return weights, ids.int()


def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor | None,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None:
    tokens, k = topk_weights.shape
    weights, ids = moe_topk_softmax(gating_output.detach(), k, renormalize)
    topk_weights.copy_(weights)
    topk_ids.copy_(ids)
    if token_expert_indices is not None:
        token_expert_indices.copy_(torch.arange(k * tokens, device=ids.device).view(k, tokens).T)


def _scores(x: Tensor, score: str) -> Tensor:
    if score == "softmax":
        return x.softmax(1)
    if score == "sigmoid":
        return x.sigmoid()
    # Far below zero the softplus is exp(x). It would underflow there, and its root's gradient would be NaN.
    is_low = x < -40
    roots = torch.nn.functional.softplus(x.masked_fill(is_low, 0), threshold=40).sqrt()
    return torch.where(is_low, (x.masked_fill(~is_low, 0) / 2).exp(), roots)


def moe_biased_topk(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    score: str = "sigmoid",
    n_group: int = 1,
    topk_group: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    scores = _scores(wide(logits), score)
    ranks = (scores if bias is None else scores + bias).detach()
    if topk_group < n_group:
        size = ranks.shape[1] // n_group
        members = ranks.masked_fill(ranks.isnan(), -math.inf).unflatten(1, (n_group, size))
        groups = _best(members.topk(2).values.sum(2), topk_group).sort().values
        candidates = (groups[..., None] * size + torch.arange(size, device=ranks.device)).flatten(1)
        ids = candidates.gather(1, _best(ranks.gather(1, candidates), k))
    else:
        ids = _best(ranks, k)
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * scale, ids.int()
