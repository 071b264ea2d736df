"""Layers of full attention. Their own forward runs, on our rotary embedding and, if asked for, our attention."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._dispatch import outside_the_graph
from . import _attention
from ._adapter import Adapter, LeftAlone, Part
from ._choice import type_for
from ._rotary import Rotary
from ._swap import ConfigView, globals_called_by, replace_forward

MASK_MAKERS = ("create_causal_mask", "create_sliding_window_causal_mask")


@dataclass(frozen=True)
class _OurAttention:
    """It stands in for transformers' table of attention functions, and for the function that a layer finds there."""

    cube_dtype: torch.dtype | None

    def get_interface(self, *_: object) -> _OurAttention:
        return self

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("cu_seqlens") is not None:
            kwargs["cu_seq_lens_q"] = kwargs["cu_seq_lens_k"] = kwargs["cu_seqlens"]
        dtype = type_for("flash_attn_func", value, self.cube_dtype)
        out, weights = _attention.attention_forward(layer, query, key, value.to(dtype), *args, **kwargs)
        return out.to(value.dtype), weights


class _AttentionConfig(ConfigView):
    @property
    def _attn_implementation(self) -> str:
        return _register()


@outside_the_graph
def _register() -> str:
    _attention.register()
    return _attention.NAME


@dataclass(frozen=True)
class _OurMask:
    maker: str

    def __call__(self, config: Any, **kwargs: Any) -> Any:
        from transformers import masking_utils

        return getattr(masking_utils, self.maker)(config=_AttentionConfig(config), **kwargs)


def _cannot_attend(part: Part, reason: object) -> ValueError:
    """A layer and the masks that it gets must agree, so none is left alone."""
    return ValueError(f"patch_transformers: attention=True cannot serve this {type(part.module).__name__}: {reason}")


def make_our_masks(part: Part) -> None:
    """For a stack of layers."""
    makers = {name: _OurMask(name) for name in MASK_MAKERS if name in globals_called_by(part.known)}
    try:
        if not makers:
            raise LeftAlone(f"its forward does not use {MASK_MAKERS[0]}")
        replace_forward(part.module, part.rebound(makers))
    except LeftAlone as reason:
        raise _cannot_attend(part, reason) from reason


def keep_padding_mask(attention_mask: Tensor | None, **_: Any) -> Tensor | None:
    """For a static cache, `generate()` would make the masks beforehand, as the config's attention takes them."""
    return attention_mask


class SelfAttention(Adapter):
    def __init__(self, is_dense: bool = True, **rotaries: Rotary) -> None:
        """Each further keyword names a function of the model's file."""
        self.is_dense, self.rotaries = is_dense, rotaries

    def _patch(self, part: Part, names: dict[str, Any]) -> None:
        theirs = globals_called_by(part.known)
        for name, rotary in self.rotaries.items():
            if name not in theirs:
                raise LeftAlone(f"its forward does not use {name}")
            rotary.require_match(theirs[name])
        replace_forward(part.module, part.rebound(self.rotaries | names))

    def apply(self, part: Part) -> str | None:
        if not (part.request.attention and self.is_dense):
            if not self.rotaries:
                raise LeftAlone("it is patched with attention=True")
            self._patch(part, {})
            return "apply_rotary" + ", and its own sparse attention" * (not self.is_dense)
        code = inspect.unwrap(part.known.forward).__code__
        try:
            if "get_interface" not in code.co_names:
                raise LeftAlone("it does not take its attention from transformers' table")
            has_window = getattr(part.module.config, "sliding_window", None)
            if has_window and "sliding_window" not in (*code.co_names, *code.co_consts):
                raise LeftAlone("only its mask tells the sliding window")
            self._patch(part, {"ALL_ATTENTION_FUNCTIONS": _OurAttention(part.request.cube_dtype)})
        except LeftAlone as reason:
            raise _cannot_attend(part, reason) from reason
        return "apply_rotary, " * bool(self.rotaries) + "flash_attn_func"
