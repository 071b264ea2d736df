"""Attention over a cut row. The ranks trade tokens for heads, run the kernel on the whole row, and trade back."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import collectives
from .._core.context import CPContext, compare
from .._core.indices import ceil_div
from .._core.tensors import Tensors
from ..ops.attention.arguments import SINKS, heads
from ..ops.attention.attention import flash_attn_varlen_func

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

TENSORS = Tensors(heads("L", "L") | SINKS)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stacked: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return collectives.all_to_all(stacked, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


def _resized(x: Tensor, dim: int, size: int) -> Tensor:
    """Cut, or filled up with zeros."""
    if size <= x.shape[dim]:
        return x if size == x.shape[dim] else x.narrow(dim, 0, size)
    return F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, size - x.shape[dim]))


class _Deal:
    """Which heads go to which rank. With few key heads, each is copied, and its query heads are dealt among the copies.

    Heads of zeros fill up the copies and the ranks. Their outputs are dropped, so they add nothing to a gradient.
    """

    def __init__(self, query_heads: int, key_heads: int, ranks: int) -> None:
        self.key_heads, self.ranks, self.group_size = key_heads, ranks, query_heads // key_heads
        self.copies = max(1, ranks // key_heads)
        self.queries_a_copy = ceil_div(self.group_size, self.copies)
        self.copies_a_rank = ceil_div(key_heads * self.copies, ranks)

    def _by_rank(self, x: Tensor, heads_a_copy: int) -> Tensor:
        heads_a_rank = self.copies_a_rank * heads_a_copy
        padded = _resized(x, 1, self.ranks * heads_a_rank)
        return torch.unflatten(padded, 1, (self.ranks, heads_a_rank)).transpose(0, 1)

    def queries(self, x: Tensor) -> Tensor:
        """`[L, Hq, D]` as `[ranks, L, heads, D]`."""
        groups = _resized(x.unflatten(1, (self.key_heads, self.group_size)), 2, self.copies * self.queries_a_copy)
        return self._by_rank(groups.flatten(1, 2), self.queries_a_copy)

    def keys(self, x: Tensor) -> Tensor:
        return self._by_rank(x[:, :, None].expand(-1, -1, self.copies, -1).flatten(1, 2), 1)

    def collect(self, x: Tensor) -> Tensor:
        """The inverse of `queries`."""
        padded_group = self.copies * self.queries_a_copy
        groups = _resized(x.transpose(0, 1).flatten(1, 2), 1, self.key_heads * padded_group)
        return _resized(groups.unflatten(1, (self.key_heads, padded_group)), 2, self.group_size).flatten(1, 2)


@collectives.never_compiled
def context_parallel_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cp_context: CPContext,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    *,
    s_aux: Tensor | None = None,
) -> Tensor:
    """Computes this rank's part of `flash_attn_varlen_func` over the whole row, with the same options.

    Args:
        q: This rank's queries, `[L, Hq, D]`. The numbers of heads need not be multiples of the number of ranks.
        k: This rank's keys, `[L, Hk, D]`.
        v: This rank's values, `[L, Hk, Dv]`.
        cp_context: The result of `build_cp_context`.
        s_aux: The attention sinks, `[Hq]`. They get this rank's term of their gradient.

    Returns:
        This rank's output, `[L, Hq, Dv]`.
    """
    op = "context_parallel_attention"
    compare(op, cp_context, locals())
    sizes, _ = TENSORS.check(op, {"q": q, "k": k, "v": v, "s_aux": s_aux}, ["s_aux"])
    if sizes["Hq"] % sizes["Hk"]:
        raise ValueError(
            f"{op}: the query heads must be a multiple of the key heads, got {sizes['Hq']} and {sizes['Hk']}"
        )
    if cp_context.global_cu_seqlens is None:
        raise ValueError(
            f"{op}: cp_context must come from build_cp_context, and this one lacks the whole row's offsets"
        )
    cp_context.admit(op, "q", q, 0)
    group, offsets = cp_context.group, cp_context.global_cu_seqlens.to(q.device)

    def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Any:
        options = softmax_scale, causal, window_size, softcap
        return flash_attn_varlen_func(q, k, v, offsets, offsets, len(q), len(q), 0.0, *options, s_aux=sinks)

    if group.size() == 1:
        return attend(q, k, v, s_aux)  # type: ignore[no-any-return]
    deal = _Deal(sizes["Hq"], sizes["Hk"], group.size())
    q, k, v = (_AllToAll.apply(x, group).flatten(0, 1) for x in (deal.queries(q), deal.keys(k), deal.keys(v)))
    out = attend(q, k, v, None if s_aux is None else deal.queries(s_aux[None, :, None])[group.rank()].flatten())
    return deal.collect(_AllToAll.apply(out.unflatten(0, (group.size(), sizes["L"])), group)).contiguous()
