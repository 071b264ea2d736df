"""The gate and the decoding step of a Kimi-Linear layer: 32 heads of 128."""

from __future__ import annotations

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor
from torch.nn import functional

from mindspeed_ops import fused_kda_gate, fused_recurrent_kda

TOKENS, HEADS, DIM = 2048, 32, 128


def eager_gate(g: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, ...]:
    return (-A_log.exp()[:, None] * functional.softplus(g.float() + dt_bias.view(HEADS, DIM)),)


def gate(g: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, ...]:
    return (fused_kda_gate(g, A_log, dt_bias),)


def parameters() -> list[Tensor]:
    return [torch.randn(count, requires_grad=True) for count in (HEADS, HEADS * DIM)]


def eager_recurrent(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, ...]:
    """As transformers' `recurrent_kimi_delta_attention` computes it."""
    q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q.float(), k.float()))
    q, o = q * DIM**-0.5, torch.zeros_like(v)
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp()
        delta = (v[:, t] - (state * k[:, t, :, :, None]).sum(-2)) * beta[:, t, :, None]
        state = state + k[:, t, :, :, None] * delta[:, :, None]
        o[:, t] = (state * q[:, t, :, :, None]).sum(-2)
    return o, state


def recurrent(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, ...]:
    o, final = fused_recurrent_kda(
        q, k, v, g, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    assert final is not None
    return o, final


def recurrent_inputs(batch: int, tokens: int) -> list[Tensor]:
    shape = (batch, tokens, HEADS, DIM)
    gates = -torch.rand(shape), torch.rand(shape[:3]).bfloat16()
    return [*floats(shape, shape, shape, grad=False), *gates, torch.randn(batch, HEADS, DIM, DIM)]


CASES = [
    Case("KDA gate", gate, eager_gate, lambda rows: [*floats((rows, HEADS, DIM)), *parameters()], rows=TOKENS),
    # torch.compile would unroll the loop over the tokens.
    Case("recurrent KDA", recurrent, eager_recurrent, lambda rows: recurrent_inputs(1, rows), rows=64, compiles=False),
]
ESTIMATES = [
    Estimate(
        "KDA gate",
        f"{TOKENS}x{HEADS}x{DIM}",
        gate,
        lambda: [*ones((TOKENS, HEADS, DIM)), *parameters()],
        Work(6 * TOKENS * HEADS * DIM, 0.6),
        Work(8 * TOKENS * HEADS * DIM, 0.44),
    ),
    Estimate(
        "recurrent KDA",
        f"64x1x{HEADS}x{DIM}",
        recurrent,
        lambda: recurrent_inputs(64, 1),
        Work(64 * HEADS * (2 * 4 * DIM * DIM + (4 * 2 + 4) * DIM + 2), 0.90),
    ),
]
