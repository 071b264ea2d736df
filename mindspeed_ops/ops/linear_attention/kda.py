"""Kimi delta attention in chunks, on the cube."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.context import CPContext, compare
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import widen
from ..._core.samples import Samples
from ..._core.tensors import CUBE_TYPES, Tensors, factors, floats
from . import delta_rule_reference as reference
from . import gates
from .context_parallel import ChunkedRule, across_ranks
from .delta_rule import kept_tensors, rule_sample, rule_tensors

_RULES = Tensors(rule_tensors(factors, kernel_like="q") | kept_tensors("K+3", 192)).rules | {
    "g": floats("B,T,G*Hk,K"),
    "A_log": floats("G*Hk"),
    "dt_bias": floats("G*Hk,K"),
}
KEYS_FIRST = Tensors(_RULES, kernels=("kda_chunks_forward", "kda_chunks_backward"))
VALUES_FIRST = Tensors(_RULES | {"initial_state": floats("N,G*Hk,V,K")})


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


def _sample(s: Samples) -> dict[str, Any]:
    return rule_sample(s) | {
        "g": s.floats(1, 75, 2, 48, through=lambda x: x - 2),
        "beta": s.floats(1, 75, 2),
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }


@operator(
    KEYS_FIRST.kernels + gates.CHANNELS.kernels,
    _sample,
    CUBE_TYPES,
    2e-2,
    results="(Tensor, Tensor?)",
)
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
    cp_context: CPContext | None = None,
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
    """Computes Kimi delta attention (KDA) in chunks, for training and prefill.

    KDA is the gated delta rule with a separate decay for each row of the state: `S = diag(exp(g)) @ S`. The arguments
    that are not listed here are those of `chunk_gated_delta_rule`. Their order is fla's, which differs from MindSpeed's
    after the ninth, so pass those by keyword.

    Args:
        g: The logarithm of the decay, `[B, T, Hv, K]`.
        use_gate_in_kernel: Whether `g` first passes through `fused_kda_gate` with `A_log`, `dt_bias` and `lower_bound`.
            Without this flag, those three are refused.
        use_beta_sigmoid_in_kernel: Whether `beta` first passes through a sigmoid.
        allow_neg_eigval: Whether to double that sigmoid. It requires `use_beta_sigmoid_in_kernel`.
        safe_gate: Has no effect, because the kernels are stable for any decay.
        disable_recompute: Another name for `skip_recompute`.
        return_intermediate_states: Whether to return the state before each chunk too. The PyTorch reference then runs.
        state_v_first: Whether the states are `[N, Hv, V, K]`, which costs a copy of each.
        use_graph: Whether `cu_seqlens` may end before `T`. The remaining rows get zero outputs and gradients. It costs
            a copy of each input.
        max_num_seqs: Has no effect.
        chunk_size: 32 or 64. It affects only the intermediate states.
        transpose_state_layout: Another name for `state_v_first`.

    Returns:
        `(o, final_state)`, as from `chunk_gated_delta_rule`. With `return_intermediate_states` there is a third result,
        bfloat16 `[B, chunks, Hv, K, V]`, which has no gradient.
    """
    op = "chunk_kda"
    if cp_context is not None:
        compare(op, cp_context, locals())
        cu_seqlens = None
    check.keywords(op, kwargs, {"head_first": False}, ())
    v_first = state_v_first or transpose_state_layout
    gates.check_gate_flag(op, use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound)
    A_log, dt_bias = gates.gate_parameters(op, g, A_log, dt_bias)
    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "cu_seqlens": cu_seqlens, "initial_state": initial_state}
    call = Call(op, VALUES_FIRST if v_first else KEYS_FIRST, **tensors, A_log=A_log, dt_bias=dt_bias)
    scale = q.shape[3] ** -0.5 if scale is None else check.number(op, "scale", scale)
    lower_bound = check.optional_number(op, "lower_bound", lower_bound)
    check.one_of(op, "chunk_size", chunk_size, (32, 64))
    gates.check_beta_flags(op, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    limit = "the kernels do not return each chunk's state" if return_intermediate_states else None
    gate: Callable[..., Tensor] = gates.fused_kda_gate if call.has_kernel(limit) else gates.kda_gate_forward

    state = initial_state.mT if v_first and initial_state is not None else initial_state
    has_idle_tail = use_graph and cu_seqlens is not None
    if use_graph and cu_seqlens is not None:
        (q, k, v, g, beta), state, cu_seqlens = _with_idle_tail((q, k, v, g, beta), state, cu_seqlens)
    if use_gate_in_kernel:
        g = gate(g, A_log, dt_bias, lower_bound, torch.promote_types(g.dtype, torch.float32))
    if use_beta_sigmoid_in_kernel:
        # The bounded gate, with no parameters, is a sigmoid.
        top, dtype = gates.sigmoid_top(allow_neg_eigval), torch.promote_types(beta.dtype, torch.float32)
        beta = gate(beta.unsqueeze(-2), None, None, top, dtype).squeeze(-2)
    inputs, normalise = (q, k, v, g, beta), use_qk_l2norm_in_kernel
    keep = (disable_recompute or skip_recompute) and torch.is_grad_enabled()
    chunks = call.choose(reference.kda_chunks_forward, limit)
    if cp_context is not None:
        return across_ranks(ChunkedRule(op, chunks, scale, normalise, keep), inputs, cp_context), None
    o, final = chunks(*inputs, widen(state), cu_seqlens, scale, output_final_state, normalise, keep)[:2]
    states = [None if final is None or not output_final_state else final[:-1] if has_idle_tail else final]
    if return_intermediate_states:
        states.append(reference.entering_states(inputs, state, cu_seqlens, normalise, chunk_size))
    return o, *(s.mT.contiguous() if v_first and s is not None else s for s in states)
