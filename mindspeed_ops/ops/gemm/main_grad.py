"""Megatron's fused accumulation, where a weight's gradient goes straight into its float32 `main_grad`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Takes x, dy, the groups and the gradient that it adds to.
Adder = Callable[[Tensor, Tensor, Tensor, Tensor], None]


class _IntoMainGrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, groups: Tensor, owner: list[Any], add: Adder) -> Tensor:
        ctx.save_for_backward(x, groups)
        # Otherwise the result would be a view that the caller may not change in place.
        ctx.mark_dirty(y)
        ctx.owner, ctx.add, ctx.shape, ctx.dtype = owner[0], add, weight.shape, weight.dtype
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, groups), owner, placeholder = ctx.saved_tensors, ctx.owner, None
        if (main_grad := getattr(owner, "main_grad", None)) is not None:
            ctx.add(x, dy, groups, main_grad)
            if hasattr(owner, "grad_added_to_main_grad"):
                owner.grad_added_to_main_grad = True
                # Megatron's hook starts the all-reduce, and runs only for a weight that gets a gradient.
                placeholder = dy.new_zeros((), dtype=ctx.dtype).expand(ctx.shape)
        elif ctx.needs_input_grad[2]:
            raise ValueError("npu_gmm: with gemm_fusion, original_weight must have a main_grad, and it has none")
        return dy, None, placeholder, None, None, None


def into_main_grad(y: Tensor, x: Tensor, weight: Tensor, groups: Tensor, owner: Tensor, add: Adder) -> Tensor:
    """Returns y, which was computed from a detached weight, with a backward that adds to `owner.main_grad`."""
    # The list hides the owner from autograd: its attributes matter here, and not its values.
    return _IntoMainGrad.apply(y, x.detach(), weight, groups, [owner], add)  # type: ignore[no-any-return]
