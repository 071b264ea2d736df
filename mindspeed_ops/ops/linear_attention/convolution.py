"""The depthwise causal convolution of linear-attention layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.context import CPContext, compare
from ..._core.dispatch import Call
from ..._core.indices import readable, spans_of
from ..._core.operators import operator
from ..._core.precision import differs, parameters_for, wide, widen
from ..._core.samples import Samples
from ..._core.tensors import CU_SEQLENS, Tensors, floats, indices
from .context_parallel import with_halo

TENSORS = Tensors(
    {
        "x residual dy": floats("B,T,D"),
        "weight": floats("W,D", above_zero=("W",)),
        "bias": floats("D"),
        "seq_idx": indices("B,T"),
        "cu_seqlens": CU_SEQLENS,
        "initial_state dfinal": floats("N,D,W"),
    },
    kernels=("causal_conv1d_forward", "causal_conv1d_backward"),
)
ACTIVATIONS = (None, "silu", "swish")
# Keywords of other libraries' convolutions: those that would change the result, with their defaults, and the others.
REFUSED = {"return_final_states": False, "dilation": 1, "stride": 1} | dict.fromkeys(
    [
        "initial_states",
        "final_states_out",
        "cu_seq_lens_q",
        "query_start_loc",
        "has_initial_state",
        "conv_state",
        "conv_states",
        "cache",
        "cache_seqlens",
        "cache_indices",
        "conv_state_indices",
        "mask",
    ]
)
HINTS = ("backend", "cu_seqlens_cpu", "chunk_indices")


def _offsets(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Where each sequence starts among the flattened tokens, and where the last one ends."""
    if cu_seqlens is None:
        return torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
    if readable(cu_seqlens):
        spans_of("causal_conv1d", cu_seqlens, x.shape[1])
    return cu_seqlens.long().contiguous()


def causal_conv1d_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    keep_final_state: bool,
    seq_idx: Tensor | None,
) -> tuple[Tensor, Tensor]:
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
    y = torch.nn.functional.silu(y) if silu else y
    y = (y if labels is None else y.where(labels >= 0, 0)).view(x.shape)
    y = (y if residual is None else y + residual).to(x.dtype)
    if not keep_final_state:
        return y, y.new_empty(0)
    last = offsets[1:, None] + torch.arange(-taps, 0, device=x.device)
    return y, row_at(last, torch.arange(count, device=x.device)[:, None]).transpose(1, 2).to(x.dtype).contiguous()


def _labels_within(seq_idx: Tensor, cu_seqlens: Tensor) -> Tensor:
    """Labels that change wherever those of seq_idx do, and also at each of cu_seqlens."""
    # A search, or a running sum of int64, would run on the chip's AI CPU.
    tokens, ones = seq_idx.shape[1], torch.ones_like(cu_seqlens, dtype=torch.int32)
    starts = ones.new_zeros(tokens + 1).index_add(0, cu_seqlens.clamp(0, tokens), ones)
    sequence = starts[:tokens].cumsum(0, dtype=torch.int32)
    return torch.where(seq_idx < 0, -1, seq_idx.long() * (cu_seqlens.shape[0] + 1) + sequence)


def _sample(s: Samples) -> dict[str, Any]:
    return {
        "x": s.floats(1, 90, 300),
        "weight": s.floats(4, 300),
        "bias": s.floats(300),
        "initial_state": s.floats(4, 300, 4),
        "activation": "silu",
        "cu_seqlens": s.indices(0, 2, 2, 41, 90),
        "output_final_state": True,
    }


@operator(TENSORS.kernels, _sample)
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
    cp_context: CPContext | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Applies a causal depthwise convolution: `y = activation(conv(x) + bias) + residual`.

    Gradients also flow into and out of the states, so a sequence can be processed in parts.

    Args:
        x: The input, `[B, T, D]`.
        weight: `[W, D]`. Its last row multiplies the current token.
        bias: An optional bias, `[D]`.
        residual: An optional addend, `[B, T, D]`.
        initial_state: Each sequence's last `W` inputs, oldest first, as `[N, D, W]`. The oldest affects no output.
        activation: `None`, `"silu"` or `"swish"`.
        cu_seqlens: The offsets of `N` sequences that are packed into `B = 1`, `[N + 1]`. Without it, `N = B`.
        output_final_state: Whether to return the final state. A sequence shorter than `W` keeps the rest from its
            initial state.
        seq_idx: Another way to pack, `[B, T]`, which cannot be combined with states. Each run of equal labels is a
            sequence, and a negative label marks padding, whose output is zero.
        cp_context: For context parallelism. The inputs are then this rank's part of one packed row, and the context
            gives the offsets.
        **kwargs: Other libraries' keywords. Those that would change the result, such as `initial_states` or `dilation`,
            are refused.

    Returns:
        `(y, final_state)`, in the type of `x`. The state is `None` unless it was requested.
    """
    op = "causal_conv1d"
    if cp_context is not None:
        compare(op, cp_context, locals())
        cu_seqlens = None
    call = Call(
        op,
        TENSORS,
        x=x,
        weight=weight,
        bias=bias,
        residual=residual,
        seq_idx=seq_idx,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
    )
    check.one_of(op, "activation", activation, ACTIVATIONS)
    if kwargs:
        check.keywords(op, kwargs, REFUSED, HINTS)
    if seq_idx is not None and (initial_state is not None or output_final_state):
        raise ValueError(f"{op}: seq_idx does not say how many states there are; with states, pass cu_seqlens alone")
    if seq_idx is not None and cu_seqlens is not None:
        seq_idx, cu_seqlens = _labels_within(seq_idx, cu_seqlens), None
    if cp_context is not None:
        x, initial_state, cu_seqlens = with_halo(op, x, weight.shape[0], cp_context)

    dtype = x.dtype
    if differs(residual, dtype) or differs(initial_state, dtype):
        x, residual, initial_state = wide(x), widen(residual), widen(initial_state)
    y, final_state = call.choose(causal_conv1d_forward)(
        x,
        *parameters_for(x, weight, bias),
        residual,
        initial_state,
        cu_seqlens,
        activation is not None,
        output_final_state,
        seq_idx,
    )
    return y.to(dtype), final_state.to(dtype) if output_final_state else None
