"""A gated DeltaNet layer, a token at a time. None of these has a gradient: a backward through one raises."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import beside, of_one_type, parameters_for, widen
from ..._core.samples import InPlace, Samples
from ..._core.tensors import Tensors, floats, indices
from . import decode_reference as reference
from .convolution import ACTIVATIONS
from .delta_rule import rule_tensors

CONVOLUTION = Tensors(
    {
        "x": floats("N,T,D"),
        "conv_state": floats("S,D,L", like="x", or_float32=True),
        "weight": floats("W,D", above_zero=("W",)),
        "bias": floats("D"),
        "state_indices": indices("N"),
    },
    kernels=["causal_conv1d_update_kernel"],
)
RECURRENT = Tensors(rule_tensors(floats), kernels=["fused_recurrent_gated_delta_rule_kernel"])
PACKED = Tensors(
    {
        "state": floats("S,Hv,K,V", (torch.float32, torch.float64), above_zero=("K",)),
        "packed_qkv": floats("N,2*Hk*K+Hv*V"),
        "b a": floats("N,Hv"),
        "A_log dt_bias": floats("Hv"),
        "state_indices": indices("N"),
    },
    kernels=["gdn_packed_decode_kernel"],
)
QK_MAP = Tensors({"q k": floats("...,Hk,K", above_zero=("Hk",))}, kernels=["gdn_qk_map_kernel"], rows=["..."])


def _check_slots(call: Call, name: str, state_indices: Tensor | None) -> None:
    """What state_indices holds is checked later, and only where that needs no wait for a device."""
    rows, slots = call.sizes["N"], call.sizes["S"]
    if state_indices is None and slots != rows:
        raise ValueError(
            f"{call.op}: without state_indices, {name} must have a slot for each of the {rows} rows, got {slots}"
        )


def _conv_sample(s: Samples) -> dict[str, Any]:
    return {
        "x": s.floats(4, 600, grad=False),
        "conv_state": InPlace(s.floats(5, 600, 4, grad=False)),
        "weight": s.floats(4, 600, grad=False),
        "bias": s.floats(600, grad=False),
        "activation": "silu",
        "state_indices": s.indices(3, -1, 0, 2),
    }


@operator(
    CONVOLUTION.kernels,
    _conv_sample,
    overwrites=("conv_state",),
)
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    state_indices: Tensor | None = None,
) -> Tensor:
    """Continues `causal_conv1d` from cached states, and updates them in place. It has no gradient.

    Args:
        x: The new tokens, `[N, D]` or `[N, T, D]`.
        conv_state: A pool of states, `[S, D, L]`, in float32 or the type of `x`. `L` is from `W - 1` to 32. For each
            token, a state drops its oldest input and appends the new one.
        weight: `[W, D]`.
        bias: An optional bias, `[D]`.
        activation: `None`, `"silu"` or `"swish"`.
        state_indices: Each row's slot in the pool, `[N]`. -1 marks a padding row, whose output is zero. By default row
            `i` uses slot `i`, and `S` must equal `N`.

    Returns:
        A tensor like `x`, with the same bits as `causal_conv1d` gives for those tokens.
    """
    op = "causal_conv1d_update"
    is_one_token = check.rank(op, "x", x, ["N,D", "N,T,D"]) == 2
    tokens = x.unsqueeze(1) if is_one_token else x
    call = Call(op, CONVOLUTION, x=tokens, conv_state=conv_state, weight=weight, bias=bias, state_indices=state_indices)
    if conv_state.shape[2] < weight.shape[0] - 1:
        raise ValueError(
            f"{op}: conv_state must keep at least {weight.shape[0] - 1} inputs for a weight of {weight.shape[0]} taps, "
            f"got shape {list(conv_state.shape)}"
        )
    check.one_of(op, "activation", activation, ACTIVATIONS)
    _check_slots(call, "conv_state", state_indices)

    y = call.choose(reference.causal_conv1d_update_kernel)(
        tokens, conv_state, *parameters_for(x, weight, bias), state_indices, activation is not None
    )
    return y.squeeze(1) if is_one_token else y


def recurrent_inputs(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """In types that the kernels take together."""
    q, k, v = of_one_type(q, k, v)
    g, beta = beside(q, g, beta)
    return q, k, v, g, beta


def recurrent_sample(s: Samples) -> dict[str, Any]:
    return {
        "q": s.floats(1, 20, 2, 40, grad=False),
        "k": s.floats(1, 20, 2, 40, grad=False),
        "v": s.floats(1, 20, 4, 72, grad=False),
        "g": s.floats(1, 20, 4, dtype=torch.float32, grad=False, through=torch.nn.functional.logsigmoid),
        "beta": s.floats(1, 20, 4, grad=False, through=torch.sigmoid),
        "initial_state": s.floats(3, 4, 40, 72, dtype=torch.float32, grad=False),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": s.indices(0, 3, 3, 20),
    }


@operator(
    RECURRENT.kernels,
    recurrent_sample,
)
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
    """Computes the gated delta rule token by token, for decoding. It has no gradient.

    The arguments and results are those of `chunk_gated_delta_rule`, but this form also has a kernel for float32.
    `initial_state` is not changed.
    """
    op = "fused_recurrent_gated_delta_rule"
    call = Call(op, RECURRENT, q=q, k=k, v=v, g=g, beta=beta, cu_seqlens=cu_seqlens, initial_state=initial_state)
    scale = check.optional_number(op, "scale", scale)
    recurrence = call.choose(reference.fused_recurrent_gated_delta_rule_kernel)
    options = scale, use_qk_l2norm_in_kernel, output_final_state
    o, final_state = recurrence(*recurrent_inputs(q, k, v, g, beta), widen(initial_state), cu_seqlens, *options)
    return o.to(v.dtype), final_state if output_final_state else None


def _packed_sample(s: Samples) -> dict[str, Any]:
    return {
        "state": InPlace(s.floats(5, 4, 40, 72, dtype=torch.float32, grad=False)),
        "packed_qkv": s.floats(4, 2 * 2 * 40 + 4 * 72, grad=False),
        "b": s.floats(4, 4, grad=False),
        "a": s.floats(4, 4, grad=False),
        "A_log": s.floats(4, dtype=torch.float32, grad=False),
        "dt_bias": s.floats(4, grad=False),
        "state_indices": s.indices(3, -1, 0, 2),
    }


@operator(PACKED.kernels, _packed_sample, overwrites=("state",))
def gdn_packed_decode(
    state: Tensor,
    packed_qkv: Tensor,
    b: Tensor,
    a: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state_indices: Tensor | None = None,
) -> Tensor:
    """Decodes one token of a gated DeltaNet layer for each row, in one launch. It has no gradient.

    It normalises `q` and `k`, computes the gates as `gdn_beta_decay` does but without rounding `beta`, and applies the
    gated delta rule with the default scale.

    Args:
        state: A pool of float32 states, `[S, Hv, K, V]`, which is updated in place.
        packed_qkv: Each row's `q`, `k` and `v`, concatenated to `[N, 2 * Hk * K + Hv * V]`.
        b: The logits of `beta`, `[N, Hv]`.
        a: The input of the decay, `[N, Hv]`.
        A_log: `[Hv]`.
        dt_bias: `[Hv]`.
        state_indices: Each row's slot in the pool, as in `causal_conv1d_update`.

    Returns:
        `[N, Hv, V]`, in the type of `packed_qkv`.
    """
    op = "gdn_packed_decode"
    call = Call(
        op,
        PACKED,
        state=state,
        packed_qkv=packed_qkv,
        b=b,
        a=a,
        A_log=A_log,
        dt_bias=dt_bias,
        state_indices=state_indices,
    )
    key_heads, heads = call.sizes["Hk"], call.sizes["Hv"]
    if key_heads < 1 or heads % key_heads != 0:
        raise ValueError(f"{op}: packed_qkv must have Hk a divisor of {heads}, got {key_heads} key heads")
    _check_slots(call, "state", state_indices)

    qkv, b, a = of_one_type(packed_qkv, b, a)
    A_log, dt_bias = beside(qkv, A_log, dt_bias)
    o = call.choose(reference.gdn_packed_decode_kernel)(state, qkv, b, a, A_log, dt_bias, state_indices)
    return o.to(packed_qkv.dtype)


@operator(
    QK_MAP.kernels,
    lambda s: {"q": s.floats(2, 9, 3, 72, grad=False), "k": s.floats(2, 9, 3, 72, grad=False), "num_v_heads": 6},
)
def gdn_qk_map(q: Tensor, k: Tensor, num_v_heads: int) -> tuple[Tensor, Tensor]:
    """Applies `l2norm` to each head of `q` and `k`, and repeats it for each of its value heads. It has no gradient.

    Args:
        q: `[..., Hk, K]`.
        k: `[..., Hk, K]`.
        num_v_heads: A multiple of `Hk`.

    Returns:
        `(q, k)`, each `[..., num_v_heads, K]`.
    """
    op = "gdn_qk_map"
    call = Call(op, QK_MAP, q=q, k=k)
    call.sizes["Hv"] = num_v_heads = check.count(op, "num_v_heads", num_v_heads)
    if num_v_heads % q.shape[-2] != 0:
        raise ValueError(f"{op}: num_v_heads must be a multiple of the {q.shape[-2]} key heads, got {num_v_heads}")

    wide_q, wide_k = of_one_type(q, k)
    q_mapped, k_mapped = call.choose(reference.gdn_qk_map_kernel)(wide_q, wide_k, num_v_heads // q.shape[-2])
    return q_mapped.to(q.dtype), k_mapped.to(k.dtype)
