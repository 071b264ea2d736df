"""The convolution and the delta rule, called as transformers' layers call their own."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...ops.convolution import causal_conv1d
from ...ops.decode import fused_recurrent_gated_delta_rule
from ...ops.delta_rule import chunk_gated_delta_rule
from ._choice import needs_gradient, type_on_cube

# The keyword that carries cube_dtype.
MARK = "mindspeed_ops_cube_dtype"


def _in_one_row(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return x if cu_seqlens is None else x.flatten(0, 1)[None]


def convolve(
    hidden_states: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, cu_seqlens: Tensor | None
) -> Tensor:
    """hidden_states is `[B, D, T]`, and weight `[W, D]`."""
    x = hidden_states.transpose(1, 2)
    y = causal_conv1d(_in_one_row(x, cu_seqlens), weight, bias, activation=activation, cu_seqlens=cu_seqlens)[0]
    return y.view(x.shape).transpose(1, 2)


def chunked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    if initial_state is not None and needs_gradient(query, key, value, g, beta, initial_state):
        # The cache overwrites its state before the backward reads it.
        initial_state = initial_state.clone()
    dtype = type_on_cube(query, kwargs[MARK])
    q, k, v = (_in_one_row(x.to(dtype), cu_seqlens) for x in (query, key, value))
    g, beta = _in_one_row(g, cu_seqlens), _in_one_row(beta, cu_seqlens)
    o, final_state = chunk_gated_delta_rule(
        q, k, v, g, beta, None, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, chunk_size
    )
    return o.view(value.shape).to(query.dtype), final_state


def recurrent(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Only a layer with a cache comes here, so the batch is not packed."""
    options: dict[str, Any] = {
        "initial_state": initial_state,
        "output_final_state": output_final_state,
        "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel,
    }
    if needs_gradient(query, key, value, g, beta, initial_state):
        return chunked(query, key, value, g, beta, **options, **kwargs)
    return fused_recurrent_gated_delta_rule(query, key, value, g, beta, **options)
