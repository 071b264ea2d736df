"""The convolution and the delta rule of a gated DeltaNet layer, with and without a cache.

transformers keeps these functions in module globals that all models share, and passes a layer's keywords on to them.
A patched layer adds MARK to its keywords, and a call without it goes where it went before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.convolution import causal_conv1d
from ...ops.decode import causal_conv1d_update, fused_recurrent_gated_delta_rule
from ...ops.delta_rule import chunk_gated_delta_rule
from ._choice import needs_gradient, type_on_cube
from ._packing import KEYWORDS, offsets_in
from ._swap import find, modelling_of, positional_names, rewrite_calls, share

MARK = "mindspeed_ops_cube_dtype"


def _in_one_row(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return x if cu_seqlens is None else x.flatten(0, 1)[None]


def _convolve(
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    cu_seq_lens_q: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """hidden_states is `[B, D, T]`."""
    tokens, weight, bias = hidden_states.shape[2], conv1d.weight.squeeze(1).t(), conv1d.bias
    if cache is not None:
        state = cache.get_conv_state(layer_idx, state_idx=state_idx)
        is_step = tokens == 1 and state is not None and state.dtype == hidden_states.dtype
        if (
            is_step
            and not cache.is_recording_past(layer_idx)
            and not needs_gradient(hidden_states, state, weight, bias)
        ):
            y = causal_conv1d_update(hidden_states[..., 0], state, weight, bias, activation)
            cache.increase_count(layer_idx, state_idx)
            return y[..., None]
        # This puts the earlier tokens in front.
        hidden_states = cache.update_conv_state(
            hidden_states, layer_idx, state_idx=state_idx, conv_kernel_size=weight.shape[0]
        )
    x = hidden_states.transpose(1, 2)
    y = causal_conv1d(_in_one_row(x, cu_seq_lens_q), weight, bias, activation=activation, cu_seqlens=cu_seq_lens_q)[0]
    y = y.view(x.shape).transpose(1, 2)
    return y if cache is None else y[..., -tokens:]


def _chunked(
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


def _recurrent(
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
        return _chunked(query, key, value, g, beta, **options, **kwargs)
    return fused_recurrent_gated_delta_rule(query, key, value, g, beta, **options)


OURS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": _chunked,
    "torch_recurrent_gated_delta_rule": _recurrent,
}


def _router(ours: Callable[..., Any], theirs: Any) -> object:
    class Router:
        def __new__(cls) -> Any:
            # With the `kernels` package installed, unpickling any model calls the type of this global.
            return type(theirs)()

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return (ours if MARK in kwargs else theirs)(*args, **kwargs)

    return object.__new__(Router)


def _restore(modelling: Any, name: str, router: object, theirs: object) -> None:
    # Whoever has replaced the router since keeps their function.
    if getattr(modelling, name) is router:
        setattr(modelling, name, theirs)


def _install_routers(modelling: Any, undo: ExitStack) -> None:
    for name, ours in OURS.items():
        theirs = getattr(modelling, name)
        setattr(modelling, name, router := _router(ours, theirs))
        undo.callback(_restore, modelling, name, router, theirs)


def _mark_call(
    names: tuple[str, ...], cube_dtype: torch.dtype | None, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    call = {**dict(zip(names, args, strict=False)), **kwargs}
    # The layer hands cu_seq_lens_q to the delta rule as cu_seqlens, and so cannot take that name itself.
    others = {name: value for name, value in kwargs.items() if name not in KEYWORDS}
    return args, {**others, "cu_seq_lens_q": offsets_in(call, call["hidden_states"]), MARK: cube_dtype}


def patch_delta_nets(model: nn.Module, cube_dtype: torch.dtype | None, undo: ExitStack) -> None:
    for layer in find(model, "GatedDeltaNet"):
        modelling = modelling_of(layer)
        share(modelling, functools.partial(_install_routers, modelling), undo)
        rewrite_calls(layer, functools.partial(_mark_call, positional_names(layer), cube_dtype), undo)
