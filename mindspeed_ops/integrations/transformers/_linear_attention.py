"""Layers of linear attention, with and without a cache. Their own forward runs, on our convolution and delta rule."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from torch import nn

from ... import _checks as check
from ._adapter import Adapter, LeftAlone, Part
from ._delta_rule import GatedDeltaRule, convolve_with_cache
from ._layer_functions import holds_its_functions, patch_layer_functions
from ._packing import KEYWORDS, offsets_in, without
from ._swap import by_name, replace_forward, wrap_forward


def _enter(names: tuple[str, ...], _: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = by_name(names, args, kwargs)
    # The layer hands cu_seq_lens_q to the delta rule as cu_seqlens, and so cannot take that name itself.
    return forward(*args, **without(kwargs, KEYWORDS), cu_seq_lens_q=offsets_in(call, call["hidden_states"]))


def _refuse_packing(reason: str, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any(kwargs.get(name) is not None for name in KEYWORDS):
        raise ValueError(f"this {type(layer).__name__} is not patched, and would mix packed sequences: {reason}")
    return forward(*args, **kwargs)


@dataclass(frozen=True)
class LinearAttention(Adapter):
    rule: type[GatedDeltaRule] = GatedDeltaRule

    def apply(self, part: Part) -> str | None:
        layer, rule = part.module, self.rule(part.request.cube_dtype)
        check.one_of("patch_transformers", "the model's hidden_act", layer.activation, ("silu", "swish"))
        if holds_its_functions(layer):
            patch_layer_functions(part, rule)
        else:
            ours = {"causal_conv1d_forward": convolve_with_cache, rule.theirs[0]: rule.chunked}
            try:
                replace_forward(layer, part.rebound(ours | {rule.theirs[1]: rule.recurrent}))
            except LeftAlone as reason:
                wrap_forward(layer, functools.partial(_refuse_packing, str(reason)))
                raise
            wrap_forward(layer, functools.partial(_enter, part.argument_names))
        return f"causal_conv1d, {rule.by_chunk.__name__}"
