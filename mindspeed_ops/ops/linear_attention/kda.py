"""Kimi delta attention in chunks, on the cube."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.samples import Samples
from ..._core.tensors import CUBE_TYPES, Tensors, factors, floats
from ..._core.widen import widen
from . import gates
from . import gates_reference as reference_gates
from . import kda_reference as reference
from .delta_rule import kept_tensors, rule_sample, rule_tensors

_RULES = Tensors(rule_tensors(factors, kernel_like="q") | kept_tensors("K+1", 192)).rules | {
    "g": floats("B,T,G*Hk,K"),
    "A_log": floats("G*Hk"),
    "dt_bias": floats("G*Hk,K"),
}
KEYS_FIRST = Tensors(_RULES, kernels=("kda_chunks", "kda_chunks_backward"))
VALUES_FIRST = Tensors(_RULES | {"initial_state": floats("N,G*Hk,V,K")})


def _sample(s: Samples) -> dict[str, Any]:
    return rule_sample(s) | {
        "g": s.floats(1, 75, 2, 48, through=lambda x: x - 2),
        "beta": s.floats(1, 75, 2),
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }


@operator(
    reference.chunk_kda,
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
    """The gated delta rule with a decay for each channel of k: `S = diag(exp(g)) S`. Returns `(o, S or None)`.

    q and k are `[B, T, Hk, K]`, v `[B, T, Hv, V]`, g `[B, T, Hv, K]` and beta `[B, T, Hv]`. A state is `[N, Hv, K, V]`,
    or `[N, Hv, V, K]` with `state_v_first`. `use_gate_in_kernel` passes g through `fused_kda_gate`.
    `return_intermediate_states` adds a third result, each chunk's entering state, which PyTorch works out.
    """
    op = "chunk_kda"
    check.keywords(op, kwargs | {"cp_context": cp_context}, {"cp_context": None, "head_first": False}, ())
    v_first = state_v_first or transpose_state_layout
    gates.check_gate_flag(op, use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound)
    A_log, dt_bias = gates.gate_parameters(op, g, A_log, dt_bias)
    tensors = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "cu_seqlens": cu_seqlens, "initial_state": initial_state}
    call = Call(op, VALUES_FIRST if v_first else KEYS_FIRST, **tensors, A_log=A_log, dt_bias=dt_bias)
    scale = check.optional_number(op, "scale", scale)
    lower_bound = check.optional_number(op, "lower_bound", lower_bound)
    check.one_of(op, "chunk_size", chunk_size, (32, 64))
    gates.check_beta_flags(op, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    has_kernel = call.has_kernel("the kernels do not return each chunk's state" if return_intermediate_states else None)

    keep = (disable_recompute or skip_recompute) and torch.is_grad_enabled()

    def kernel(*arguments: Any) -> Any:
        return torch.ops.mindspeed_ops.kda_chunks(*arguments[:5], widen(arguments[5]), *arguments[6:], keep)[:2]

    return reference.around_chunks(
        kernel if has_kernel else reference.kda_chunks,
        gates if has_kernel else reference_gates,
        (q, k, v, g, beta),
        initial_state,
        cu_seqlens,
        (scale, output_final_state, use_qk_l2norm_in_kernel),
        gate=(A_log, dt_bias, lower_bound) if use_gate_in_kernel else None,
        doubles_sigmoid=allow_neg_eigval if use_beta_sigmoid_in_kernel else None,
        v_first=v_first,
        idle_tail=use_graph,
        states_every=chunk_size if return_intermediate_states else None,
    )
