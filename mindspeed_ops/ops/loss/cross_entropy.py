"""The cross entropy of given logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import wide
from ..._core.samples import Samples
from ..._core.tensors import Tensors, floats, indices
from .reference import cross_entropy_forward
from .vocabulary import share_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# What a backward multiplies by, and divides by.
SCALARS = {"upstream divisor": floats("", (torch.float32,))}
TENSORS = Tensors(
    {
        "logits": floats("...,V"),
        "labels": indices("..."),
        "loss_weight weights": floats("..."),
        "stats": floats("2,tokens"),
        **SCALARS,
    },
    kernels=("cross_entropy_forward", "cross_entropy_backward"),
    rows=[],
)
SCALING = Tensors({"x": floats("..."), **SCALARS}, kernels=["loss_scale"], rows=["..."])
REDUCTIONS = ("mean", "sum", "none")


def sample_labels(s: Samples) -> Tensor:
    return s.indices([0, 1000, -100, -100, 7], [513, 64, 999, -100, 2])


def sample_head(s: Samples) -> dict[str, Any]:
    weight = s.floats(1001, 40, through=lambda values: values / 4)
    return {"hidden": s.floats(2, 5, 40), "weight": weight, "labels": sample_labels(s), "chunk_size": 6}


def _sample(s: Samples) -> dict[str, Any]:
    return {"logits": s.floats(2, 5, 1001), "labels": sample_labels(s)}


@operator(TENSORS.kernels, _sample)
def fused_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    process_group: str | None | ProcessGroup = None,  # noqa: RUF036
) -> Tensor:
    """Computes `F.cross_entropy` in float32, without copying or changing the logits.

    Args:
        logits: `[..., V]`, with the classes last.
        labels: `[...]`, int32 or int64.
        ignore_index: A token with this label has no loss and no gradient. With every label ignored, the mean is 0.
        reduction: `"mean"`, `"sum"` or `"none"`.
        process_group: A group, or its name, whose ranks each hold an equal, consecutive share of the classes.

    Returns:
        The float32 loss: a scalar, or `[...]` with `"none"`.
    """
    op = "fused_cross_entropy"
    call = Call(op, TENSORS, logits=logits, labels=labels)
    ignore_index = check.integer(op, "ignore_index", ignore_index)
    check.one_of(op, "reduction", reduction, REDUCTIONS)
    share = share_of(op, process_group, logits)
    results = call.choose(cross_entropy_forward)(logits, labels, None, ignore_index, reduction, *share)
    return results[1] if reduction == "none" else results[0]


@operator(
    TENSORS.kernels + SCALING.kernels,
    lambda s: _sample(s) | {"loss_weight": s.floats(2, 5, through=torch.abs)},
)
def fused_cross_entropy_loss(logits: Tensor, loss_weight: Tensor, labels: Tensor) -> Tensor:
    """Sums each token's cross entropy times its weight.

    Args:
        logits: `[..., V]`, with the classes last.
        loss_weight: `[...]`, or a scalar tensor that all tokens share. It gets a gradient if it requires one.
        labels: `[...]`, int32 or int64. A label of -100 is ignored.

    Returns:
        The sum, as a float32 scalar.
    """
    if isinstance(loss_weight, Tensor) and isinstance(labels, Tensor) and loss_weight.dim() == 0:
        # Widened first, so that its gradient is summed in float32.
        loss_weight = (wide(loss_weight) if loss_weight.is_floating_point() else loss_weight).expand(labels.shape)
    call = Call("fused_cross_entropy_loss", TENSORS, logits=logits, labels=labels, loss_weight=loss_weight)
    return call.choose(cross_entropy_forward)(logits, labels, wide(loss_weight), -100, "sum")[0]


class FusedCrossEntropyLossFunction:
    """Offers `fused_cross_entropy_loss` as `FusedCrossEntropyLossFunction.apply`, which MindSpeed code calls."""

    apply = staticmethod(fused_cross_entropy_loss)
