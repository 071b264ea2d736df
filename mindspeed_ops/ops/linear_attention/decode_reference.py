from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.indices import blocks_at, readable, refuse, within
from ..._core.opaque import opaque
from ..._core.precision import wide
from ..._core.sequences import empty_rule_results, spans_of
from .gates_reference import beta_sigmoid, fused_kda_gate, gdn_beta_decay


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


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    state_indices: Tensor | None = None,
) -> Tensor:
    slots = slots_of("causal_conv1d_update", conv_state, state_indices)
    tokens = x[:, None] if x.dim() == 2 else x
    length, taps, count = conv_state.shape[2], weight.shape[0], tokens.shape[1]
    inputs = torch.cat([wide(blocks_at(conv_state, slots)).mT, wide(tokens)], dim=1)
    first = length + 1 - taps
    y = torch.stack([inputs[:, first + tap : first + tap + count] * weight[tap] for tap in range(taps)], dim=-1).sum(-1)
    y = y if bias is None else y + bias
    y = y if activation is None else torch.nn.functional.silu(y)
    return store_in_slots(conv_state, slots, inputs[:, count:].mT, y.to(x.dtype).reshape(x.shape))


def _token_loop(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """For sequences of one length, with a q and a k for each value head."""
    outputs = [v[:, :0]]
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp()
        delta = beta[:, t, :, None] * (v[:, t] - (state * k[:, t, :, :, None]).sum(-2))
        state = state + k[:, t, :, :, None] * delta[:, :, None]
        outputs.append((state * q[:, t, :, :, None]).sum(-2)[:, None])
    return torch.cat(outputs, dim=1), state


def _recurrence(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The last dimension of g has a value for each channel, or one for all."""
    dtype, heads = v.dtype, v.shape[2]
    q, k, v, g, beta = map(wide, (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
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
    return o.to(dtype), states if output_final_state else None


@opaque(empty_rule_results)
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The token loop. Unlike the kernel, it can be differentiated."""
    op = "fused_recurrent_gated_delta_rule"
    return _recurrence(
        op, q, k, v, g[..., None], beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )


@opaque(empty_rule_results)
def _recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    op = "fused_recurrent_kda"
    return _recurrence(
        op, q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The token loop. Unlike the kernel, it can be differentiated."""
    v_first = state_v_first or kwargs.get("transpose_state_layout", False)
    if use_gate_in_kernel:
        g = fused_kda_gate(wide(g), A_log, dt_bias, lower_bound, None)
    if use_beta_sigmoid_in_kernel:
        beta = beta_sigmoid(beta, allow_neg_eigval)
    if v_first and initial_state is not None:
        initial_state = initial_state.mT
    o, state = _recurrent_kda(
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )
    return o, state.mT.contiguous() if v_first and state is not None else state


def gdn_packed_decode(
    state: Tensor,
    packed_qkv: Tensor,
    b: Tensor,
    a: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state_indices: Tensor | None = None,
) -> Tensor:
    slots = slots_of("gdn_packed_decode", state, state_indices)
    _, heads, key_dim, value_dim = state.shape
    key_cols = (packed_qkv.shape[1] - heads * value_dim) // 2
    q, k, v = packed_qkv[:, None].split([key_cols, key_cols, heads * value_dim], dim=-1)
    beta, g = gdn_beta_decay(wide(b)[:, None], a[:, None], A_log, dt_bias)
    o, states = fused_recurrent_gated_delta_rule(
        q.unflatten(-1, (-1, key_dim)),
        k.unflatten(-1, (-1, key_dim)),
        v.unflatten(-1, (heads, value_dim)),
        g,
        beta,
        initial_state=blocks_at(state, slots),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    assert states is not None
    return store_in_slots(state, slots, states, o[:, 0])


def gdn_qk_map(q: Tensor, k: Tensor, num_v_heads: int) -> tuple[Tensor, Tensor]:
    q, k = (_unit(wide(x)).to(x.dtype).repeat_interleave(num_v_heads // x.shape[-2], dim=-2) for x in (q, k))
    return q, k
