"""The rotary embedding: of a head's first channels out of place, and of its last ones in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.dispatch import Call, InPlaceError
from ..._core.operators import operator
from ..._core.precision import parameters_for, wide
from ..._core.samples import InPlace, Samples
from ..._core.sharding import change_shards, is_sharded
from ..._core.tensors import Tensors, floats

TENSORS = Tensors(
    {"x dy": floats("B,S,H,D"), "cos_half sin_half": floats("B,S,half"), "kept": floats("B,S,H,2*half")},
    kernels=("rope_rotate", "rope_backward"),
)
APPLY_TENSORS = Tensors(
    {"x dy": floats("B,S,H,D"), "cos sin": floats("B,S,R")},
    kernels=("rotary_forward", "rotary_backward", "rotary_table_backward"),
    rows=["B", "S", "H"],
)


def rotary_forward(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    channels = cos.shape[2]
    rotary = wide(x[..., :channels])
    if interleaved:
        partners = torch.stack([-rotary[..., 1::2], rotary[..., ::2]], dim=-1).flatten(3)
    else:
        partners = torch.cat([-rotary[..., channels // 2 :], rotary[..., : channels // 2]], dim=-1)
    rotated = rotary * wide(cos)[:, :, None] + partners * wide(sin)[:, :, None]
    return torch.cat([rotated.to(x.dtype), x[..., channels:]], dim=-1)


def rope_rotate(x: Tensor, cos_half: Tensor, sin_half: Tensor, keep: bool) -> None:
    rotary = x[..., x.shape[3] - 2 * cos_half.shape[2] :]
    # A copy, since the gradients of cos and sin need these values after x has changed.
    pairs = wide(rotary).clone()
    even, odd = pairs[..., ::2], pairs[..., 1::2]
    cos, sin = wide(cos_half)[:, :, None], wide(sin_half)[:, :, None]
    rotary.copy_(torch.stack([even * cos - odd * sin, odd * cos + even * sin], dim=-1).flatten(3).to(x.dtype))


def _apply_sample(s: Samples) -> dict[str, Any]:
    return {
        "x": s.floats(2, 21, 5, 72),
        "cos": s.floats(2, 21, 48, through=torch.cos),
        "sin": s.floats(2, 21, 48, through=torch.sin),
    }


@operator(APPLY_TENSORS.kernels, _apply_sample)
def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Applies a rotary embedding to the first `R` channels of each head.

    A pair of channels `(a, b)` becomes `y[a] = x[a] * cos[a] - x[b] * sin[a]` and
    `y[b] = x[b] * cos[b] + x[a] * sin[b]`.

    Args:
        x: The queries or keys, `[B, S, H, D]`.
        cos: The cosines, `[B, S, R]` or `[1, S, R]`, with one entry for each rotated channel. `R` is even.
        sin: The sines, with the same shape.
        interleaved: Whether a pair is two adjacent channels, `(2c, 2c + 1)`. Otherwise it is `(c, c + R / 2)`.

    Returns:
        A contiguous tensor with the shape and type of `x`.
    """
    op = "apply_rotary"
    cos, sin = _for_each_batch(x, cos), _for_each_batch(x, sin)
    call = Call(op, APPLY_TENSORS, x=x, cos=cos, sin=sin)
    if cos.shape[2] % 2 != 0 or cos.shape[2] > x.shape[3]:
        raise ValueError(
            f"{op}: cos must have an even number of channels, and at most the {x.shape[3]} of x, got {cos.shape[2]}"
        )
    return call.choose(rotary_forward)(x, *parameters_for(x, cos, sin), bool(interleaved))


def _for_each_batch(x: Tensor, table: Tensor) -> Tensor:
    """Expands a table that the batch shares. What is malformed passes, for the call's check to name."""
    if not (isinstance(x, Tensor) and isinstance(table, Tensor) and x.dim() == 4 and table.dim() == 3):
        return table
    if table.shape[0] != 1 or x.shape[0] == 1:
        return table
    if table.requires_grad:
        # Its gradient is then summed over the batch before it is rounded.
        table = wide(table)
    return table.expand(x.shape[0], -1, -1)


def _sample(s: Samples) -> dict[str, Any]:
    return {
        "x": InPlace(s.floats(2, 21, 5, 72)),
        "cos_half": s.floats(2, 21, 20, through=torch.cos),
        "sin_half": s.floats(2, 21, 20, through=torch.sin),
    }


@operator(TENSORS.kernels, _sample, changes=("x",), results="Tensor(a!)")
def inplace_rope(x: Tensor, cos_half: Tensor, sin_half: Tensor) -> Tensor:
    """Applies a rotary embedding in place, to the last `2 * half` channels of each head.

    A pair of adjacent channels `(x0, x1)` becomes `(x0 * cos - x1 * sin, x1 * cos + x0 * sin)`.

    Args:
        x: The queries or keys, `[B, S, H, D]`.
        cos_half: The cosines, `[B, S, half]`, with one entry for each pair. Use `expand` on a table that the batch
            shares.
        sin_half: The sines, with the same shape.

    Returns:
        `x` itself.
    """
    op = "inplace_rope"
    call = Call(op, TENSORS, x=x, cos_half=cos_half, sin_half=sin_half)
    if 2 * cos_half.shape[2] > x.shape[3]:
        raise ValueError(
            f"{op}: cos_half must have at most half the {x.shape[3]} channels of x, got {cos_half.shape[2]}"
        )
    keep = torch.is_grad_enabled() and (cos_half.requires_grad or sin_half.requires_grad)
    is_tracked = keep or (torch.is_grad_enabled() and x.requires_grad)
    if is_tracked and not torch.compiler.is_compiling():
        _check_changeable(x)

    if is_sharded(x):
        return change_shards(inplace_rope, x, cos_half, sin_half)
    # After a custom operator's change, AOTAutograd would return a tensor apart from x. After copy_ it returns x, and
    # Inductor removes both copies where x is made inside the graph.
    rotated = x.clone() if is_tracked and torch.compiler.is_compiling() else x
    call.choose(rope_rotate)(rotated, *parameters_for(x, cos_half, sin_half), keep)
    if rotated is not x:
        x.copy_(rotated)
    return x


def _check_changeable(x: Tensor) -> None:
    """Autograd makes the same checks, in words that name neither the operator nor the argument."""
    base = x if x._base is None else x._base
    if x.requires_grad and (x.is_leaf or base.is_leaf):
        got = "a leaf that requires a gradient, or a view of one"
    elif base is not x and torch._C._autograd._get_creation_meta(x) != torch._C._autograd.CreationMeta.DEFAULT:
        got = "a view from split, chunk, unbind, a custom Function or no_grad"
    else:
        return
    raise InPlaceError(f"inplace_rope: x must be a tensor that autograd lets change in place, got {got}: pass a clone")
