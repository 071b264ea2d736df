from __future__ import annotations

import torch
from torch import Tensor

from ..._core.indices import blocks_at, refuse, within
from ..._core.precision import wide


def _check_ids(op: str, ids: Tensor, experts: int) -> None:
    refuse((ids < -1) | (ids >= experts), ids, f"{op}: expert_ids must be -1 or name one of the {experts} experts")


def _products(op: str, x: Tensor, matrices: Tensor, ids: Tensor) -> Tensor:
    """`matrices[ids[t, k]] @ x[t, k]`. It is no matmul, which autocast would narrow."""
    _check_ids(op, ids, matrices.shape[0])
    return (blocks_at(matrices, ids) * wide(x)[:, :, None]).sum(-1)


def moe_w13(hidden: Tensor, w13: Tensor, expert_ids: Tensor) -> Tensor:
    products = _products("moe_w13", hidden[:, None], w13, expert_ids)
    return torch.where(within(expert_ids, w13.shape[0])[..., None], products, 0).to(hidden.dtype)


def moe_w2_reduce(act: Tensor, w2: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    products = _products("moe_w2_reduce", act, w2, expert_ids) * weights[..., None]
    return torch.where(within(expert_ids, w2.shape[0])[..., None], products, 0).sum(1).to(act.dtype)


def moe_weight_gather(w13: Tensor, w2: Tensor, expert_ids: Tensor) -> tuple[Tensor, Tensor]:
    _check_ids("moe_weight_gather", expert_ids, w13.shape[0])
    return blocks_at(w13, expert_ids), blocks_at(w2, expert_ids)


def moe_exact_reduce(expert_out: Tensor, weights: Tensor) -> Tensor:
    products = wide(expert_out) * weights[..., None]
    total = products.new_zeros(products.shape[0], products.shape[2])
    for product in products.unbind(1):
        total = total + product
    return total.to(expert_out.dtype)
