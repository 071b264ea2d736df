"""`attn_implementation="mindspeed_ops"`, for any model of transformers whose attention can be ours."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from ..._dispatch import outside_the_graph
from ._attention import attention_forward
from ._masks import NAME, attention_mask_for, packed_as
from ._packing import FLASH_KEYWORDS, KEYWORDS, offsets_of, read_sequences, restarting, without
from ._rebinding import by_name, positional_names
from ._stack import Packing, is_packed, refuse_weights, tokens_in
from ._swap import CHANGES

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def _require_served(model: Any) -> None:
    if not model._can_set_attn_implementation():
        raise ValueError(
            f'attn_implementation="{NAME}" cannot serve {type(model).__name__}: '
            "it does not take its attention from transformers' table"
        )


@outside_the_graph
def _stack_arguments(model: Any) -> tuple[str, ...]:
    """The parameters of its forward if it holds the layers itself, and no patch reads its calls already."""
    from transformers import PreTrainedModel

    _require_served(model)
    swap = vars(model)[CHANGES].swap if CHANGES in vars(model) else None
    is_patched = swap is not None and isinstance(swap.wrapper, Packing)
    if is_patched or any(isinstance(inner, PreTrainedModel) for inner in model.modules() if inner is not model):
        return ()
    return positional_names(type(model))


@outside_the_graph
def _mixes_beside_attention(model: Any) -> bool:
    kinds = set(getattr(model.config, "layer_types", None) or ())
    return (
        getattr(model, "_is_stateful", False)
        or kinds > ATTENTION_LAYERS & kinds
        or any(isinstance(m, nn.Conv1d) for m in model.modules())
    )


def _obstacle(model: Any, names: tuple[str, ...], call: dict[str, Any]) -> str | None:
    """Why this model cannot keep packed sequences apart through its attention alone."""
    name = type(model).__name__
    if _mixes_beside_attention(model):
        return f"{name} has layers that would mix packed sequences: use patch_transformers, or pass one a row"
    if "position_ids" not in names or call.get("encoder_hidden_states") is not None:
        return f"{name} would mix packed sequences: pass one a row"
    if call.get("position_ids") is None and not getattr(model.config, "rope_parameters", None):
        return f"{name} needs the position_ids of packed sequences"
    return None


def _call(model: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    refuse_weights(model, kwargs)
    names = _stack_arguments(model)
    call = by_name(names, args, kwargs)
    tokens = tokens_in(call) if "attention_mask" in names and len(args) <= len(names) else None
    if tokens is None:
        return forward(*args, **kwargs)
    sequences = read_sequences(call, tokens)
    if (
        sequences is None
        or sequences.is_in_mask
        or not is_packed(model, call, sequences, _obstacle(model, names, call))
    ):
        return forward(*args, **kwargs)
    starts = sequences.starts()
    call = {**without(call, KEYWORDS + FLASH_KEYWORDS), "attention_mask": None}
    if "use_cache" in names:
        call["use_cache"] = False
    if call.get("position_ids") is None:
        call["position_ids"] = restarting(None, starts).to(tokens.device)
    return packed_as(offsets_of(starts).to(tokens.device), model, forward, call)


@functools.cache
def _guard_models() -> None:
    """transformers checks no model against an attention that others register, and tells it nothing of a call."""
    from transformers import PreTrainedModel

    choose, call = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.__call__

    @functools.wraps(choose)
    def get_correct_attn_implementation(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (chosen := choose(self, *args, **kwargs)) == NAME:
            _require_served(self)
        return chosen

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != NAME:
            return call(self, *args, **kwargs)
        return _call(self, functools.partial(call, self), args, kwargs)

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation
    PreTrainedModel.__call__ = __call__


def register() -> None:
    """After this, a model of transformers takes `attn_implementation="mindspeed_ops"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, attention_mask_for)
    _guard_models()
