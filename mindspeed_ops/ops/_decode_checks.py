"""What the delta rule's operators check and convert alike."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _checks as check


def state_pool(op: str, name: str, pool: Tensor, rows: int, state_indices: Tensor | None) -> None:
    """What state_indices holds is checked later, and only where that needs no wait for a device."""
    if state_indices is not None:
        check.tensor(op, "state_indices", state_indices, beside=pool, shape=[rows], dtypes=check.INDEX_TYPES)
    elif pool.shape[0] != rows:
        raise ValueError(
            f"{op}: without state_indices, {name} must have a slot for each of the {rows} rows, got {list(pool.shape)}"
        )
    # A backward through an output raises. One through the pool would pass over this change without a word.
    if pool.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"{op} has no gradient, and {name} requires one: call it under torch.no_grad()")


def gate_inputs(op: str, b: Tensor, a: Tensor, A_log: Tensor, dt_bias: Tensor) -> None:
    check.tensor(op, "a", a, beside=b, shape=b.shape)
    check.tensor(op, "A_log", A_log, beside=b, shape=b.shape[-1:])
    check.tensor(op, "dt_bias", dt_bias, beside=b, shape=b.shape[-1:])


def optional_scale(op: str, scale: object) -> None:
    if scale is not None and not isinstance(scale, int | float):
        raise TypeError(f"{op}: scale must be a number or None, got {type(scale).__name__}")


def delta_rule_inputs(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: object,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    check.tensor(op, "q", q, dims="B,T,Hk,K")
    check.tensor(op, "k", k, beside=q, shape=q.shape)
    check.tensor(op, "v", v, beside=q, dims="B,T,Hv,V")
    batch, tokens, key_heads, key_dim = q.shape
    heads, value_dim = v.shape[2:]
    if key_heads < 1 or key_dim < 1:
        raise ValueError(f"{op}: q must have Hk and K above zero, got shape {list(q.shape)}")
    if v.shape[:2] != q.shape[:2] or heads % key_heads != 0:
        raise ValueError(
            f"{op}: v must have shape [{batch}, {tokens}, Hv, V] with Hv a multiple of {key_heads}, got {list(v.shape)}"
        )
    check.tensor(op, "g", g, beside=q, shape=v.shape[:3])
    check.tensor(op, "beta", beta, beside=q, shape=v.shape[:3])
    optional_scale(op, scale)
    state_shape = [check.sequence_count(op, q, cu_seqlens), heads, key_dim, value_dim]
    check.optional(op, "initial_state", initial_state, beside=q, shape=state_shape)


def count(op: str, name: str, value: object) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{op}: {name} must be an integer, got {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{op}: {name} must be above zero, got {value}")


def of_one_type(*activations: Tensor) -> list[Tensor]:
    same = all(tensor.dtype == activations[0].dtype for tensor in activations)
    return [tensor if same else tensor.float() for tensor in activations]


def beside(x: Tensor, *others: Tensor) -> list[Tensor]:
    """Each in the type of x, or in float32."""
    return [tensor if tensor.dtype == x.dtype else tensor.float() for tensor in others]
