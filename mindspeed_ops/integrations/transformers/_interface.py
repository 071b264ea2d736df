"""`attn_implementation="mindspeed_ops"`, for any model of transformers whose attention can be ours."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from torch import nn

from ..._core.dispatch import outside_the_graph
from ..._core.packing import FLASH_KEYWORDS, KEYWORDS, offsets_of, read_sequences, restarting, without
from ._attention import REFUSED, attention_forward
from ._masks import NAME, attention_mask_for, packed_as
from ._rebinding import by_name, positional_names
from ._stack import Packing, is_packed, refuse_weights, tokens_in
from ._swap import CHANGES
from ._watch import is_model

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def _cannot_serve(model: Any, reason: str = "it does not take its attention from transformers' table") -> ValueError:
    return ValueError(f'attn_implementation="{NAME}" cannot serve {type(model).__name__}: {reason}')


@functools.cache
def _unknown_options(file: str) -> list[str]:
    """Those that a model's own eager attention takes, and ours would pass over."""
    eager = getattr(sys.modules.get(file), "eager_attention_forward", attention_forward)
    ours = {*inspect.signature(attention_forward).parameters, *REFUSED, "position_bias", "indices"}
    options = list(inspect.signature(eager).parameters.values())[5:]
    return [option.name for option in options if option.name not in ours and option.kind is not option.VAR_KEYWORD]


@functools.cache
def _asks_the_table(kind: Any) -> bool:
    methods = (
        inspect.unwrap(method)
        for base in kind.__mro__
        if base.__name__ != "PreTrainedModel"
        for method in vars(base).values()
        if callable(method)
    )
    return any(
        "ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names for method in methods if inspect.isfunction(method)
    )


def _attends(module: Any) -> bool:
    return _asks_the_table(module.__class__)


def _require_served(model: Any) -> None:
    """A tower for images or sound may keep its own attention."""
    reads_text = "input_ids" in positional_names(type(model))
    if reads_text and not any(_attends(module) for module in model.modules()):
        raise _cannot_serve(model)
    if unknown := _unknown_options(type(model).__module__):
        raise _cannot_serve(model, f"its attention takes {unknown[0]}")


def _holds_attention(module: nn.Module) -> bool:
    return any(_attends(part) or _holds_attention(part) for part in module.children() if not is_model(part))


@outside_the_graph
def _mindspeed_stack_arguments(model: Any) -> tuple[str, ...]:
    """The parameters of its forward if it holds the layers itself, and no patch reads its calls already."""
    _require_served(model)
    swap = vars(model)[CHANGES].swap if CHANGES in vars(model) else None
    is_patched = swap is not None and isinstance(swap.wrapper, Packing)
    return positional_names(type(model)) if _holds_attention(model) and not is_patched else ()


@outside_the_graph
def _mindspeed_mixes_beside_attention(model: Any) -> bool:
    return (
        getattr(model, "_is_stateful", False)
        or not ATTENTION_LAYERS.issuperset(getattr(model.config, "layer_types", None) or ())
        # MobileBERT's embedding of a token holds its neighbours.
        or getattr(model.config, "trigram_input", False)
        or any(isinstance(module, nn.Conv1d) for module in model.modules())
    )


def _obstacle(model: Any, names: tuple[str, ...], call: dict[str, Any]) -> str | None:
    """Why this model cannot keep packed sequences apart through its attention alone."""
    name = type(model).__name__
    if model._mindspeed_mixes_beside_attention():
        return f"{name} has layers that would mix packed sequences: use patch_transformers, or pass one a row"
    if "position_ids" not in names or call.get("encoder_hidden_states") is not None:
        return f"{name} would mix packed sequences: pass one a row"
    if call.get("position_ids") is None and not getattr(model.config, "rope_parameters", None):
        return f"{name} needs the position_ids of packed sequences"
    return None


def _call(model: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    refuse_weights(model, kwargs)
    names = model._mindspeed_stack_arguments()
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

    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init
    call = PreTrainedModel.__call__

    @functools.wraps(choose)
    def get_correct_attn_implementation(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen, file = choose(self, *args, **kwargs), dir(sys.modules.get(type(self).__module__))
        # An older model looks the name up in a table of its own, while it is built.
        if chosen == NAME and any(name.endswith("_ATTENTION_CLASSES") for name in file):
            raise _cannot_serve(self)
        return chosen

    @functools.wraps(finish)
    def post_init(self: Any) -> None:
        if self.config._attn_implementation == NAME:
            _require_served(self)
        finish(self)

    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.config._attn_implementation != NAME:
            return call(self, *args, **kwargs)
        return _call(self, functools.partial(call, self), args, kwargs)

    PreTrainedModel.get_correct_attn_implementation = get_correct_attn_implementation
    PreTrainedModel._mindspeed_stack_arguments = _mindspeed_stack_arguments
    PreTrainedModel._mindspeed_mixes_beside_attention = _mindspeed_mixes_beside_attention
    PreTrainedModel.post_init, PreTrainedModel.__call__ = post_init, __call__


def register() -> None:
    """Registers our attention with transformers, so that any model accepts `attn_implementation="mindspeed_ops"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, attention_mask_for)
    _guard_models()
