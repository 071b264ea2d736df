"""MindSpeed's grouped matrix products in plain PyTorch. They read the groups, and so wait for the device."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.indices import entries
from ..._core.opaque import opaque
from ..._core.precision import wide
from .main_grad import into_main_grad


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
def group_products(x: Tensor, weight: Tensor, bias: Tensor | None, groups: Tensor, totals: bool) -> Tensor:
    *parts, rest = _split(wide(x), groups, totals, f"npu_gmm{'' if totals else '_v2'}: group_list")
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
def add_group_products(x: Tensor, dy: Tensor, groups: Tensor, grad: Tensor, totals: bool) -> None:
    grad.add_(_group_gradients(x, dy, groups, totals).view(grad.shape))


def npu_groupmatmul_add_fp32(x: Tensor, dy: Tensor, grouplist: Tensor, grad: Tensor) -> None:
    add_group_products(x, dy, grouplist, grad, True)


def groups_as_tensor(group_list: Tensor | Sequence[int] | None, x: Tensor) -> Tensor:
    """None stands for one group of all the rows."""
    if isinstance(group_list, Tensor):
        return group_list
    return torch.tensor([x.shape[0]] if group_list is None else group_list, dtype=torch.int64, device=x.device)


def _gmm(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: Tensor, totals: bool, fused_into: Tensor | None
) -> Tensor:
    if fused_into is None:
        return group_products(x, weight, bias, groups, totals)
    y = group_products(x, weight.detach(), bias, groups, totals)
    return into_main_grad(y, x, weight, groups, fused_into, functools.partial(add_group_products, totals=totals))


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
    return _gmm(x, weight, bias, groups_as_tensor(group_list, x), True, original_weight if gemm_fusion else None)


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
    return _gmm(x, weight, bias, groups_as_tensor(group_list, x), False, original_weight if gemm_fusion else None)
