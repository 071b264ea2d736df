"""Layers of linear attention that hold their functions as attributes, as older versions of transformers have them.

Such a layer may take no keywords, so a packed batch's boundaries reach its functions through the thread.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

from torch import Tensor, nn

from ..._core.packing import KEYWORDS, offsets_in, without
from ._adapter import Adapter, LeftAlone, Part
from ._delta_rule import GatedDeltaRule, convolve, convolve_step
from ._mixer import mixer_for, with_taps_loaded
from ._rebinding import by_name
from ._swap import replace_forward, swap_of, their_forward, wrap_forward

_running = threading.local()


def _enter_block(_: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    _running.keywords = {name: kwargs.get(name) for name in KEYWORDS}
    try:
        return forward(*args, **kwargs)
    finally:
        _running.keywords = {}


def keywords_of_the_block() -> dict[str, Any]:
    return getattr(_running, "keywords", {})


def _enter_layer(names: tuple[str, ...], layer: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = without(by_name(names, args, kwargs), KEYWORDS)
    _running.cu_seqlens = offsets_in({**keywords_of_the_block(), **call, **kwargs}, call["hidden_states"])
    if getattr(call.get("attention_mask"), "ndim", 2) != 2:
        # The layer would take a 4-D mask for one of padding.
        call["attention_mask"] = None
    try:
        return with_taps_loaded(layer, functools.partial(forward, **call))
    finally:
        _running.cu_seqlens = None


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, **_: Any) -> Tensor:
    return convolve(x, weight, bias, activation, getattr(_running, "cu_seqlens", None))


def _chunked(rule: GatedDeltaRule, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    kwargs["cu_seqlens"] = getattr(_running, "cu_seqlens", None)
    return rule.chunked(*args, **kwargs)


def _own_forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def holds_its_functions(layer: nn.Module) -> bool:
    return "chunk_gated_delta_rule" in vars(layer)


def patch_layer_functions(part: Part, rule: GatedDeltaRule) -> None:
    layer = part.module
    ours: dict[str, Any] = {
        "chunk_gated_delta_rule": functools.partial(_chunked, rule),
        "recurrent_gated_delta_rule": rule.recurrent,
    }
    if hasattr(layer, "conv1d"):
        ours |= {"causal_conv1d_fn": _convolve, "causal_conv1d_update": convolve_step}
    part.relies_on(vars(layer), *ours)
    part.require_known_forward(may_be_wrapped=True)
    part.bypass("conv1d")
    for name in ours:
        if name not in vars(layer):
            raise part.unrecognised(f"it has no {name}")
        if owner := part.owner_of(vars(layer)[name]):
            raise LeftAlone(f"{owner} has replaced its {name}")
    for name, child in layer.named_children():
        if name.endswith("_conv1d") and type(child).__module__ != part.known.__module__:
            raise LeftAlone(f"its {name} is another package's")
    for name, function in ours.items():
        part.replace(name, function)
    if their_forward(layer) is None:
        swap_of(layer).replacement = mixer_for(part, _own_forward, _convolve, ours["chunk_gated_delta_rule"])
    wrap_forward(layer, functools.partial(_enter_layer, part.argument_names))


def _convolve_projection(
    conv: Any, hidden_states: Tensor, cache: Any = None, use_precomputed: bool = False, **_: Any
) -> tuple[Tensor, Tensor]:
    x, weight = hidden_states.mT, conv.weight.squeeze(1)
    if use_precomputed:
        state = cache.clone()
        return convolve_step(x, state, weight, conv.bias, "silu").mT, state
    state = nn.functional.pad(x, (weight.shape[1] - 1 - x.shape[2], 0))
    return _convolve(x, weight, conv.bias, "silu").mT, state


class ShortConvolution(Adapter):
    """OLMo's layer has one each for q, k and v. It returns the last inputs too, for the cache."""

    def apply(self, part: Part) -> str | None:
        part.require_known_forward()
        if "silu" not in type(part.module.act_fn).__name__.lower():
            raise part.unrecognised("its activation is not SiLU")
        replace_forward(part.module, _convolve_projection)
        return "causal_conv1d"


class DeltaNetBlock(Adapter):
    """The decoder block around such a layer gets the model's keywords, and passes none on."""

    def apply(self, part: Part) -> str | None:
        if any(map(holds_its_functions, part.module.children())):
            wrap_forward(part.module, _enter_block)
        return None
