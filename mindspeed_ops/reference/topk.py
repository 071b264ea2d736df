"""The router's top-k softmax in plain PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._precision import wide


def moe_topk_softmax(logits: Tensor, k: int, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    x = wide(logits)
    # Unlike torch.topk, a stable sort says who wins a tie.
    ids = x.masked_fill(x.isnan(), -math.inf).sort(descending=True, stable=True).indices[:, :k]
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
