"""The experts of a few tokens, for decoding. None has a gradient: a backward through its result raises."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.dispatch import Call
from ..._core.indices import blocks_at, refuse, within
from ..._core.operators import operator
from ..._core.precision import beside, wide
from ..._core.samples import Samples
from ..._core.tensors import Tensors, any_type, floats, indices

PRODUCTS = Tensors(
    {
        "hidden": floats("T,H"),
        "act": floats("T,K,I"),
        "expert_out": floats("T,K,H"),
        "w13": floats("E,rows,H"),
        "w2": floats("E,H,I"),
        "expert_ids": indices("T,K"),
        "weights": floats("T,K"),
    },
    kernels=("moe_w13_kernel", "moe_w2_reduce_kernel", "moe_exact_reduce_kernel"),
    rows=["T"],
)
GATHER = Tensors(
    {"w13": any_type("E,rows13,cols13"), "w2": any_type("E,rows2,cols2"), "expert_ids": indices("...")},
    kernels=["moe_weight_gather_kernel"],
)


def _check_ids(op: str, ids: Tensor, experts: int) -> None:
    refuse((ids < -1) | (ids >= experts), ids, f"{op}: expert_ids must be -1 or name one of the {experts} experts")


def _products(op: str, x: Tensor, matrices: Tensor, ids: Tensor) -> Tensor:
    """`matrices[ids[t, k]] @ x[t, k]`. It is no matmul, which autocast would narrow."""
    _check_ids(op, ids, matrices.shape[0])
    return (blocks_at(matrices, ids) * wide(x)[:, :, None]).sum(-1)


def moe_w13_kernel(hidden: Tensor, w13: Tensor, expert_ids: Tensor) -> Tensor:
    products = _products("moe_w13", hidden[:, None], w13, expert_ids)
    return torch.where(within(expert_ids, w13.shape[0])[..., None], products, 0).to(hidden.dtype)


def moe_w2_reduce_kernel(act: Tensor, w2: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    products = _products("moe_w2_reduce", act, w2, expert_ids) * weights[..., None]
    return torch.where(within(expert_ids, w2.shape[0])[..., None], products, 0).sum(1).to(act.dtype)


def moe_weight_gather_kernel(w13: Tensor, w2: Tensor, expert_ids: Tensor) -> tuple[Tensor, Tensor]:
    _check_ids("moe_weight_gather", expert_ids, w13.shape[0])
    return blocks_at(w13, expert_ids), blocks_at(w2, expert_ids)


def moe_exact_reduce_kernel(expert_out: Tensor, weights: Tensor) -> Tensor:
    products = wide(expert_out) * weights[..., None]
    total = products.new_zeros(products.shape[0], products.shape[2])
    for product in products.unbind(1):
        total = total + product
    return total.to(expert_out.dtype)


def _sample(s: Samples, *names: str) -> dict[str, Any]:
    """Two tokens of width 300, each with three of five experts of width 36."""
    shapes = {
        "hidden": (2, 300),
        "w13": (5, 72, 300),
        "act": (2, 3, 36),
        "w2": (5, 300, 36),
        "expert_out": (2, 3, 300),
        "weights": (2, 3),
    }
    return {
        name: s.indices([4, 0, 2], [1, -1, 4]) if name == "expert_ids" else s.floats(*shapes[name], grad=False)
        for name in names
    }


def _for_matrices(x: Tensor, matrices: Tensor) -> Tensor:
    """x in a type that the kernel takes beside these matrices, which are too large to convert."""
    return x if matrices.dtype in (x.dtype, torch.float32) else wide(x)


@operator(["moe_w13_kernel"], lambda s: _sample(s, "hidden", "w13", "expert_ids"))
def moe_w13(hidden: Tensor, w13: Tensor, expert_ids: Tensor) -> Tensor:
    """Applies the first projection of each token's experts: `w13[expert_ids[t, k]] @ hidden[t]`. It has no gradient.

    Args:
        hidden: The tokens, `[T, H]`.
        w13: The gate and up projections, `[E, 2 * I, H]`.
        expert_ids: `[T, K]`. An id of -1 gives zeros.

    Returns:
        `[T, K, 2 * I]`, in the type of `hidden`.
    """
    call = Call("moe_w13", PRODUCTS, hidden=hidden, w13=w13, expert_ids=expert_ids)
    return call.choose(moe_w13_kernel)(_for_matrices(hidden, w13), w13, expert_ids).to(hidden.dtype)


@operator(["moe_w2_reduce_kernel"], lambda s: _sample(s, "act", "w2", "expert_ids", "weights"))
def moe_w2_reduce(act: Tensor, w2: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """Applies the second projection of each token's experts, and sums the weighted results. It has no gradient.

    Args:
        act: The activations, `[T, K, I]`.
        w2: The down projections, `[E, H, I]`.
        expert_ids: `[T, K]`. An id of -1 adds nothing, whatever its weight and activation hold.
        weights: The router's weights, `[T, K]`.

    Returns:
        `sum(weights[t, k] * w2[expert_ids[t, k]] @ act[t, k] for k)`, as `[T, H]` in the type of `act`.
    """
    call = Call("moe_w2_reduce", PRODUCTS, act=act, w2=w2, expert_ids=expert_ids, weights=weights)
    x = _for_matrices(act, w2)
    return call.choose(moe_w2_reduce_kernel)(x, w2, expert_ids, *beside(x, weights)).to(act.dtype)


@operator(["moe_weight_gather_kernel"], lambda s: _sample(s, "w13", "w2", "expert_ids"))
def moe_weight_gather(w13: Tensor, w2: Tensor, expert_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `(w13[expert_ids], w2[expert_ids])`, for any types and any shape of ids. An id of -1 gives zeros."""
    call = Call("moe_weight_gather", GATHER, w13=w13, w2=w2, expert_ids=expert_ids)
    return call.choose(moe_weight_gather_kernel)(w13, w2, expert_ids)


@operator(["moe_exact_reduce_kernel"], lambda s: _sample(s, "expert_out", "weights"))
def moe_exact_reduce(expert_out: Tensor, weights: Tensor) -> Tensor:
    """Sums the experts' weighted outputs in a fixed order. It has no gradient.

    Each product is rounded to float32, the products are added to zero in the order of `k` without a fused multiply-add,
    and the sum is rounded once. The result has the same bits as that loop in PyTorch.

    Args:
        expert_out: `[T, K, H]`.
        weights: `[T, K]`.

    Returns:
        `[T, H]`, in the type of `expert_out`.
    """
    call = Call("moe_exact_reduce", PRODUCTS, expert_out=expert_out, weights=weights)
    return call.choose(moe_exact_reduce_kernel)(expert_out, *beside(expert_out, weights))
