"""The router of a mixture of experts: a softmax, and its k largest."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator, register_gradient
from .._samples import InPlace, Samples
from ..reference import topk as reference

KERNELS = ("moe_topk_softmax_forward", "moe_topk_softmax_backward")


def _check_k(op: str, name: str, k: int, logits: Tensor) -> str | None:
    """Returns the kernels' limit, if the call is past it."""
    experts = logits.shape[1]
    if not 1 <= k <= experts:
        raise ValueError(f"{op}: {name} must be from 1 to the {experts} experts, got {k}")
    return None if experts <= 1024 and k <= 32 else "the kernels take up to 1024 experts and k up to 32"


def _sample(s: Samples) -> dict[str, Any]:
    return {
        "topk_weights": InPlace(s.floats(40, 6, dtype=torch.float32, grad=False)),
        "topk_ids": InPlace(s.indices(*[[-1] * 6] * 40)),
        "token_expert_indices": InPlace(s.indices(*[[-1] * 6] * 40)),
        "gating_output": s.floats(40, 160, grad=False),
        "renormalize": True,
    }


@operator(reference.topk_softmax, ("topk_softmax",), _sample)
def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor | None,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None:
    """vLLM's call: fills the first three, all `[T, K]`, as `moe_topk_softmax` would, and records no gradient.

    `token_expert_indices[t, k]` becomes `k * T + t`.
    """
    op = "topk_softmax"
    check.tensor(op, "topk_weights", topk_weights, dims="T,K", dtypes=[torch.float32])
    check.tensor(op, "gating_output", gating_output, beside=topk_weights, dims="T,E")
    shape = (gating_output.shape[0], topk_weights.shape[1])
    check.tensor(op, "topk_weights", topk_weights, shape=shape)
    check.tensor(op, "topk_ids", topk_ids, beside=topk_weights, shape=shape, dtypes=check.INDEX_TYPES)
    if token_expert_indices is not None:
        name = "token_expert_indices"
        check.tensor(op, name, token_expert_indices, beside=topk_weights, shape=shape, dtypes=check.INDEX_TYPES)
        if token_expert_indices.numel() >= 2**31:
            raise ValueError(f"{op}: {name} must have fewer than 2**31 elements, got shape {list(shape)}")
    if not has_kernel(op, gating_output, limit=_check_k(op, "the K of topk_weights", shape[1], gating_output)):
        return reference.topk_softmax(topk_weights, topk_ids, token_expert_indices, gating_output, renormalize)
    torch.ops.mindspeed_ops.topk_softmax(
        topk_weights, topk_ids, token_expert_indices, gating_output.detach(), renormalize
    )
    return None


@operator(reference.moe_topk_softmax, KERNELS, lambda s: {"logits": s.floats(40, 512), "k": 10})
def moe_topk_softmax(logits: Tensor, k: int, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    """Returns float32 weights and int32 ids, both `[T, k]`: the k largest of `softmax(logits)`, for logits of `[T, E]`.

    They descend, and a tie goes to the lower expert. With `renormalize`, each token's weights sum to 1.
    """
    op = "moe_topk_softmax"
    check.tensor(op, "logits", logits, dims="T,E")
    if not isinstance(k, int | torch.SymInt):
        raise TypeError(f"{op}: k must be an integer, got {type(k).__name__}")
    if not has_kernel(op, logits, limit=_check_k(op, "k", k, logits)):
        return reference.moe_topk_softmax(logits, k, renormalize)
    weights, ids = torch.ops.mindspeed_ops.moe_topk_softmax_forward(logits, k, renormalize)
    return weights, ids


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, ctx.renormalize = inputs
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(logits, *output)


def _differentiate(ctx: Any, dweights: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dweights is None:
        return None, None, None
    return torch.ops.mindspeed_ops.moe_topk_softmax_backward(dweights, *ctx.saved_tensors, ctx.renormalize), None, None


register_gradient(*KERNELS, _save, _differentiate)
