"""Kimi delta attention, a token at a time. It has no gradient: a backward through it raises."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import widen
from ..._core.samples import Samples
from ..._core.tensors import Tensors, floats
from . import decode_reference as reference
from .decode import recurrent_inputs, recurrent_sample
from .delta_rule import rule_tensors
from .gates import check_beta_flags, check_gate_flag, gate_parameters, sigmoid_top

_RULES = Tensors(rule_tensors(floats)).rules | {
    "g": floats("B,T,G*Hk,K"),
    "A_log": floats("G*Hk"),
    "dt_bias": floats("G*Hk,K"),
}
KEYS_FIRST = Tensors(_RULES, kernels=["fused_recurrent_kda_kernel"])
VALUES_FIRST = Tensors(_RULES | {"initial_state": floats("N,G*Hk,V,K")})
_REFUSED = {"cp_context": None, "head_first": False, "ssm_state_indices": None, "inplace_final_state": False}


def _sample(s: Samples) -> dict[str, Any]:
    return recurrent_sample(s) | {
        "g": s.floats(1, 20, 4, 40, grad=False),
        "A_log": s.floats(4, dtype=torch.float32, grad=False),
        "dt_bias": s.floats(160, dtype=torch.float32, grad=False),
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }


@operator(KEYS_FIRST.kernels, _sample)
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
    """Computes Kimi delta attention token by token, for decoding, in one launch. It has no gradient.

    The arguments and results have the same meaning as in `chunk_kda`, but their order differs after `beta`, so pass the
    rest by keyword. `transpose_state_layout` is accepted as another name for `state_v_first`.
    """
    op = "fused_recurrent_kda"
    check.keywords(op, kwargs, _REFUSED, ("transpose_state_layout", "safe_gate", "cu_seqlens_cpu"))
    v_first = bool(state_v_first or kwargs.get("transpose_state_layout"))
    check_gate_flag(op, use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias, lower_bound=lower_bound)
    A_log, dt_bias = gate_parameters(op, g, A_log, dt_bias)
    call = Call(
        op,
        VALUES_FIRST if v_first else KEYS_FIRST,
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        cu_seqlens=cu_seqlens,
        initial_state=initial_state,
        A_log=A_log,
        dt_bias=dt_bias,
    )
    scale, bound = check.optional_number(op, "scale", scale), check.optional_number(op, "lower_bound", lower_bound)
    check_beta_flags(op, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    o, state = call.choose(reference.fused_recurrent_kda_kernel)(
        *recurrent_inputs(q, k, v, g, beta),
        widen(A_log),
        widen(dt_bias),
        widen(initial_state.mT if v_first and initial_state is not None else initial_state),
        cu_seqlens,
        scale,
        use_qk_l2norm_in_kernel,
        output_final_state,
        use_gate_in_kernel,
        bound,
        sigmoid_top(allow_neg_eigval) if use_beta_sigmoid_in_kernel else None,
    )
    if state is None or not output_final_state:
        return o.to(v.dtype), None
    return o.to(v.dtype), state.mT.contiguous() if v_first else state
