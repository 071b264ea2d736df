"""Layers of linear attention, with and without a cache. Their own forward runs, on our convolution and delta rule."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from torch import nn

from ..._core import checks as check
from ..._core.packing import KEYWORDS, offsets_in, without
from ._adapter import Adapter, LeftAlone, Part
from ._delta_rule import GatedDeltaRule, convolve, convolve_step, convolve_with_cache
from ._layer_functions import holds_its_functions, keywords_of_the_block, patch_layer_functions
from ._mixer import mixer_for
from ._rebinding import by_name, globals_called_by
from ._swap import replace_forward, wrap_forward


def _enter(names: tuple[str, ...], _: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = by_name(names, args, kwargs)
    # The layer hands cu_seq_lens_q to the delta rule as cu_seqlens, and so cannot take that name itself.
    return forward(*args, **without(kwargs, KEYWORDS), cu_seq_lens_q=offsets_in(call, call["hidden_states"]))


def _refuse_packing(reason: str, layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any({**keywords_of_the_block(), **kwargs}.get(name) is not None for name in KEYWORDS):
        raise ValueError(f"this {type(layer).__name__} is not patched, and would mix packed sequences: {reason}")
    return forward(*args, **kwargs)


def _patch_file_functions(part: Part, rule: GatedDeltaRule) -> None:
    ours: dict[str, Any] = {rule.theirs[0]: rule.chunked, rule.theirs[1]: rule.recurrent}
    # In some versions the layer keeps the convolution's cache itself.
    if "causal_conv1d_fn" in globals_called_by(part.known):
        ours |= {"causal_conv1d_fn": convolve, "causal_conv1d_update": convolve_step}
    else:
        ours["causal_conv1d_forward"] = convolve_with_cache
        part.relies_on(part.file, "causal_conv1d_fn")
        if owner := part.owner_of(part.file.get("causal_conv1d_fn")):
            raise LeftAlone(f"{owner} has replaced causal_conv1d_fn")
    theirs = part.rebound(ours)
    replace_forward(part.module, mixer_for(part, theirs, convolve, rule.chunked) or theirs)
    wrap_forward(part.module, functools.partial(_enter, part.argument_names))


def _skips_recompute(part: Part) -> bool:
    if part.request.skip_recompute is not None or part.parent is None:
        return bool(part.request.skip_recompute)
    part.relies_on(vars(part.parent), "gradient_checkpointing")
    return bool(getattr(part.parent, "gradient_checkpointing", False))


@dataclass(frozen=True)
class LinearAttention(Adapter):
    rule: type[GatedDeltaRule] = GatedDeltaRule

    mixes_tokens = True

    def apply(self, part: Part) -> str | None:
        layer, rule = part.module, self.rule(part.request.cube_dtype, _skips_recompute(part))
        activation = getattr(layer, "activation", "silu")
        check.one_of("patch_transformers", "the model's hidden_act", activation, ("silu", "swish"))
        try:
            (patch_layer_functions if holds_its_functions(layer) else _patch_file_functions)(part, rule)
        except LeftAlone as reason:
            if not part.request.is_automatic:
                wrap_forward(layer, functools.partial(_refuse_packing, str(reason)))
            raise
        return f"causal_conv1d, {rule.by_chunk.__name__}"
