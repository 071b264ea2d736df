"""The mean of a loss whose terms lie on several ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._core import checks as check
from .._core import collectives
from .._core.context import CPContext, compare
from .._core.precision import wide

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: ProcessGroup) -> Tensor:
        ctx.ranks = group.size()
        return collectives.all_reduce(own, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.ranks, None


def sum_over_ranks(own: Tensor, context: CPContext) -> Tensor:
    """For a sum from which every rank computes the same loss. The mean of the ranks' gradients is then that loss's."""
    return _Sum.apply(own, context.group)  # type: ignore[no-any-return]


@collectives.never_compiled
def reduce_loss(total: Tensor, count: Tensor | float, cp_context: CPContext) -> Tensor:
    """Combines the ranks' summed losses into the mean loss of the whole row.

    Args:
        total: The sum of this rank's losses. Its gradient is multiplied by the number of ranks, because DDP and FSDP2
            average the ranks' gradients.
        count: The number of tokens in that sum.
        cp_context: The result of `build_cp_context`.

    Returns:
        The sum of all totals divided by the sum of all counts, or 0 if there are no tokens. It is the same on every
        rank.
    """
    op = "reduce_loss"
    counts = count.numel() if isinstance(count, Tensor) else 1
    compare(op, cp_context, {"total": total, "the size of count": counts})
    if not (isinstance(total, Tensor) and total.is_floating_point()):
        raise TypeError(f"{op}: total must be a tensor of floats, got {collectives.describe(total)}")
    if total.numel() != 1 or counts != 1:
        raise ValueError(f"{op}: total and count must have one element each, got {total.numel()} and {counts}")
    cp_context.settle(op)
    total = wide(total).reshape(())
    if not isinstance(count, Tensor):
        count = torch.full_like(total, check.number(op, "count", count))
    total, count = sum_over_ranks(torch.stack([total, count.detach().to(total).reshape(())]), cp_context).unbind()
    is_empty = count.detach() == 0
    return (total / count.detach().masked_fill(is_empty, 1)).masked_fill(is_empty, 0)
