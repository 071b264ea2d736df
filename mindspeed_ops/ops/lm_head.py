"""The LM head and its cross entropy, without all the logits at once."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator, register_gradient
from .._samples import Samples
from ..reference import cross_entropy as reference
from ._cube import CUBE_TYPES, type_limit
from .cross_entropy import check_labels, sample_labels

KERNELS = ("linear_cross_entropy_forward", "linear_cross_entropy_backward")


def _sample(s: Samples) -> dict[str, Any]:
    weight = s.floats(1001, 40, through=lambda values: values / 4)
    return {"hidden": s.floats(2, 5, 40), "weight": weight, "labels": sample_labels(s), "chunk_size": 6}


@operator(reference.linear_cross_entropy, (*KERNELS, "gemm", "loss_scale"), _sample, CUBE_TYPES)
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    chunk_size: int = 1024,
) -> Tensor:
    """`fused_cross_entropy(hidden @ weight.T, labels)`, holding the logits of `chunk_size` tokens at a time.

    hidden is `[..., H]` and weight `[V, H]`. A weight in float32 is first rounded to the type of hidden, as autocast
    would round it.
    """
    op = "linear_cross_entropy"
    check.tensor(op, "hidden", hidden, dims="...,H")
    weight_types = [hidden.dtype] + [torch.float32] * (hidden.dtype in CUBE_TYPES)
    check.tensor(op, "weight", weight, beside=hidden, dims="V,H", dtypes=weight_types)
    check.tensor(op, "weight", weight, shape=[weight.shape[0], hidden.shape[-1]])
    check_labels(op, hidden, labels, ignore_index, reduction)
    if not isinstance(chunk_size, int):
        raise TypeError(f"{op}: chunk_size must be an integer, got {type(chunk_size).__name__}")
    if chunk_size < 1:
        raise ValueError(f"{op}: chunk_size must be above zero, got {chunk_size}")
    fits = max(weight.shape[0], weight.shape[1]) < 2**30
    if not has_kernel(
        op, hidden, limit=type_limit(hidden) or (None if fits else "the kernels take V and H below 2**30")
    ):
        return reference.linear_cross_entropy(hidden, weight, labels, ignore_index, reduction, chunk_size)
    early = torch.is_grad_enabled() and reduction != "none"
    results: tuple[Tensor, ...] = torch.ops.mindspeed_ops.linear_cross_entropy_forward(
        hidden,
        weight,
        labels,
        ignore_index,
        reduction,
        chunk_size,
        early and hidden.requires_grad,
        early and weight.requires_grad,
    )
    return results[1] if reduction == "none" else results[0]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    hidden, weight, labels, ctx.ignore_index, reduction, ctx.chunk_size, for_hidden, for_weight = inputs
    total, losses, divisor, *sums = output
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(total if reduction == "none" else losses, divisor, *sums)
    ctx.reduces, ctx.dtypes = reduction != "none", (hidden.dtype, weight.dtype)
    ctx.has_sums = ctx.reduces and (for_hidden or not hidden.requires_grad) and (for_weight or not weight.requires_grad)
    ctx.save_for_backward(divisor, *(sums if ctx.has_sums else (hidden, weight, labels)))


def _differentiate(ctx: Any, dtotal: Tensor | None, dlosses: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    if (dtotal if ctx.reduces else dlosses) is None:
        return (None,) * 8
    divisor, *saved = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:2]
    if ctx.has_sums:
        gradients = [
            torch.ops.mindspeed_ops.loss_scale(x, dtotal, divisor, t) for x, t in zip(saved, ctx.dtypes, strict=True)
        ]
    else:
        factors = (None, dtotal, divisor) if ctx.reduces else (dlosses, None, None)
        gradients = torch.ops.mindspeed_ops.linear_cross_entropy_backward(
            *saved, *factors, ctx.ignore_index, ctx.chunk_size, *wanted
        )
    return gradients[0] if wanted[0] else None, gradients[1] if wanted[1] else None, *[None] * 6


register_gradient(*KERNELS, _save, _differentiate)
