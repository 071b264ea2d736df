"""MindSpeed's forms of the grouped matrix product, whose weights are `[G, K, N]`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.cube import as_autocast_would
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.samples import InPlace, Samples
from ..._core.tensors import CUBE_TYPES, Tensors, factors, floats, indices
from ..._core.widen import beside
from . import gmm_reference as reference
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


def _add_products(x: Tensor, dy: Tensor, grouplist: Tensor, grad: Tensor, totals: bool) -> None:
    op = "npu_groupmatmul_add_fp32"
    call = Call(op, FLAT, x=x, dy=dy, grouplist=grouplist, grad=grad)
    shape = [call.sizes[name] for name in "GKN"]
    if list(grad.shape) != shape:
        if grad.numel() != math.prod(shape) or grad.dim() == 3 or not grad.is_contiguous():
            expected = f"have shape {shape}, or be contiguous and view as that"
            raise ValueError(f"{op}: grad must {expected}, got {list(grad.shape)} with strides {list(grad.stride())}")
        grad = grad.view(shape)
    if not call.has_kernel():
        return reference.add_group_products(x, dy, grouplist, grad, totals)
    torch.ops.mindspeed_ops.npu_groupmatmul_add(x, dy, grouplist, grad, totals)


def _add_sample(s: Samples) -> dict[str, Any]:
    return {
        "x": s.floats(160, 40, grad=False),
        "dy": s.floats(160, 50, grad=False),
        "grouplist": s.indices(130, 130, 131, 151),
        "grad": InPlace(s.floats(4, 40, 50, dtype=torch.float32, grad=False)),
    }


@operator(reference.npu_groupmatmul_add_fp32, ADD, _add_sample, CUBE_TYPES, overwrites=("grad",))
def npu_groupmatmul_add_fp32(x: Tensor, dy: Tensor, grouplist: Tensor, grad: Tensor) -> None:
    """`grad[g] += x[rows].T @ dy[rows]` for each group's rows, in place. `grouplist` holds running totals.

    x is `[M, K]` and dy `[M, N]`. grad is float32, and views as `[G, K, N]`.
    """
    _add_products(x, dy, grouplist, grad, True)


def _groups(op: str, x: Tensor, weight: Tensor, group_list: object) -> Tensor:
    if isinstance(group_list, Tensor):
        return group_list
    check.rank(op, "x", x, ["M,K"])
    check.rank(op, "weight", weight, ["G,K,N"])
    if isinstance(group_list, (list, tuple)):
        return reference.groups_as_tensor([check.integer(op, "each of group_list", entry) for entry in group_list], x)
    if group_list is not None or weight.shape[0] != 1:
        raise TypeError(f"{op}: group_list must be a tensor or a list, got {type(group_list).__name__}")
    return reference.groups_as_tensor(None, x)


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
    if call.has_kernel():
        offsets = None if bias is None else beside(x, bias)[0]
        y: Tensor = torch.ops.mindspeed_ops.npu_gmm_forward(x, matrices.to(x.dtype), offsets, groups, totals)
    else:
        y = reference.group_products(x, matrices, bias, groups, totals)
    return into_main_grad(y, x, weight, groups, owner, functools.partial(_add_products, totals=totals)) if fuses else y


def _sample(s: Samples, *groups: int) -> dict[str, Any]:
    bias = s.floats(4, 50, dtype=torch.float32, grad=False)
    return {"x": s.floats(160, 40), "weight": s.floats(4, 40, 50), "bias": bias, "group_list": s.indices(*groups)}


@operator(reference.npu_gmm, PRODUCT, lambda s: _sample(s, 130, 130, 131, 151), CUBE_TYPES)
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
    """Returns `x[rows] @ weight[g] + bias[g]` for each group's rows of x `[M, K]`, and zero past the last group.

    `group_list` holds running totals. With `gemm_fusion`, the backward adds the weight's gradient to
    `original_weight.main_grad`, and sets its `grad_added_to_main_grad` if it has one.
    """
    return _gmm("npu_gmm", x, weight, bias, group_list, group_type, gemm_fusion, original_weight)


@operator(reference.npu_gmm_v2, PRODUCT, lambda s: _sample(s, 130, 0, 1, 20), CUBE_TYPES)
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
    """As `npu_gmm`, where `group_list` holds each group's count of rows."""
    return _gmm("npu_gmm_v2", x, weight, bias, group_list, group_type, gemm_fusion, original_weight)
