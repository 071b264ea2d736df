"""The chunked gated delta rule, its stages and KDA, in plain PyTorch. Reading cu_seqlens waits for the device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.indices import spans_of
from ..._core.opaque import opaque
from ..._core.precision import clip, wide


def _chunks(op: str, cu_seqlens: Tensor | None, tokens: int, size: int) -> list[list[slice]]:
    """For each sequence along T."""
    spans = spans_of(op, cu_seqlens, tokens)
    return [[slice(start, min(start + size, end)) for start in range(begin, end, size)] for begin, end in spans]


def _by_head(x: Tensor, heads: int) -> Tensor:
    """`[B, T, H, D]` as `[B, heads, T, D]`."""
    return wide(x).repeat_interleave(heads // x.shape[2], dim=2).transpose(1, 2)


def _decay(sums: Tensor) -> Tensor:
    """exp(sums[i] - sums[j]) below the diagonal, for `[..., T, D]`. It masks first, or exp would overflow."""
    below = torch.ones(sums.shape[-2], sums.shape[-2], dtype=torch.bool, device=sums.device).tril(-1)
    return (sums[..., :, None, :] - sums[..., None, :, :]).masked_fill(~below[..., None], -torch.inf).exp()


def _pairs(rows: Tensor, columns: Tensor, decay: Tensor) -> Tensor:
    """The decayed dot product of each pair of tokens. One decay for all channels comes out of the sum."""
    if decay.shape[-1] == 1:
        return rows @ columns.mT * decay[..., 0]
    return (rows[..., :, None, :] * columns[..., None, :, :] * decay).sum(-1)


def _solve(below: Tensor, right: Tensor) -> Tensor:
    solution: Tensor = torch.linalg.solve_triangular(below, right, upper=False, unitriangular=True)
    return solution


def _run_chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    g = clip(g, -1e3, torch.inf)
    sums = g.cumsum(-2)
    # Differences that are zero by construction stay out of the graph: their gradients would only cancel.
    after = torch.cat([g.flip(-2).cumsum(-2).flip(-2)[..., 1:, :], torch.zeros_like(g[..., :1, :])], -2)
    decay, gamma = _decay(sums), sums.exp()
    u = _solve(beta * _pairs(k, k, decay), beta * (v - gamma * k @ state))
    o = gamma * q @ state + _pairs(q, k, decay) @ u + (q * k).sum(-1, keepdim=True) * u
    return o, gamma[..., -1:, :].mT * state + (after.exp() * k).mT @ u


def run_chunks(
    op: str,
    inputs: Sequence[Tensor],
    scale: float,
    initial_state: Tensor | None,
    normalise: bool,
    cu_seqlens: Tensor | None,
    chunk_size: int,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns o, the final states, and the state that each chunk starts from.

    `inputs` are q, k, v, g and beta, all `[B, T, H, D]`: g has one channel or K, and beta one.
    """
    q, k, v, g, beta = inputs
    if normalise:
        q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (wide(q), wide(k)))
    heads, dtype = v.shape[2], wide(v).dtype
    q = wide(q) * scale
    inputs = [_by_head(x, heads).to(dtype) for x in (q, k, v, g, beta)]
    count = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    states = (
        inputs[2].new_zeros(count, heads, q.shape[3], v.shape[3]) if initial_state is None else initial_state.to(dtype)
    )
    outputs, finals, entering = [inputs[2][:, :, :0]], [states[:0]], []
    for index, chunks in enumerate(_chunks(op, cu_seqlens, q.shape[1], chunk_size)):
        state = states if cu_seqlens is None else states[index : index + 1]
        for chunk in chunks:
            entering.append(state)
            o, state = _run_chunk(state, *(x[:, :, chunk] for x in inputs))
            outputs.append(o)
        finals.append(state)
    return torch.cat(outputs, dim=2).to(v.dtype).transpose(1, 2), torch.cat(finals), entering


def empty_rule_results(
    q: Tensor, v: Tensor, output_final_state: bool, cu_seqlens: Tensor | None, **_: object
) -> tuple[Tensor, Tensor | None]:
    """Of the gated delta rule, chunked or recurrent."""
    count = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    state = wide(v.new_empty(count, v.shape[2], q.shape[3], v.shape[3]))
    return v.new_empty(v.shape), state if output_final_state else None


@opaque(empty_rule_results)
def delta_rule_chunks_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    output_final_state: bool,
    normalise: bool,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    inputs = (q, k, v, g[..., None], beta[..., None])
    o, final, _ = run_chunks("chunk_gated_delta_rule", inputs, scale, initial_state, normalise, cu_seqlens, 64)
    return o.contiguous(), final if output_final_state else None


@opaque(empty_rule_results)
def kda_chunks_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    output_final_state: bool,
    normalise: bool,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    inputs = (q, k, v, g, beta[..., None])
    # A chunk holds a decay for each pair of its tokens and each channel, so small ones are quicker.
    o, final, _ = run_chunks("chunk_kda", inputs, scale, initial_state, normalise, cu_seqlens, 16)
    return o.contiguous(), final if output_final_state else None


@torch.no_grad()
def entering_states(
    inputs: Sequence[Tensor], initial_state: Tensor | None, cu_seqlens: Tensor | None, normalise: bool, chunk_size: int
) -> Tensor:
    """`[B, chunks, Hv, K, V]`, for q, k, v, g and beta."""
    q, k, v, g, beta = inputs
    *_, states = run_chunks(
        "chunk_kda", (q, k, v, g, beta[..., None]), 1.0, initial_state, normalise, cu_seqlens, chunk_size
    )
    none = v.new_empty(v.shape[0], 0, v.shape[2], k.shape[3], v.shape[3], dtype=torch.bfloat16)
    return torch.cat([none, *(state[:, None].bfloat16() for state in states)], dim=1)


def _heads_of(k: Tensor, g: Tensor | None, beta: Tensor | None) -> int:
    return next(x for x in (beta, g, k) if x is not None).shape[2]


@opaque(
    lambda k, g, beta, chunk_size, dtype, **_: k.new_empty(*k.shape[:2], _heads_of(k, g, beta), chunk_size, dtype=dtype)
)
def key_products(
    k: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    cu_seqlens: Tensor | None,
    chunk_size: int,
    dtype: torch.dtype,
    gk: Tensor | None = None,
) -> Tensor:
    heads = _heads_of(k, g, beta)
    keys = _by_head(k, heads)
    sums = torch.zeros_like(keys[..., :1])
    for gate in (None if g is None else g[..., None], gk):
        sums = sums if gate is None else sums + _by_head(gate, heads)
    rows = [keys.new_zeros(*keys.shape[:2], 0, chunk_size)]
    for chunks in _chunks("chunk_scaled_dot_kkt_fwd", cu_seqlens, k.shape[1], chunk_size):
        for chunk in chunks:
            own = keys[:, :, chunk]
            products = _pairs(own, own, _decay(sums[:, :, chunk]))
            rows.append(torch.nn.functional.pad(products, (0, chunk_size - own.shape[2])))
    products = torch.cat(rows, dim=2).transpose(1, 2)
    return (products if beta is None else products * beta[..., None]).to(dtype).contiguous()


@opaque(lambda a, dtype, **_: a.new_empty(a.shape, dtype=dtype))
def invert_triangles(a: Tensor, cu_seqlens: Tensor | None, dtype: torch.dtype) -> Tensor:
    by_head, size = wide(a).transpose(1, 2), a.shape[3]
    rows = [by_head[:, :, :0]]
    for chunks in _chunks("solve_tril", cu_seqlens, a.shape[1], size):
        for chunk in chunks:
            tokens = chunk.stop - chunk.start
            identity = torch.eye(tokens, size, dtype=by_head.dtype, device=a.device)
            rows.append(_solve(by_head[:, :, chunk, :tokens].tril(-1), identity))
    return torch.cat(rows, dim=2).transpose(1, 2).to(dtype).contiguous()
