"""The decoding steps in plain PyTorch. Unlike the kernels, they can be differentiated."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.indices import blocks_at, readable, refuse, spans_of, within
from ..._core.opaque import opaque
from ..._core.precision import wide
from .delta_rule_reference import empty_rule_results
from .gates import gdn_beta_decay_forward, kda_gate_forward


def slots_of(op: str, pool: Tensor, state_indices: Tensor | None) -> Tensor:
    if state_indices is None:
        return torch.arange(pool.shape[0], device=pool.device)
    slots = state_indices.long()
    if readable(slots):
        bad = (slots < -1) | (slots >= pool.shape[0])
        refuse(bad, slots, f"{op}: state_indices must hold -1 or one of the {pool.shape[0]} slots")
        named = slots[slots >= 0].sort().values
        refuse(named[1:] == named[:-1], named[1:], f"{op}: state_indices must name each slot at most once")
    return slots


def store_in_slots(pool: Tensor, slots: Tensor, states: Tensor, outputs: Tensor) -> Tensor:
    """Writes each row's state to its slot, and returns the outputs with those of padding rows made zero."""
    named = within(slots, pool.shape[0])
    if slots.shape[0] > 0 and pool.shape[0] > 0:
        # Leaving padding rows out would wait for the device. They repeat a real row, or else rewrite what slot 0 holds.
        rows = torch.where(named, torch.arange(slots.shape[0], device=slots.device), named.int().argmax())
        pool[(slots * named)[rows]] = torch.where(named.any(), states[rows].to(pool.dtype), pool[:1].clone())
    return torch.where(named[(..., *[None] * (outputs.dim() - 1))], outputs, 0)


def _unit(x: Tensor) -> Tensor:
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def causal_conv1d_update_kernel(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, state_indices: Tensor | None, silu: bool
) -> Tensor:
    slots = slots_of("causal_conv1d_update", conv_state, state_indices)
    length, taps, count = conv_state.shape[2], weight.shape[0], x.shape[1]
    inputs = torch.cat([wide(blocks_at(conv_state, slots)).mT, wide(x)], dim=1)
    first = length + 1 - taps
    y = torch.stack([inputs[:, first + tap : first + tap + count] * weight[tap] for tap in range(taps)], dim=-1).sum(-1)
    y = y if bias is None else y + bias
    y = torch.nn.functional.silu(y) if silu else y
    return store_in_slots(conv_state, slots, inputs[:, count:].mT, y.to(x.dtype))


def _token_loop(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """For sequences of one length, with a q and a k for each value head."""
    outputs = [v[:, :0]]
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp()
        delta = beta[:, t, :, None] * (v[:, t] - (state * k[:, t, :, :, None]).sum(-2))
        state = state + k[:, t, :, :, None] * delta[:, :, None]
        outputs.append((state * q[:, t, :, :, None]).sum(-2)[:, None])
    return torch.cat(outputs, dim=1), state


@opaque(empty_rule_results)
def _recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    normalise: bool,
    output_final_state: bool,
    op: str,
) -> tuple[Tensor, Tensor | None]:
    """The last dimension of g has a value for each channel, or one for all."""
    dtype, heads = v.dtype, v.shape[2]
    q, k, v, g, beta = map(wide, (q, k, v, g, beta))
    if normalise:
        q, k = _unit(q), _unit(k)
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(heads // x.shape[2], dim=2) for x in (q, k))
    count = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    states = v.new_zeros(count, heads, q.shape[3], v.shape[3]) if initial_state is None else wide(initial_state).clone()
    if cu_seqlens is None:
        o, states = _token_loop(states, q, k, v, g, beta)
    else:
        outputs, finals = [v[:, :0]], [states[:0]]
        for index, (begin, end) in enumerate(spans_of(op, cu_seqlens, q.shape[1])):
            o, final = _token_loop(states[index : index + 1], *(x[:, begin:end] for x in (q, k, v, g, beta)))
            outputs.append(o)
            finals.append(final)
        o, states = torch.cat(outputs, dim=1), torch.cat(finals)
    return o.to(dtype), states.contiguous() if output_final_state else None


def fused_recurrent_gated_delta_rule_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    normalise: bool,
    output_final_state: bool,
) -> tuple[Tensor, Tensor | None]:
    op = "fused_recurrent_gated_delta_rule"
    return _recurrence(q, k, v, g[..., None], beta, initial_state, cu_seqlens, scale, normalise, output_final_state, op)


def fused_recurrent_kda_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    normalise: bool,
    output_final_state: bool,
    gate: bool,
    lower_bound: float | None,
    beta_top: float | None,
) -> tuple[Tensor, Tensor | None]:
    if gate:
        g = kda_gate_forward(g, A_log, dt_bias, lower_bound, torch.promote_types(g.dtype, torch.float32))
    if beta_top is not None:
        beta = wide(beta).sigmoid() * beta_top
    op = "fused_recurrent_kda"
    return _recurrence(q, k, v, g, beta, initial_state, cu_seqlens, scale, normalise, output_final_state, op)


def gdn_packed_decode_kernel(
    state: Tensor,
    packed_qkv: Tensor,
    b: Tensor,
    a: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state_indices: Tensor | None,
) -> Tensor:
    slots = slots_of("gdn_packed_decode", state, state_indices)
    _, heads, key_dim, value_dim = state.shape
    key_cols = (packed_qkv.shape[1] - heads * value_dim) // 2
    q, k, v = packed_qkv[:, None].split([key_cols, key_cols, heads * value_dim], dim=-1)
    beta, g = gdn_beta_decay_forward(wide(b)[:, None], a[:, None], A_log, dt_bias)
    o, states = fused_recurrent_gated_delta_rule_kernel(
        q.unflatten(-1, (-1, key_dim)),
        k.unflatten(-1, (-1, key_dim)),
        v.unflatten(-1, (heads, value_dim)),
        g,
        beta,
        initial_state=blocks_at(state, slots),
        cu_seqlens=None,
        scale=None,
        normalise=True,
        output_final_state=True,
    )
    assert states is not None
    return store_in_slots(state, slots, states, o[:, 0])


def gdn_qk_map_kernel(q: Tensor, k: Tensor, group: int) -> tuple[Tensor, Tensor]:
    q, k = (_unit(wide(x)).to(x.dtype).repeat_interleave(group, dim=-2) for x in (q, k))
    return q, k
