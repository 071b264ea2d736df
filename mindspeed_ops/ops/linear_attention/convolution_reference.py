from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.indices import readable
from ..._core.precision import wide
from ..._core.sequences import spans_of


def _offsets(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Where each sequence starts among the flattened tokens, and where the last one ends."""
    if cu_seqlens is None:
        return torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
    if readable(cu_seqlens):
        spans_of("causal_conv1d", cu_seqlens, x.shape[1])
    return cu_seqlens.long().contiguous()


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    output_final_state: bool = False,
    *,
    seq_idx: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    taps, channels = weight.shape
    offsets = _offsets(x, cu_seqlens)
    count, tokens = offsets.shape[0] - 1, x.shape[0] * x.shape[1]
    state = x.new_zeros(count, channels, taps) if initial_state is None else initial_state
    rows = torch.cat([wide(x).flatten(0, 1), wide(state).transpose(1, 2).flatten(0, 1)])

    def row_at(position: Tensor, sequence: Tensor) -> Tensor:
        """A position before its sequence's start lies in the initial state."""
        before = position - offsets[sequence]
        return rows[torch.where(before >= 0, position, tokens + (sequence + 1) * taps + before)]

    position = torch.arange(tokens, device=x.device)
    sequence = torch.searchsorted(offsets, position, right=True) - 1
    y = row_at(position, sequence) * weight[-1]
    labels = None if seq_idx is None else seq_idx.reshape(tokens, 1)
    in_run = torch.ones(tokens, 1, dtype=torch.bool, device=x.device)
    for back in range(1, taps):
        if labels is not None:
            in_run = in_run & (labels.roll(back, 0) == labels)
        y = y + row_at(position - back, sequence).where(in_run, 0) * weight[-1 - back]
    y = y if bias is None else y + bias
    y = y if activation is None else torch.nn.functional.silu(y)
    y = (y if labels is None else y.where(labels >= 0, 0)).view(x.shape)
    y = (y if residual is None else y + residual).to(x.dtype)
    if not output_final_state:
        return y, None
    last = offsets[1:, None] + torch.arange(-taps, 0, device=x.device)
    return y, row_at(last, torch.arange(count, device=x.device)[:, None]).transpose(1, 2).to(x.dtype).contiguous()
