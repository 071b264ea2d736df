"""The routers of a mixture of experts: a score for each expert, and the k largest."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import wide, widen
from ..._core.samples import InPlace, Samples
from ..._core.tensors import Tensors, floats, indices

TENSORS = Tensors(
    {"logits": floats("T,E"), "weights dweights": floats("T,K"), "ids": indices("T,K")},
    kernels=("moe_topk_softmax_forward", "moe_topk_softmax_backward"),
    rows=["T"],
)
FILLED = Tensors(
    {
        "gating_output": TENSORS.rules["logits"],
        "topk_weights": floats("T,K", (torch.float32,)),
        "topk_ids token_expert_indices": TENSORS.rules["ids"],
    },
    kernels=["topk_softmax_kernel"],
)
BIASED = Tensors(
    TENSORS.rules | {"bias": floats("E")}, kernels=("moe_biased_topk_forward", "moe_biased_topk_backward"), rows=["T"]
)
# The kernels take a score's index here.
SCORES = ("sigmoid", "softmax", "sqrtsoftplus")


def _best(ranks: Tensor, k: int) -> Tensor:
    """Unlike torch.topk, a stable sort says who wins a tie. NaN ranks as -inf."""
    return ranks.masked_fill(ranks.isnan(), -math.inf).sort(descending=True, stable=True).indices[..., :k]


def moe_topk_softmax_forward(logits: Tensor, k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    x = wide(logits)
    ids = _best(x, k)
    if renormalize:
        weights = x.gather(1, ids).masked_fill(x.isnan().any(1, keepdim=True), math.nan).softmax(1)
    else:
        weights = x.softmax(1).gather(1, ids)
    return weights, ids.int()


def topk_softmax_kernel(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor | None,
    gating_output: Tensor,
    renormalize: bool,
) -> None:
    tokens, k = topk_weights.shape
    weights, ids = moe_topk_softmax_forward(gating_output.detach(), k, renormalize)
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


def moe_biased_topk_forward(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    score: int,
    n_group: int,
    topk_group: int,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    scores = _scores(wide(logits), SCORES[score])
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


def _check_k(call: Call, name: str) -> None:
    k, experts = call.sizes["K"], call.sizes["E"]
    if not 1 <= k <= experts:
        raise ValueError(f"{call.op}: {name} must be from 1 to the {experts} experts, got {k}")


def _sample(s: Samples) -> dict[str, Any]:
    return {
        "topk_weights": InPlace(s.floats(40, 6, dtype=torch.float32, grad=False)),
        "topk_ids": InPlace(s.indices(*[[-1] * 6] * 40)),
        "token_expert_indices": InPlace(s.indices(*[[-1] * 6] * 40)),
        "gating_output": s.floats(40, 160, grad=False),
        "renormalize": True,
    }


@operator(FILLED.kernels, _sample, overwrites=("topk_weights", "topk_ids", "token_expert_indices"))
def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor | None,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None:
    """Computes `moe_topk_softmax` with vLLM's signature, which fills its first three arguments. It has no gradient.

    Those three must not share memory with each other or with `gating_output`.

    Args:
        topk_weights: Receives the weights, as float32 `[T, K]`.
        topk_ids: Receives the experts, `[T, K]`. It is int32, or int64 at the cost of a copy.
        token_expert_indices: Receives `k * T + t` at `[t, k]`. It may be `None`.
        gating_output: The router's logits, `[T, E]`.
        renormalize: Whether to scale each token's weights to sum to 1.
    """
    op = "topk_softmax"
    call = Call(
        op,
        FILLED,
        gating_output=gating_output,
        topk_weights=topk_weights,
        topk_ids=topk_ids,
        token_expert_indices=token_expert_indices,
    )
    if token_expert_indices is not None and token_expert_indices.numel() >= 2**31:
        shape = list(token_expert_indices.shape)
        raise ValueError(f"{op}: token_expert_indices must have fewer than 2**31 elements, got shape {shape}")
    _check_k(call, "the K of topk_weights")
    call.choose(topk_softmax_kernel)(topk_weights, topk_ids, token_expert_indices, gating_output, renormalize)


@operator(TENSORS.kernels, lambda s: {"logits": s.floats(40, 512), "k": 10})
def moe_topk_softmax(logits: Tensor, k: int, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    """Routes each token to the `k` experts with the highest softmax probability.

    Args:
        logits: The router's logits, `[T, E]`.
        k: The number of experts for each token.
        renormalize: Whether to scale each token's weights to sum to 1.

    Returns:
        The float32 weights and the int32 ids, both `[T, k]`, with the best first. The weights have a gradient.
    """
    op = "moe_topk_softmax"
    call = Call(op, TENSORS, logits=logits)
    call.sizes["K"] = k = check.integer(op, "k", k)
    _check_k(call, "k")
    return call.choose(moe_topk_softmax_forward)(logits, k, renormalize)


def _check_groups(call: Call, groups: int, kept: int) -> None:
    op, k, experts = call.op, call.sizes["K"], call.sizes["E"]
    if experts % groups != 0:
        raise ValueError(f"{op}: n_group must divide the {experts} experts, got {groups}")
    if kept > groups:
        raise ValueError(f"{op}: topk_group must be from 1 to the {groups} groups, got {kept}")
    if kept < groups and groups == experts:
        raise ValueError(f"{op}: n_group must leave two of the {experts} experts to each group, got {groups}")
    if k > (candidates := experts // groups * kept):
        raise ValueError(f"{op}: k must be at most the {candidates} experts of the topk_group groups, got {k}")


def _biased_sample(s: Samples) -> dict[str, Any]:
    bias = s.floats(160, dtype=torch.float32, grad=False)
    return {"logits": s.floats(40, 160), "bias": bias, "k": 6, "n_group": 8, "topk_group": 3, "scale": 2.5}


@operator(BIASED.kernels, _biased_sample)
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
    """Routes each token as DeepSeek and GLM do, by a biased score and within the best groups of experts.

    Args:
        logits: The router's logits, `[T, E]`.
        bias: `[E]` or `None`. It is added to the scores for the ranking, but not for the weights, and gets no gradient.
        k: The number of experts for each token.
        score: `"sigmoid"`, `"softmax"`, or `"sqrtsoftplus"` for DeepSeek-V4's `sqrt(softplus(x))`.
        n_group: The number of equal groups of consecutive experts.
        topk_group: How many groups are kept, ranked by the sum of their two best experts. Only their experts can be
            chosen.
        renormalize: Whether to divide each token's weights by their sum plus 1e-20.
        scale: A final factor of the weights.

    Returns:
        The float32 weights and the int32 ids, both `[T, k]`, with the best first. The weights have a gradient.
    """
    op = "moe_biased_topk"
    call = Call(op, BIASED, logits=logits, bias=bias)
    check.one_of(op, "score", score, SCORES)
    call.sizes["K"] = k = check.integer(op, "k", k)
    groups, kept = check.count(op, "n_group", n_group), check.count(op, "topk_group", topk_group)
    scale = check.number(op, "scale", scale)
    _check_k(call, "k")
    _check_groups(call, groups, kept)
    call.sizes["n_group"] = groups if kept < groups else 1
    route = call.choose(moe_biased_topk_forward)
    return route(logits, widen(bias), k, SCORES.index(score), groups, kept, renormalize, scale)
