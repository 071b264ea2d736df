"""A gated DeltaNet layer, a token at a time. None of these has a gradient: a backward through one raises."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator
from .._samples import InPlace, Samples
from ..reference import decode as reference
from ._decode_checks import beside, count, delta_rule_inputs, gate_inputs, of_one_type, state_pool
from ._widen import parameters_for, widen


def _conv_sample(s: Samples) -> dict[str, Any]:
    return {
        "x": s.floats(4, 600, grad=False),
        "conv_state": InPlace(s.floats(5, 600, 4, grad=False)),
        "weight": s.floats(4, 600, grad=False),
        "bias": s.floats(600, grad=False),
        "activation": "silu",
        "state_indices": s.indices(3, -1, 0, 2),
    }


@operator(reference.causal_conv1d_update, ("causal_conv1d_update",), _conv_sample)
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    state_indices: Tensor | None = None,
) -> Tensor:
    """One token of `causal_conv1d` for each row of x `[N, D]`. Returns `[N, D]`, in the type of x.

    conv_state `[S, D, W]` changes in place: a row's slot drops its oldest input and takes x. state_indices `[N]` names
    the slots, and -1 there is a padding row, whose output is zero. weight is `[W, D]`.
    """
    op = "causal_conv1d_update"
    check.tensor(op, "x", x, dims="N,D")
    state_types = [x.dtype] if x.dtype == torch.float32 else [x.dtype, torch.float32]
    check.tensor(op, "conv_state", conv_state, beside=x, dims="S,D,W", dtypes=state_types)
    channels, taps = x.shape[1], conv_state.shape[2]
    if conv_state.shape[1] != channels or taps < 1:
        raise ValueError(
            f"{op}: conv_state must have shape [S, {channels}, W] with W above zero, got {list(conv_state.shape)}"
        )
    check.tensor(op, "weight", weight, beside=x, shape=[taps, channels])
    check.optional(op, "bias", bias, beside=x, shape=[channels])
    check.one_of(op, "activation", activation, (None, "silu", "swish"))
    state_pool(op, "conv_state", conv_state, x.shape[0], state_indices)

    fits = 2 <= taps <= 8 and channels < 2**27
    limit = None if fits else "the kernel takes a width of 2 to 8 and fewer than 2**27 channels"
    if not has_kernel(op, x, weight, bias, limit=limit):
        return reference.causal_conv1d_update(x, conv_state, weight, bias, activation, state_indices)
    y: Tensor = torch.ops.mindspeed_ops.causal_conv1d_update(
        x, conv_state, *parameters_for(x, weight, bias), state_indices, activation is not None
    )
    return y


def _step_limit(key_dim: int, token_elements: int) -> str | None:
    fits = key_dim <= 256 and token_elements < 2**30
    return None if fits else "the kernel takes K up to 256, and fewer than 2**30 elements a token"


def _recurrent_sample(s: Samples) -> dict[str, Any]:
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


@operator(reference.fused_recurrent_gated_delta_rule, ("fused_recurrent_gated_delta_rule",), _recurrent_sample)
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
    """The gated delta rule, token by token. Returns `(o in the type of v, float32 final state or None)`.

    q and k are `[B, T, Hk, K]`, v `[B, T, Hv, V]`, g and beta `[B, T, Hv]`, and a state `[N, Hv, K, V]`. It has no
    gradient: train with `chunk_gated_delta_rule`.
    """
    op = "fused_recurrent_gated_delta_rule"
    delta_rule_inputs(op, q, k, v, g, beta, scale, initial_state, cu_seqlens)
    (key_heads, key_dim), (heads, value_dim) = q.shape[2:], v.shape[2:]

    limit = _step_limit(key_dim, key_heads * key_dim + heads * value_dim)
    if not has_kernel(op, q, k, v, g, beta, initial_state, limit=limit):
        return reference.fused_recurrent_gated_delta_rule(
            q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
        )
    qkv = of_one_type(q, k, v)
    o, final_state = torch.ops.mindspeed_ops.fused_recurrent_gated_delta_rule(
        *qkv,
        *beside(qkv[0], g, beta),
        widen(initial_state),
        cu_seqlens,
        scale,
        use_qk_l2norm_in_kernel,
        output_final_state,
    )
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


@operator(reference.gdn_packed_decode, ("gdn_packed_decode",), _packed_sample)
def gdn_packed_decode(
    state: Tensor,
    packed_qkv: Tensor,
    b: Tensor,
    a: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state_indices: Tensor | None = None,
) -> Tensor:
    """One token of the gated delta rule for each row, in one launch. Returns `[N, Hv, V]`, in the type of packed_qkv.

    It splits packed_qkv `[N, 2 * Hk * K + Hv * V]` into q, k and v, normalises q and k, computes the gates as
    `gdn_beta_decay` does, and changes the float32 state `[S, Hv, K, V]` in place. state_indices `[N]` names the slots,
    and -1 there is a padding row, whose output is zero.
    """
    op = "gdn_packed_decode"
    check.tensor(op, "state", state, dims="S,Hv,K,V", dtypes=(torch.float32, torch.float64))
    check.tensor(op, "packed_qkv", packed_qkv, beside=state, dims="N,2*Hk*K+Hv*V")
    _, heads, key_dim, value_dim = state.shape
    rows, width = packed_qkv.shape
    if key_dim < 1:
        raise ValueError(f"{op}: state must have K above zero, got shape {list(state.shape)}")
    key_heads = (width - heads * value_dim) // (2 * key_dim)
    if key_heads < 1 or width != 2 * key_heads * key_dim + heads * value_dim or heads % key_heads != 0:
        raise ValueError(
            f"{op}: packed_qkv must have shape [N, 2 * Hk * {key_dim} + {heads * value_dim}] with Hk a divisor of "
            f"{heads}, got {list(packed_qkv.shape)}"
        )
    check.tensor(op, "b", b, beside=state, shape=[rows, heads])
    gate_inputs(op, b, a, A_log, dt_bias)
    state_pool(op, "state", state, rows, state_indices)

    if not has_kernel(op, state, packed_qkv, b, a, A_log, dt_bias, limit=_step_limit(key_dim, width)):
        return reference.gdn_packed_decode(state, packed_qkv, b, a, A_log, dt_bias, state_indices)
    token = of_one_type(packed_qkv, b, a)
    o: Tensor = torch.ops.mindspeed_ops.gdn_packed_decode(
        state, *token, *beside(token[0], A_log, dt_bias), state_indices
    )
    return o.to(packed_qkv.dtype)


@operator(
    reference.gdn_qk_map,
    ("gdn_qk_map",),
    lambda s: {"q": s.floats(2, 9, 3, 72, grad=False), "k": s.floats(2, 9, 3, 72, grad=False), "num_v_heads": 6},
)
def gdn_qk_map(q: Tensor, k: Tensor, num_v_heads: int) -> tuple[Tensor, Tensor]:
    """Normalises each head of q and k `[..., Hk, K]`, and repeats it for its value heads: `[..., num_v_heads, K]`."""
    op = "gdn_qk_map"
    check.tensor(op, "q", q)
    if q.dim() < 2 or q.shape[-2] < 1:
        raise ValueError(f"{op}: q must have shape [...,Hk,K] with Hk above zero, got {list(q.shape)}")
    check.tensor(op, "k", k, beside=q, shape=q.shape)
    count(op, "num_v_heads", num_v_heads)
    key_heads, key_dim = q.shape[-2:]
    if num_v_heads % key_heads != 0:
        raise ValueError(f"{op}: num_v_heads must be a multiple of the {key_heads} key heads, got {num_v_heads}")

    fits = key_dim <= 4096 and num_v_heads * key_dim < 2**30
    limit = None if fits else "the kernel takes K up to 4096, and fewer than 2**30 elements a token"
    if not has_kernel(op, q, k, limit=limit):
        return reference.gdn_qk_map(q, k, num_v_heads)
    q_mapped, k_mapped = torch.ops.mindspeed_ops.gdn_qk_map(*of_one_type(q, k), num_v_heads // key_heads)
    return q_mapped.to(q.dtype), k_mapped.to(k.dtype)
