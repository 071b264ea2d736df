"""The cross entropy of given logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator, register_gradient
from .._samples import Samples
from ..reference import cross_entropy as reference

KERNELS = ("cross_entropy_forward", "cross_entropy_backward")


def check_labels(op: str, x: Tensor, labels: Tensor, ignore_index: int = -100, reduction: str = "sum") -> None:
    """For x of [..., D]. What the labels hold is checked later, and only where that needs no wait for a device."""
    check.tensor(op, "labels", labels, beside=x, shape=x.shape[:-1], dtypes=check.INDEX_TYPES)
    if not isinstance(ignore_index, int):
        raise TypeError(f"{op}: ignore_index must be an integer, got {type(ignore_index).__name__}")
    check.one_of(op, "reduction", reduction, ("mean", "sum", "none"))


def sample_labels(s: Samples) -> Tensor:
    return s.indices([0, 1000, -100, -100, 7], [513, 64, 999, -100, 2])


def _sample(s: Samples) -> dict[str, Any]:
    return {"logits": s.floats(2, 5, 1001), "labels": sample_labels(s)}


@operator(reference.fused_cross_entropy, KERNELS, _sample)
def fused_cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    """As `F.cross_entropy` in float32, for logits of `[..., V]` and labels of `[...]`. The logits stay unchanged.

    With every label ignored, the mean is 0.
    """
    op = "fused_cross_entropy"
    check.tensor(op, "logits", logits, dims="...,V")
    check_labels(op, logits, labels, ignore_index, reduction)
    if not has_kernel(op, logits):
        return reference.fused_cross_entropy(logits, labels, ignore_index, reduction)
    results: tuple[Tensor, ...] = torch.ops.mindspeed_ops.cross_entropy_forward(
        logits, labels, None, ignore_index, reduction
    )
    return results[1] if reduction == "none" else results[0]


@operator(
    reference.fused_cross_entropy_loss,
    (*KERNELS, "loss_scale"),
    lambda s: _sample(s) | {"loss_weight": s.floats(2, 5, through=torch.abs)},
)
def fused_cross_entropy_loss(logits: Tensor, loss_weight: Tensor, labels: Tensor) -> Tensor:
    """The float32 sum of each token's loss times its weight. A label of -100 is ignored.

    loss_weight has the shape of labels, or no dimensions for one weight that all share.
    """
    op = "fused_cross_entropy_loss"
    check.tensor(op, "logits", logits, dims="...,V")
    check_labels(op, logits, labels)
    check.tensor(op, "loss_weight", loss_weight, beside=logits)
    if loss_weight.dim() > 0:
        check.tensor(op, "loss_weight", loss_weight, shape=labels.shape)
    if not has_kernel(op, logits, loss_weight):
        return reference.fused_cross_entropy_loss(logits, loss_weight, labels)
    weights = loss_weight.float().expand(labels.shape)
    total: Tensor = torch.ops.mindspeed_ops.cross_entropy_forward(logits, labels, weights, -100, "sum")[0]
    return total


class FusedCrossEntropyLossFunction:
    """The name under which MindSpeed code calls `fused_cross_entropy_loss`."""

    apply = staticmethod(fused_cross_entropy_loss)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, labels, weights, ctx.ignore_index, ctx.reduction = inputs
    total, losses, divisor, stats = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(total if ctx.reduction == "none" else losses, divisor, stats)
    ctx.save_for_backward(logits, labels, weights, None if weights is None else losses, divisor, stats)


def _differentiate(ctx: Any, dtotal: Tensor | None, dlosses: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    logits, labels, weights, losses, divisor, stats = ctx.saved_tensors
    dlogits = dweights = None
    factors = (dlosses, None, None) if ctx.reduction == "none" else (weights, dtotal, divisor)
    if (dlosses if ctx.reduction == "none" else dtotal) is not None:
        if ctx.needs_input_grad[0]:
            dlogits = torch.ops.mindspeed_ops.cross_entropy_backward(logits, labels, stats, *factors, ctx.ignore_index)
        if ctx.needs_input_grad[2]:
            dweights = torch.ops.mindspeed_ops.loss_scale(losses, dtotal, divisor, torch.float32)
    return dlogits, None, dweights, None, None


register_gradient(*KERNELS, _save, _differentiate)
