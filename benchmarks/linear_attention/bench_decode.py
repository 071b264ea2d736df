"""A Qwen3-Next layer: 16 key and 32 value heads of 128, and a convolution of width 4 over their 8192 channels."""

from __future__ import annotations

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor
from torch.nn import functional

from mindspeed_ops.ops.linear_attention import decode

KEY_HEADS, HEADS, DIM, CHANNELS, TAPS = 16, 32, 128, 8192, 4
STATE_BYTES = 4 * HEADS * DIM * DIM
# What a token reads and writes besides its state.
TOKEN_BYTES = 2 * (CHANNELS + HEADS * DIM + 2 * HEADS)


def eager_update(x: Tensor, state: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """With a product and a sum: on a CPU, the conv1d that transformers calls here is many times slower."""
    state.copy_(torch.cat([state[:, :, 1:], x[:, :, None]], dim=-1))
    return functional.silu((state * weight.t().contiguous()).sum(-1)), state


def update(x: Tensor, state: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return decode.causal_conv1d_update(x, state, weight, activation="silu"), state


def update_inputs(rows: int) -> list[Tensor]:
    return floats((rows, CHANNELS), (rows, CHANNELS, TAPS), (TAPS, CHANNELS), grad=False)


def eager_map(q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    units = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    return tuple(x.repeat_interleave(HEADS // KEY_HEADS, dim=-2) for x in units)


def qk_map(q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    return decode.gdn_qk_map(q, k, HEADS)


def eager_recurrent(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, ...]:
    """As transformers' `torch_recurrent_gated_delta_rule` computes it."""
    q, k = eager_map(q.float(), k.float())
    q, o = q * DIM**-0.5, torch.zeros_like(v)
    for t in range(q.shape[1]):
        state = state * g[:, t].exp()[..., None, None]
        delta = (v[:, t] - (state * k[:, t, :, :, None]).sum(-2)) * beta[:, t, :, None]
        state = state + k[:, t, :, :, None] * delta[:, :, None]
        o[:, t] = (state * q[:, t, :, :, None]).sum(-2)
    return o, state


def recurrent(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, ...]:
    o, final = decode.fused_recurrent_gated_delta_rule(q, k, v, g, beta, None, state, True, True)
    assert final is not None
    return o, final


def recurrent_inputs(batch: int, tokens: int) -> list[Tensor]:
    qkv = floats(*[(batch, tokens, heads, DIM) for heads in (KEY_HEADS, KEY_HEADS, HEADS)], grad=False)
    g, beta = torch.rand(2, batch, tokens, HEADS)
    return [*qkv, -g, beta.bfloat16(), torch.randn(batch, HEADS, DIM, DIM)]


def eager_packed(
    state: Tensor, qkv: Tensor, b: Tensor, a: Tensor, A_log: Tensor, dt_bias: Tensor
) -> tuple[Tensor, ...]:
    """It returns the new state, and is spared copying that back."""
    q, k, v = qkv.view(qkv.shape[0], 1, -1, DIM).split([KEY_HEADS, KEY_HEADS, HEADS], dim=2)
    g = -A_log.float().exp() * functional.softplus(a.float() + dt_bias)
    o, final = eager_recurrent(q, k, v, g[:, None], b.sigmoid()[:, None], state)
    return o[:, 0], final


def packed(state: Tensor, qkv: Tensor, b: Tensor, a: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, ...]:
    return decode.gdn_packed_decode(state, qkv, b, a, A_log, dt_bias), state


def packed_inputs(rows: int) -> list[Tensor]:
    token = floats((rows, CHANNELS), (rows, HEADS), (rows, HEADS), (HEADS,), (HEADS,), grad=False)
    return [torch.randn(rows, HEADS, DIM, DIM), *token]


def map_inputs(rows: int) -> list[Tensor]:
    return floats(*[(rows, KEY_HEADS, DIM)] * 2, grad=False)


CASES = [
    Case("conv update", update, eager_update, update_inputs, rows=64),
    Case("packed decode", packed, eager_packed, packed_inputs, rows=64, grows=False),
    # torch.compile would unroll the loop over the tokens.
    Case("recurrent", recurrent, eager_recurrent, lambda rows: recurrent_inputs(1, rows), rows=64, compiles=False),
    Case("qk map", qk_map, eager_map, map_inputs, rows=2048),
]
ESTIMATES = [
    Estimate(
        "conv update",
        "64x8192",
        update,
        lambda: update_inputs(64),
        Work(2 * CHANNELS * (64 * (2 + 2 * TAPS) + TAPS), 0.47),
    ),
    Estimate(
        "packed decode",
        "64x32x128x128",
        packed,
        lambda: packed_inputs(64),
        Work(64 * (2 * STATE_BYTES + TOKEN_BYTES), 0.90),
    ),
    Estimate(
        "recurrent",
        "64x1x32x128",
        recurrent,
        lambda: recurrent_inputs(64, 1),
        Work(64 * (2 * STATE_BYTES + TOKEN_BYTES), 0.90),
    ),
    Estimate(
        "qk map",
        "16384x16x128",
        qk_map,
        lambda: ones(*[(16384, KEY_HEADS, DIM)] * 2, grad=False),
        Work(2 * 2 * 16384 * (KEY_HEADS + HEADS) * DIM, 0.90),
    ),
]
