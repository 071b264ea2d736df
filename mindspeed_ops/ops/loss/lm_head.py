"""The LM head and its cross entropy, without all the logits at once."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import as_autocast_would
from ..._core.tensors import CUBE_TYPES, Tensors, factors, floats, indices
from ..gemm.gemm import GEMM
from . import head
from .cross_entropy import REDUCTIONS, SCALARS, SCALING, sample_head
from .reference import linear_cross_entropy_forward
from .vocabulary import share_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

TENSORS = Tensors(
    {
        "hidden": factors("...,H"),
        "weight": floats("V,H", like="hidden", or_float32=True),
        "labels": indices("..."),
        "dlosses": floats("..."),
        **SCALARS,
        "dlogits": floats("slabs,tokens,pitch", like="hidden"),
    },
    kernels=("linear_cross_entropy_forward", "linear_cross_entropy_backward", "linear_cross_entropy_weight_backward"),
    rows=[],
)


def _is_better_deferred(tokens: int, classes: int, width: int) -> bool:
    """Whether to keep the logits' 16-bit gradient, in place of the weight's float32 sum.

    It must take no more room, and the passes over that sum which it saves must be worth more than a launch. A
    compiled graph must serve any number of tokens, so there the choice is not made.
    """
    return not torch.compiler.is_compiling() and bool(classes * width >= 2**20 and tokens <= 2 * width)


@operator(TENSORS.kernels + GEMM + SCALING.kernels, sample_head, CUBE_TYPES)
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    chunk_size: int = 1024,
    process_group: str | None | ProcessGroup = None,  # noqa: RUF036
    *,
    logit_scale: float = 1.0,
    softcap: float = 0.0,
) -> Tensor:
    """Computes the cross entropy of an LM head, without holding all its logits.

    Args:
        hidden: `[..., H]`, bfloat16 or float16.
        weight: `[V, H]`, in the type of `hidden`, or in float32, which is first rounded as autocast would round it.
        labels: `[...]`, int32 or int64.
        ignore_index: A token with this label has no loss and no gradient. With every label ignored, the mean is 0.
        reduction: `"mean"`, `"sum"` or `"none"`.
        chunk_size: The number of tokens whose logits exist at one time.
        process_group: A group, or its name, whose ranks each hold an equal, consecutive share of the classes.
        logit_scale: A factor of the logits, finite and above zero.
        softcap: If above zero, the scaled logits `u` become `softcap * tanh(u / softcap)`.

    Returns:
        The float32 loss of `hidden @ weight.T`: a scalar, or `[...]` with `"none"`.
    """
    op = "linear_cross_entropy"
    hidden, weight = as_autocast_would(hidden, weight)
    call = Call(op, TENSORS, hidden=hidden, weight=weight, labels=labels)
    ignore_index, chunk_size = (
        check.integer(op, "ignore_index", ignore_index),
        check.count(op, "chunk_size", chunk_size),
    )
    check.one_of(op, "reduction", reduction, REDUCTIONS)
    share = share_of(op, process_group, weight)
    early = torch.is_grad_enabled() and reduction != "none"
    results = call.choose(linear_cross_entropy_forward)(
        hidden,
        weight,
        labels,
        ignore_index,
        reduction,
        chunk_size,
        early and hidden.requires_grad,
        early and weight.requires_grad,
        head.factor(op, "logit_scale", logit_scale),
        head.cap(op, "softcap", softcap),
        *share,
        defer=early and weight.requires_grad and _is_better_deferred(labels.numel(), *weight.shape),
    )
    return results[1] if reduction == "none" else results[0]
