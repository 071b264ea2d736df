"""A vocabulary that the ranks of a process group hold in equal, consecutive shares."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, distributed

from ..._core.dispatch import outside_the_graph
from ..._core.indices import readable

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Share(NamedTuple):
    """In the order of the kernels' last arguments."""

    group: str | None = None
    rank: int = 0
    ranks: int = 1


@outside_the_graph
def _place_in(name: str) -> tuple[int, int]:
    group = distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]
    return group.rank(), group.size()


def share_of(op: str, process_group: str | ProcessGroup | None, sharded: Tensor) -> Share:
    if process_group is None:
        return Share()
    if type(sharded).__name__ == "DTensor":
        raise TypeError(f"{op}: process_group needs this rank's share as a plain tensor, got a DTensor: use to_local()")
    if isinstance(process_group, str):
        return Share(process_group, *_place_in(process_group))
    if not (distributed.is_available() and isinstance(process_group, distributed.ProcessGroup)):
        raise TypeError(
            f"{op}: process_group must be a ProcessGroup that this rank is in, or its name, "
            f"got {type(process_group).__name__}"
        )
    return Share(process_group.group_name, process_group.rank(), process_group.size())


class _Gather(torch.autograd.Function):
    """Every rank goes on to compute the same loss, so each needs only the gradient of its own part."""

    @staticmethod
    def forward(own: Tensor, share: Share) -> Tensor:
        collectives = torch.ops._c10d_functional
        return collectives.wait_tensor(  # type: ignore[no-any-return]
            collectives.all_gather_into_tensor(own.contiguous()[None], share.ranks, share.group)
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Share], output: Tensor) -> None:
        ctx.rank = inputs[1].rank

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[ctx.rank], None


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(whole: Tensor, group: str) -> Tensor:
        return whole.view_as(whole)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
        ctx.group = inputs[1]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        collectives = torch.ops._c10d_functional
        return collectives.wait_tensor(collectives.all_reduce(gradient.contiguous(), "sum", ctx.group)), None


def gather(own: Tensor, share: Share) -> Tensor:
    """Stacks every rank's tensor."""
    return _Gather.apply(own, share)  # type: ignore[no-any-return]


def replicated(whole: Tensor, share: Share) -> Tensor:
    """For a tensor that every rank holds, whose gradient is the sum of theirs."""
    return _Replicate.apply(whole, share.group)  # type: ignore[no-any-return]


def check_equal_shares(op: str, classes: int, labels: Tensor, share: Share, noun: str = "labels") -> None:
    if share.ranks == 1 or not readable(labels):
        return
    sizes = gather(torch.tensor([classes, labels.numel()], device="cpu"), share)
    for name, column in zip(("classes", noun), sizes.t(), strict=True):
        if len(others := (column != column[0]).nonzero()):
            raise ValueError(
                f"{op}: every rank of process_group must have as many {name}, got {int(column[0])} on rank 0 "
                f"and {int(column[others[0]])} on rank {int(others[0])}"
            )
