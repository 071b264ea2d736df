"""The rotary embedding of a head's last channels, in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator
from .._samples import InPlace, Samples
from ..reference import rotary as reference
from ._widen import parameters_for


def _sample(s: Samples) -> dict[str, Any]:
    return {
        "x": InPlace(s.floats(2, 21, 5, 72)),
        "cos_half": s.floats(2, 21, 20, through=torch.cos),
        "sin_half": s.floats(2, 21, 20, through=torch.sin),
    }


@operator(reference.inplace_rope, ("rope_rotate", "rope_backward"), _sample)
def inplace_rope(x: Tensor, cos_half: Tensor, sin_half: Tensor) -> Tensor:
    """Rotates adjacent pairs of the last `2 * half` channels of x `[B, S, H, D]` in place, and returns x.

    cos_half and sin_half are `[B, S, half]`. If either requires a gradient, a copy of those channels is saved.
    """
    op = "inplace_rope"
    check.tensor(op, "x", x, dims="B,S,H,D")
    check.tensor(op, "cos_half", cos_half, beside=x, dims="B,S,half")
    half = cos_half.shape[2]
    check.tensor(op, "cos_half", cos_half, shape=[*x.shape[:2], half])
    check.tensor(op, "sin_half", sin_half, beside=x, shape=cos_half.shape)
    if 2 * half > x.shape[3]:
        raise ValueError(f"{op}: cos_half must have at most half the {x.shape[3]} channels of x, got {half}")

    fits = half <= 1024 and x.shape[3] < 2**30
    limit = None if fits else "the kernels take up to 1024 pairs, in a head of fewer than 2**30 channels"
    if not has_kernel(op, x, cos_half, sin_half, limit=limit):
        return reference.inplace_rope(x, cos_half, sin_half)
    cos, sin = parameters_for(x, cos_half, sin_half)
    # Turning the result back would not give the input: it has been rounded, and cos² + sin² may be anything.
    keep = cos_half.requires_grad or sin_half.requires_grad
    if not (torch.is_grad_enabled() and (keep or x.requires_grad)):
        torch.ops.mindspeed_ops.rope_rotate(x, cos, sin)
    elif torch.compiler.is_compiling():
        # AOTAutograd would take a Function's change to an input of the graph as made under no_grad, and drop its
        # gradient. Inductor removes both copies where x is made inside the graph.
        x.copy_(_Rotation.apply(x, cos, sin, keep, False))
    else:
        _check_changeable(x)
        _Rotation.apply(x, cos, sin, keep, True)
    return x


class _Rotation(torch.autograd.Function):
    """torch.library.register_autograd refuses an operator that changes an argument."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, keep: bool, in_place: bool) -> Tensor:
        if in_place:
            ctx.mark_dirty(x)
        else:
            x = x.clone()
        kept = torch.ops.mindspeed_ops.rope_rotate(x, cos, sin, keep)
        ctx.save_for_backward(cos, sin, kept if keep else None)
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, kept = ctx.saved_tensors
        dx, dcos, dsin = torch.ops.mindspeed_ops.rope_backward(dy, cos, sin, kept)
        return dx, *((None, None) if kept is None else (dcos, dsin)), None, None


def _check_changeable(x: Tensor) -> None:
    """Autograd makes the same checks, but only after the kernel has written."""
    base = x if x._base is None else x._base
    if x.requires_grad and (x.is_leaf or base.is_leaf):
        got = "a leaf that requires a gradient, or a view of one"
    elif base is not x and torch._C._autograd._get_creation_meta(x) != torch._C._autograd.CreationMeta.DEFAULT:
        got = "a view from split, chunk, unbind, a custom Function or no_grad"
    else:
        return
    raise RuntimeError(f"inplace_rope: x must be a tensor that autograd lets change in place, got {got}: pass a clone")
