"""Gated DeltaNet layers that hold their functions as attributes, as in transformers 5.2.

Such a layer takes no keywords, so a packed batch's boundaries reach its functions through the thread.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.decode import causal_conv1d_update
from ._adapter import Adapter, Part
from ._choice import needs_gradient
from ._delta_rule import GatedDeltaRule, convolve
from ._packing import KEYWORDS, offsets_in, without
from ._swap import by_name, replace, wrap_forward

ATTRIBUTES = ("causal_conv1d_fn", "causal_conv1d_update", "chunk_gated_delta_rule", "recurrent_gated_delta_rule")
_running = threading.local()


def _enter_block(_: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    _running.keywords = {name: kwargs.get(name) for name in KEYWORDS}
    try:
        return forward(*args, **kwargs)
    finally:
        _running.keywords = {}


def _enter_layer(names: tuple[str, ...], layer: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = {**getattr(_running, "keywords", {}), **by_name(names, args, kwargs)}
    _running.cu_seqlens = offsets_in(call, call["hidden_states"])
    # The layer reads the weight of its Conv1d without calling it, and so passes accelerate's offloading by.
    offloading = getattr(layer.conv1d, "_hf_hook", None)
    if offloading is not None:
        offloading.pre_forward(layer.conv1d)
    try:
        return forward(*args, **without(kwargs, KEYWORDS))
    finally:
        _running.cu_seqlens = None
        if offloading is not None:
            offloading.post_forward(layer.conv1d, ())


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, seq_idx: None = None) -> Tensor:
    return convolve(x, weight.t(), bias, activation, getattr(_running, "cu_seqlens", None))


def _update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    if state.dtype == x.dtype and not needs_gradient(x, state, weight, bias):
        return causal_conv1d_update(x.mT, state, weight.t(), bias, activation).mT
    inputs = torch.cat([state, x], dim=2)
    state.copy_(inputs[..., -state.shape[2] :])
    return convolve(inputs, weight.t(), bias, activation, None)[..., -x.shape[2] :].to(x.dtype)


def _chunked(rule: GatedDeltaRule, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    kwargs["cu_seqlens"] = getattr(_running, "cu_seqlens", None)
    return rule.chunked(*args, **kwargs)


def holds_its_functions(layer: nn.Module) -> bool:
    return all(name in vars(layer) for name in ATTRIBUTES)


def patch_layer_functions(part: Part, rule: GatedDeltaRule) -> None:
    ours = _convolve, _update, functools.partial(_chunked, rule), rule.recurrent
    for name, function in zip(ATTRIBUTES, ours, strict=True):
        replace(part.module, name, function)
    wrap_forward(part.module, functools.partial(_enter_layer, part.argument_names))


class DeltaNetBlock(Adapter):
    """The decoder block around such a layer gets the model's keywords, and passes none on."""

    def apply(self, part: Part) -> str | None:
        if any(map(holds_its_functions, part.module.children())):
            wrap_forward(part.module, _enter_block)
        return None
