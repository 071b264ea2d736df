"""Kimi delta attention in chunks, in plain PyTorch. Reading cu_seqlens waits for the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..._core.opaque import opaque
from ..._core.sequences import empty_rule_results
from . import gates_reference as gates
from .delta_rule_reference import run_chunks


@opaque(empty_rule_results)
def kda_chunks(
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
) -> tuple[Tensor, Tensor | None]:
    inputs = (q, k, v, g, beta[..., None])
    # A chunk holds a decay for each pair of its tokens and each channel, so small ones are quicker.
    o, final, _ = run_chunks("chunk_kda", inputs, scale, initial_state, normalise, cu_seqlens, 16)
    return o.contiguous(), final if output_final_state else None


@torch.no_grad()
def _entering_states(
    inputs: Sequence[Tensor], initial_state: Tensor | None, cu_seqlens: Tensor | None, normalise: bool, chunk_size: int
) -> Tensor:
    """`[B, chunks, Hv, K, V]`, for q, k, v, g and beta."""
    q, k, v, g, beta = inputs
    *_, states = run_chunks(
        "chunk_kda", (q, k, v, g, beta[..., None]), None, initial_state, normalise, cu_seqlens, chunk_size
    )
    none = v.new_empty(v.shape[0], 0, v.shape[2], k.shape[3], v.shape[3], dtype=torch.bfloat16)
    return torch.cat([none, *(state[:, None].bfloat16() for state in states)], dim=1)


def _with_idle_tail(
    inputs: Sequence[Tensor], initial_state: Tensor | None, cu_seqlens: Tensor
) -> tuple[list[Tensor], Tensor | None, Tensor]:
    """Makes the tokens past the last offset one more sequence, of zeros, without reading the offsets on the host."""
    tokens = inputs[0].shape[1]
    live = torch.arange(tokens, device=cu_seqlens.device) < cu_seqlens[-1]
    zeroed = [x.where(live.view(tokens, *[1] * (x.dim() - 2)), 0) for x in inputs]
    if initial_state is not None:
        initial_state = torch.nn.functional.pad(initial_state, (0, 0, 0, 0, 0, 0, 0, 1))
    return zeroed, initial_state, torch.nn.functional.pad(cu_seqlens, (0, 1), value=tokens)


def around_chunks(
    chunks: Callable[..., tuple[Tensor, Any]],
    gate_functions: ModuleType,
    inputs: Sequence[Tensor],
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    options: tuple[float | None, bool, bool],
    *,
    gate: tuple[Tensor | None, Tensor | None, float | None] | None,
    doubles_sigmoid: bool | None,
    v_first: bool,
    idle_tail: bool,
    states_every: int | None,
) -> tuple[Any, ...]:
    """What `chunk_kda` does before and after `chunks`, which is `kda_chunks` or its kernel. None leaves a step out."""
    scale, output_final_state, normalise = options
    state = initial_state.mT if v_first and initial_state is not None else initial_state
    has_tail = idle_tail and cu_seqlens is not None
    if idle_tail and cu_seqlens is not None:
        inputs, state, cu_seqlens = _with_idle_tail(inputs, state, cu_seqlens)
    q, k, v, g, beta = inputs
    if gate is not None:
        g = gate_functions.fused_kda_gate(g, *gate, torch.promote_types(g.dtype, torch.float32))
    if doubles_sigmoid is not None:
        beta = gate_functions.beta_sigmoid(beta, doubles_sigmoid)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    o, final = chunks(q, k, v, g, beta, state, cu_seqlens, scale, output_final_state, normalise)
    states = [(final[:-1] if has_tail else final) if output_final_state else None]
    if states_every is not None:
        states.append(_entering_states((q, k, v, g, beta), state, cu_seqlens, normalise, states_every))
    return o, *(s.mT.contiguous() if v_first and s is not None else s for s in states)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Tensor | None = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
    skip_recompute: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    return around_chunks(
        kda_chunks,
        gates,
        (q, k, v, g, beta),
        initial_state,
        cu_seqlens,
        (scale, output_final_state, use_qk_l2norm_in_kernel),
        gate=(A_log, dt_bias, lower_bound) if use_gate_in_kernel else None,
        doubles_sigmoid=allow_neg_eigval if use_beta_sigmoid_in_kernel else None,
        v_first=state_v_first or transpose_state_layout,
        idle_tail=use_graph,
        states_every=chunk_size if return_intermediate_states else None,
    )
