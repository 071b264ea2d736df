"""Works out from a row's offsets which sequences a rank shares with its neighbours."""

from __future__ import annotations

import bisect
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._core import checks, collectives
from .._core.context import Comparisons, CPContext
from .._core.tensors import Tensors, indices

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

OFFSETS = Tensors({"cu_seqlens cu_seqlens_cpu": indices("entries")})


def context_of(offsets: list[int], group: ProcessGroup, device: torch.device, check: bool) -> CPContext:
    """For offsets that rise strictly, from 0 to a multiple of the ranks."""
    rank, length = group.rank(), offsets[-1] // group.size()
    start, end = rank * length, (rank + 1) * length
    first, last = bisect.bisect_right(offsets, start), bisect.bisect_left(offsets, end)
    local = torch.tensor([start, *offsets[first:last], end], dtype=torch.int32, device="cpu") - start
    earlier, later = rank - offsets[first - 1] // length, (offsets[last] - 1) // length - rank
    return CPContext(
        group,
        local.to(device),
        local,
        is_last_rank=later == 0,
        pre_num_ranks=earlier,
        is_first_rank=earlier == 0,
        post_num_ranks=later,
        pre_num_conv_tokens=start - offsets[first - 1],
        global_cu_seqlens=torch.tensor(offsets, dtype=torch.int32, device=device),
        cuts_a_sequence=not set(offsets).issuperset(range(0, offsets[-1], length)),
        comparisons=Comparisons() if check else None,
    )


@collectives.never_compiled
def build_cp_context(
    cu_seqlens: Tensor,
    group: ProcessGroup,
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    use_tf32x3_affine_chain: bool = True,
    layout: str = "contiguous",
    *,
    check: bool = True,
) -> CPContext:
    """Splits one packed row of tokens into equal, consecutive parts, one for each rank. It has fla's signature.

    Args:
        cu_seqlens: The offsets of the sequences in the whole row, `[N + 1]`. The number of tokens must be a positive
            multiple of the number of ranks.
        group: The process group.
        conv1d_kernel_size: Stored in the context. It does not affect any result.
        cu_seqlens_cpu: The same offsets on the CPU. With them, reading the offsets does not wait for the device.
        use_tf32x3_affine_chain: Has no effect.
        layout: Must be `"contiguous"`.
        check: Whether the ranks compare their offsets now, and each operator's arguments at its first call. A
            difference raises `ValueError` on all of them.

    Returns:
        The context that the operators take as `cp_context`.
    """
    op = "build_cp_context"
    collectives.require_group(op, "group", group)
    name, given = ("cu_seqlens", cu_seqlens) if cu_seqlens_cpu is None else ("cu_seqlens_cpu", cu_seqlens_cpu)
    given = given.cpu() if isinstance(given, Tensor) else given
    if check:
        facts = {
            "the row of offsets": collectives.describe_contents(given),
            "cu_seqlens": collectives.describe(cu_seqlens),
            "layout": collectives.describe(layout),
        }
        collectives.require_agreement(op, facts, group)
    checks.one_of(op, "layout", layout, ["contiguous"])
    OFFSETS.check(op, {"cu_seqlens": cu_seqlens}, ())
    OFFSETS.check(op, {name: given}, ())
    if given.shape != cu_seqlens.shape:
        raise ValueError(f"{op}: {name} must have the {len(cu_seqlens)} entries of cu_seqlens, got {len(given)}")
    offsets = given.tolist()
    if len(offsets) < 2 or offsets[0] != 0 or offsets != sorted(offsets):
        raise ValueError(f"{op}: {name} must rise from 0 to the token count, got {given}")
    if not 0 < offsets[-1] < 2**31 or offsets[-1] % group.size():
        raise ValueError(
            f"{op}: the token count must be a multiple of the {group.size()} ranks, above zero and below 2**31, "
            f"got {offsets[-1]}"
        )
    context = context_of(list(dict.fromkeys(offsets)), group, cu_seqlens.device, check)
    context.conv1d_kernel_size = conv1d_kernel_size
    return context
