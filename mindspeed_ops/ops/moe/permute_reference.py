"""Sorting tokens by expert, and back, in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.indices import blocks_at, refuse, within
from ..._core.precision import wide

# Ids lie below this, as they must for CANN's operator.
ID_END = 2**24 - 1


def kept_rows(slots: int, num_out_tokens: int | None) -> int:
    if num_out_tokens is None or num_out_tokens == 0:
        return slots
    return min(num_out_tokens, slots) if num_out_tokens > 0 else max(slots + num_out_tokens, 0)


def _permute(tokens: Tensor, indices: Tensor, experts: int, kept: int) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns each slot's key: its id, or `experts` if it has no expert."""
    ids = indices.flatten().long()
    keys = torch.where(within(ids, experts), ids, experts)
    sorted_keys, order = keys.sort(stable=True)
    sources = torch.where(sorted_keys < experts, order // max(math.prod(indices.shape[1:]), 1), -1)
    # Widened, so that the backward adds a token's rows in float32.
    return blocks_at(wide(tokens), sources[:kept]).to(tokens.dtype), order.argsort().int(), keys


def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    refuse(indices >= ID_END, indices, f"npu_moe_token_permute: indices must be below {ID_END}")
    return _permute(tokens, indices, ID_END, kept_rows(indices.numel(), num_out_tokens))[:2]


def moe_permute(tokens: Tensor, indices: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    permuted, rows, keys = _permute(tokens, indices, num_experts, indices.numel())
    return permuted, rows, rows.new_zeros(num_experts + 1).index_add(0, keys, torch.ones_like(rows))[:-1]


def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    count = permuted_tokens.shape[0]
    if sorted_indices.is_cpu and not torch.compiler.is_compiling():
        end = max(count, sorted_indices.numel())
        expectation = f"npu_moe_token_unpermute: sorted_indices must be rows below {end}"
        refuse(~within(sorted_indices, end), sorted_indices, expectation)
    if probs is None:
        y = blocks_at(permuted_tokens, sorted_indices)
    else:
        rows = sorted_indices.reshape(probs.shape)
        weights = torch.where(within(rows, count), wide(probs), 0)
        y = (blocks_at(permuted_tokens, rows) * weights[..., None]).sum(1).to(permuted_tokens.dtype)
    return y if restore_shape is None else y.view(restore_shape)
