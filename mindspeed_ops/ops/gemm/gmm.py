"""MindSpeed's forms of the grouped matrix product, whose weights are `[G, K, N]`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call, with_reference
from ..._core.indices import entries
from ..._core.opaque import opaque
from ..._core.operators import operator
from ..._core.precision import as_autocast_would, beside, wide
from ..._core.samples import InPlace, Samples
from ..._core.tensors import CUBE_TYPES, Tensors, factors, floats, indices
from .main_grad import into_main_grad

_RULES = {
    "x": factors("M,K"),
    "weight": floats("G,K,N", like="x", or_float32=True),
    "bias": floats("G,N"),
    "dy": factors("M,N", like="x"),
    "group_list grouplist": indices("G"),
    "grad": floats("G,K,N", (torch.float32,)),
}
TENSORS = Tensors(_RULES)
# The cube writes the gradient of the bias, in the type of its factors or in float32.
PRODUCT = Tensors(
    _RULES | {"bias": floats("G,N", like="x", or_float32=True)}, kernels=("npu_gmm_forward", "npu_gmm_backward")
).kernels
ADD = Tensors(_RULES, kernels=["npu_groupmatmul_add"]).kernels
# Megatron keeps the gradient in the shape of its parameter.
FLAT = Tensors(_RULES | {"grad": floats("...", (torch.float32,))})


def _split(rows: Tensor, groups: Tensor, totals: bool, subject: str) -> Sequence[Tensor]:
    """Each group's rows, and then those that are left."""
    counts, done = [], 0
    for entry in entries(groups):
        counts.append(entry - done if totals else entry)
        if not 0 <= counts[-1] <= len(rows) - done:
            rule = "running totals, which do not decrease" if totals else "counts, none negative"
            raise ValueError(
                f"{subject} must hold {rule}, of at most the {len(rows)} rows of x, got {entry} after {done} rows"
            )
        done += counts[-1]
    return rows.split_with_sizes([*counts, len(rows) - done])


@opaque(lambda x, weight, **_: x.new_empty(x.shape[0], weight.shape[2]))
def npu_gmm_forward(x: Tensor, weight: Tensor, bias: Tensor | None, group_list: Tensor, running_totals: bool) -> Tensor:
    *parts, rest = _split(wide(x), group_list, running_totals, f"npu_gmm{'' if running_totals else '_v2'}: group_list")
    if not parts:
        # A rank with no experts still runs its backward.
        return (rest[:, :0] @ weight.flatten(0, 1).to(rest.dtype) + (0 if bias is None else bias.sum(0))).to(x.dtype)
    products = [part @ matrix.to(part.dtype) for part, matrix in zip(parts, weight.unbind(), strict=True)]
    if bias is not None:
        products = [product + row for product, row in zip(products, bias.unbind(), strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), weight.shape[2])]).to(x.dtype)


@opaque(lambda x, dy, groups, **_: wide(x).new_empty(groups.shape[0], x.shape[1], dy.shape[1]))
def _group_gradients(x: Tensor, dy: Tensor, groups: Tensor, totals: bool) -> Tensor:
    parts = (_split(wide(rows), groups, totals, "npu_groupmatmul_add_fp32: grouplist") for rows in (x, dy))
    return torch.stack([inputs.t() @ upstream for inputs, upstream in zip(*parts, strict=True)])[:-1]


@torch.no_grad()
def npu_groupmatmul_add(x: Tensor, dy: Tensor, grouplist: Tensor, grad: Tensor, running_totals: bool) -> None:
    grad.add_(_group_gradients(x, dy, grouplist, running_totals))


def _add_products(x: Tensor, dy: Tensor, grouplist: Tensor, grad: Tensor, totals: bool) -> None:
    op = "npu_groupmatmul_add_fp32"
    call = Call(op, FLAT, x=x, dy=dy, grouplist=grouplist, grad=grad)
    shape = [call.sizes[name] for name in "GKN"]
    if list(grad.shape) != shape:
        if grad.numel() != math.prod(shape) or grad.dim() == 3 or not grad.is_contiguous():
            expected = f"have shape {shape}, or be contiguous and view as that"
            raise ValueError(f"{op}: grad must {expected}, got {list(grad.shape)} with strides {list(grad.stride())}")
        grad = grad.view(shape)
    call.choose(npu_groupmatmul_add)(x, dy, grouplist, grad, totals)


_add_products_by_reference = with_reference(_add_products)


def _add_sample(s: Samples) -> dict[str, Any]:
    return {
        "x": s.floats(160, 40, grad=False),
        "dy": s.floats(160, 50, grad=False),
        "grouplist": s.indices(130, 130, 131, 151),
        "grad": InPlace(s.floats(4, 40, 50, dtype=torch.float32, grad=False)),
    }


@operator(ADD, _add_sample, CUBE_TYPES, overwrites=("grad",))
def npu_groupmatmul_add_fp32(x: Tensor, dy: Tensor, grouplist: Tensor, grad: Tensor) -> None:
    """Accumulates the weight gradient of `npu_gmm` in place: `grad[g] += x[rows].T @ dy[rows]`.

    Args:
        x: The input, `[M, K]`.
        dy: The gradient of the output, `[M, N]`.
        grouplist: The cumulative numbers of rows, `[G]`.
        grad: The float32 accumulator. It is `[G, K, N]`, or contiguous with as many elements and another rank.
    """
    _add_products(x, dy, grouplist, grad, True)


def _groups(op: str, x: Tensor, weight: Tensor, group_list: object) -> Tensor:
    if isinstance(group_list, Tensor):
        return group_list
    check.rank(op, "x", x, ["M,K"])
    check.rank(op, "weight", weight, ["G,K,N"])
    if isinstance(group_list, (list, tuple)):
        listed = [check.integer(op, "each of group_list", entry) for entry in group_list]
    elif group_list is None and weight.shape[0] == 1:
        listed = [x.shape[0]]
    else:
        raise TypeError(f"{op}: group_list must be a tensor or a list, got {type(group_list).__name__}")
    return torch.tensor(listed, dtype=torch.int64, device=x.device)


def _gmm(
    op: str, x: Tensor, weight: Tensor, bias: Tensor | None, group_list: object, kind: int, fuses: bool, owner: Any
) -> Tensor:
    x, weight = as_autocast_would(x, weight)
    groups, totals = _groups(op, x, weight, group_list), op == "npu_gmm"
    call = Call(op, TENSORS, x=x, weight=weight, bias=bias, group_list=groups)
    check.unsupported(op, {"group_type": kind}, {"group_type": 0})
    if fuses and not isinstance(owner, Tensor):
        raise TypeError(f"{op}: with gemm_fusion, original_weight must be a tensor, got {type(owner).__name__}")
    matrices = weight.detach() if fuses else weight
    offsets = None if bias is None else beside(x, bias)[0]
    y = call.choose(npu_gmm_forward)(x, matrices.to(x.dtype), offsets, groups, totals)
    if not fuses:
        return y
    add = _add_products if call.has_kernel(stacklevel=5) else _add_products_by_reference
    return into_main_grad(y, x, weight, groups, owner, functools.partial(add, totals=totals))


def _sample(s: Samples, *groups: int) -> dict[str, Any]:
    bias = s.floats(4, 50, dtype=torch.float32, grad=False)
    return {"x": s.floats(160, 40), "weight": s.floats(4, 40, 50), "bias": bias, "group_list": s.indices(*groups)}


@operator(PRODUCT, lambda s: _sample(s, 130, 130, 131, 151), CUBE_TYPES)
def npu_gmm(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    group_type: int = 0,
    gemm_fusion: bool = False,
    original_weight: Tensor | None = None,
) -> Tensor:
    """Computes `x[rows] @ weight[g] + bias[g]` for each group, with MindSpeed's arguments. It has gradients.

    Args:
        x: The rows, `[M, K]`, sorted by group.
        weight: `[G, K, N]`. A float32 weight is first rounded to the type of `x`.
        bias: An optional bias, `[G, N]`, which is added before the result is rounded.
        group_list: The cumulative numbers of rows, `[G]`, or `None` for a single group. A list is accepted too, except
            by `torch.ops`, and costs a copy to the device.
        group_type: Must be 0.
        gemm_fusion: Whether the backward adds the weight's gradient to `original_weight.main_grad`, in float32.
        original_weight: The parameter for `gemm_fusion`. If it has `grad_added_to_main_grad`, that flag is set, and
            `weight` gets a gradient of zeros so that Megatron's hook runs. Otherwise `weight` gets no gradient.

    Returns:
        `[M, N]`, with zeros in the rows past the last group.
    """
    return _gmm("npu_gmm", x, weight, bias, group_list, group_type, gemm_fusion, original_weight)


@operator(PRODUCT, lambda s: _sample(s, 130, 0, 1, 20), CUBE_TYPES)
def npu_gmm_v2(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    group_list: Tensor | Sequence[int] | None = None,
    group_type: int = 0,
    gemm_fusion: bool = False,
    original_weight: Tensor | None = None,
) -> Tensor:
    """The same as `npu_gmm`, except that `group_list` holds the number of rows in each group."""
    return _gmm("npu_gmm_v2", x, weight, bias, group_list, group_type, gemm_fusion, original_weight)
