"""fla's context parallelism: the context of fla-core 0.6.2, and the exchange with a neighbour that 0.5.2 has."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._core import collectives
from ...distributed import CPContext
from ...distributed import build_cp_context as build_ours

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def build_cp_context(
    cu_seqlens: Tensor,
    group: ProcessGroup,
    conv1d_kernel_size: int | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    use_tf32x3_affine_chain: bool = True,
    layout: str = "contiguous",
) -> CPContext:
    """Callers build one for each layer, so the ranks compare nothing, which would wait for the device each time."""
    return build_ours(
        cu_seqlens, group, conv1d_kernel_size, cu_seqlens_cpu, use_tf32x3_affine_chain, layout, check=False
    )


def _from_neighbour(op: str, own: Tensor, group: ProcessGroup, step: int) -> Tensor:
    collectives.require_group(op, "group", group)
    stacked, source = collectives.all_gather(own.detach(), group), group.rank() + step
    return stacked[source].clone() if 0 <= source < group.size() else torch.zeros_like(own)


def conv_cp_send_recv_fwd(tails: Tensor, group: ProcessGroup) -> Tensor:
    """The previous rank's tensor, or zeros on the first. As in fla, the caller supplies the backward."""
    return _from_neighbour("conv_cp_send_recv_fwd", tails, group, -1)


def conv_cp_send_recv_bwd(d_initial_state: Tensor, group: ProcessGroup) -> Tensor:
    """The next rank's tensor, or zeros on the last."""
    return _from_neighbour("conv_cp_send_recv_bwd", d_initial_state, group, 1)


_CONTEXT: dict[str, object] = {"build_cp_context": build_cp_context, "FLACPContext": CPContext}
_EXCHANGE: dict[str, object] = {
    "conv_cp_send_recv_fwd": conv_cp_send_recv_fwd,
    "conv_cp_send_recv_bwd": conv_cp_send_recv_bwd,
}
MODULES = {"fla.ops.cp": _CONTEXT | _EXCHANGE, "fla.ops.cp.context": _CONTEXT, "fla.ops.cp.comm": _EXCHANGE}
