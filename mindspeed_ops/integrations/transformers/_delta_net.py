"""Gated DeltaNet layers, with and without a cache.

transformers 5.27 keeps their functions in module globals that all models share, and passes a layer's keywords on to
them. A patched layer adds MARK to its keywords, and a call without it goes where it went before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.decode import causal_conv1d_update
from ._choice import needs_gradient
from ._delta_rule import MARK, chunked, convolve, recurrent
from ._layer_functions import holds_its_functions, patch_layer_functions
from ._packing import KEYWORDS, offsets_in
from ._swap import by_name, find, modelling_of, positional_names, rewrite_calls, share, unrecognised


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
    y = convolve(hidden_states, weight, bias, activation, cu_seq_lens_q)
    return y if cache is None else y[..., -tokens:]


OURS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve,
    "torch_chunk_gated_delta_rule": chunked,
    "torch_recurrent_gated_delta_rule": recurrent,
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
    call = by_name(names, args, kwargs)
    # The layer hands cu_seq_lens_q to the delta rule as cu_seqlens, and so cannot take that name itself.
    others = {name: value for name, value in kwargs.items() if name not in KEYWORDS}
    return args, {**others, "cu_seq_lens_q": offsets_in(call, call["hidden_states"]), MARK: cube_dtype}


def patch_delta_nets(model: nn.Module, cube_dtype: torch.dtype | None, undo: ExitStack) -> None:
    for layer in find(model, "GatedDeltaNet"):
        if holds_its_functions(layer):
            patch_layer_functions(model, layer, cube_dtype, undo)
            continue
        modelling = modelling_of(layer)
        if missing := [name for name in OURS if not hasattr(modelling, name)]:
            raise unrecognised(layer, f"it holds no functions of its own, and its file has no {missing[0]}")
        share(modelling, functools.partial(_install_routers, modelling), undo)
        rewrite_calls(layer, functools.partial(_mark_call, positional_names(layer), cube_dtype), undo)
