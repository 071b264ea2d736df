"""A rank's place in one packed row of tokens that the ranks of a group hold in equal, consecutive parts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import checks as check
from . import collectives

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# These say nothing that the context does not, and may be each rank's own.
IGNORED = ("op", "cp_context", "cu_seqlens", "cu_seqlens_cpu", "chunk_indices", "max_num_seqs")
REFUSED = {
    "initial_state": None,
    "output_final_state": False,
    "seq_idx": None,
    "use_graph": False,
    "return_intermediate_states": False,
}


class Comparisons:
    """The operators on whose arguments the ranks have agreed. FSDP2 copies a dataclass and a set, but not this."""

    def __init__(self) -> None:
        self.done: set[str] = set()


@dataclass(eq=False)
class CPContext:
    """What `build_cp_context` returns, with fla's fields.

    It keeps no tensor of a call, so any number of layers and steps may share it.

    Attributes:
        group: The ranks that hold the row.
        cu_seqlens: This rank's offsets, without empty sequences.
        cu_seqlens_cpu: The same offsets on the CPU.
        is_last_rank: Whether this rank's last sequence ends here.
        pre_num_ranks: How many earlier ranks hold a part of its first sequence.
        is_first_rank: Whether its first sequence starts here.
        post_num_ranks: How many later ranks hold a part of its last sequence.
        conv1d_kernel_size: As given to `build_cp_context`.
        pre_num_conv_tokens: How many tokens of its first sequence lie on earlier ranks.
    """

    group: ProcessGroup
    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor
    is_last_rank: bool
    pre_num_ranks: int
    is_first_rank: bool
    post_num_ranks: int
    conv1d_kernel_size: int | None = None
    pre_num_conv_tokens: int = 0
    # The whole row's offsets, which only attention needs.
    global_cu_seqlens: Tensor | None = None
    # Whether any sequence of the row lies on several ranks.
    cuts_a_sequence: bool = True
    # None if the ranks compare nothing.
    comparisons: Comparisons | None = field(default=None, repr=False)

    @property
    def num_tokens(self) -> int:
        """The number of tokens on each rank."""
        return int(self.cu_seqlens_cpu[-1])

    @property
    def num_seqs(self) -> int:
        return len(self.cu_seqlens_cpu) - 1

    def shard(self, x: Tensor, dim: int = 1) -> Tensor:
        """This rank's tokens of the whole row, as a view."""
        _require_length("shard", "x", x, dim, self.num_tokens * self.group.size(), "the whole row's")
        return x.narrow(dim, self.group.rank() * self.num_tokens, self.num_tokens)

    @collectives.never_compiled
    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        """The whole row, on every rank. The backward adds up the ranks' gradients of this rank's tokens."""
        compare("gather", self, {"x": x, "dim": dim})
        self.admit("gather", "x", x, dim)
        stacked: Tensor = _AllGather.apply(x, self.group)
        dim %= x.dim()
        return stacked.movedim(0, dim).flatten(dim, dim + 1)

    def admit(self, op: str, name: str, x: Tensor, dim: int) -> None:
        """An operator's last check. Once a call has passed it, the ranks compare no later call of that operator."""
        _require_length(op, name, x, dim, self.num_tokens, "this rank's")
        self.settle(op)

    def settle(self, op: str) -> None:
        if self.comparisons is not None:
            self.comparisons.done.add(op)


def _require_length(op: str, name: str, x: Tensor, dim: int, tokens: int, whose: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(x).__name__}")
    if not -x.dim() <= check.integer(op, "dim", dim) < x.dim() or x.shape[dim] != tokens:
        raise ValueError(f"{op}: {name} must have {whose} {tokens} tokens along axis {dim}, got {list(x.shape)}")


@collectives.never_compiled
def compare(op: str, cp_context: object, arguments: Mapping[str, Any]) -> None:
    """An operator's first check, since a rank that refused a call alone would leave the others waiting."""
    if not isinstance(cp_context, CPContext):
        raise ValueError(
            f"{op}: cp_context is not supported unless it is from our build_cp_context, got {type(cp_context).__name__}"
        )
    if cp_context.comparisons is not None and op not in cp_context.comparisons.done:
        given = {**arguments, **arguments.get("kwargs", {})}
        facts = {name: collectives.describe(given[name]) for name in sorted(given) if name not in IGNORED}
        collectives.require_agreement(op, facts, cp_context.group)
    check.unsupported(f"{op} with cp_context", arguments, REFUSED)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return collectives.all_gather(own, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return collectives.reduce_scatter(gradient, ctx.group), None
