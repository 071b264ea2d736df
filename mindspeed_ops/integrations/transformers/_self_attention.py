"""Layers of full attention. Their own forward runs, on our rotary embedding and, if asked for, our attention."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.dispatch import outside_the_graph
from ._adapter import Adapter, LeftAlone, Part
from ._attention import attention_forward
from ._choice import type_for
from ._foreign import MASK_MAKERS
from ._masks import NAME, attention_mask_for
from ._rebinding import ConfigView, globals_called_by, plain_forward
from ._rotary import Rotary
from ._swap import replace_forward


@dataclass(frozen=True)
class _OurAttention:
    """It stands in for transformers' table of attention functions, and for the function that a layer finds there."""

    cube_dtype: torch.dtype | None

    def get_interface(self, *_: object) -> _OurAttention:
        return self

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        dtype = type_for("flash_attn_func", value, self.cube_dtype)
        out, weights = attention_forward(layer, query, key, value.to(dtype), *args, **kwargs)
        return out.to(value.dtype), weights


class _AttentionConfig(ConfigView):
    @property
    def _attn_implementation(self) -> str:
        return _register()


@outside_the_graph
def _register() -> str:
    from transformers import AttentionMaskInterface

    AttentionMaskInterface.register(NAME, attention_mask_for)
    return NAME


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

    def _rotaries(self, part: Part) -> tuple[dict[str, Any], str | None]:
        """Ours, or else none and the reason."""
        theirs = globals_called_by(part.known)
        part.relies_on(part.file, "rotate_half")
        try:
            for name in self.rotaries:
                if name not in theirs:
                    raise LeftAlone(f"its forward does not use {name}")
                if owner := part.owner_of(theirs[name]):
                    raise LeftAlone(f"{owner} has replaced {name}")
            return {name: rotary.matching(theirs[name]) for name, rotary in self.rotaries.items()}, None
        except LeftAlone as reason:
            return {}, str(reason)

    def apply(self, part: Part) -> str | None:
        rotaries, reason = self._rotaries(part)
        if not (part.request.attention and self.is_dense):
            part.require_known_forward()
            if not rotaries:
                raise LeftAlone(reason or "it is patched with attention=True")
            replace_forward(part.module, part.rebound(rotaries))
            return "apply_rotary" + ", and its own sparse attention" * (not self.is_dense)
        try:
            part.require_known_forward()
            if "get_interface" not in plain_forward(part.known).__code__.co_names:
                raise LeftAlone("it does not take its attention from transformers' table")
            ours = rotaries | {"ALL_ATTENTION_FUNCTIONS": _OurAttention(part.request.cube_dtype)}
            replace_forward(part.module, part.rebound(ours))
        except LeftAlone as error:
            raise _cannot_attend(part, error) from error
        return "apply_rotary, " * bool(rotaries) + "flash_attn_func" + f" ({reason})" * bool(reason)
