"""Layers of full attention. Their own forward runs, on our rotary embedding and, if asked for, our attention."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.dispatch import count_fallback, outside_the_graph
from ..._core.tensors import CUBE_TYPES
from ._adapter import Adapter, CannotAttend, LeftAlone, Part, Request
from ._attention import attention_forward
from ._choice import type_for, type_on_cube
from ._context_parallel import cannot_cut
from ._foreign import MASK_MAKERS
from ._masks import NAME, KeyPattern, attention_mask_for
from ._rebinding import ConfigView, globals_called_by, plain_forward
from ._rotary import Rotary
from ._swap import replace_forward


def _attend(
    cube_dtype: torch.dtype | None, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **kwargs: Any
) -> Any:
    out, weights = attention_forward(layer, q, k, v.to(type_for("flash_attn_func", v, cube_dtype)), *args, **kwargs)
    return out.to(v.dtype), weights


def _attend_as_masked(
    theirs: Any, layer: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, /, **kwargs: Any
) -> Any:
    """The stack decides at each call. Its masks tell the layers, also when those are computed again."""
    if isinstance(mask, KeyPattern):
        return _attend(None, layer, q, k, v, mask, **kwargs)
    return theirs(layer, q, k, v, mask, **kwargs)


@dataclass(frozen=True)
class _OurAttention:
    """It stands in for transformers' table of attention functions."""

    request: Request

    def get_interface(self, name: str, eager: Any) -> Any:
        if not self.request.is_automatic:
            return functools.partial(_attend, self.request.cube_dtype)
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        return functools.partial(_attend_as_masked, ALL_ATTENTION_FUNCTIONS.get_interface(name, eager))


class _AttentionConfig(ConfigView):
    @property
    def _attn_implementation(self) -> str:
        return _register()


@outside_the_graph
def _register() -> str:
    from transformers import AttentionMaskInterface

    AttentionMaskInterface.register(NAME, attention_mask_for)
    return NAME


def _is_for_the_cube(embeddings: Tensor) -> bool:
    if (dtype := type_on_cube(embeddings, None)) not in CUBE_TYPES:
        count_fallback(f"attention stays transformers' own: the call has {dtype}, and no autocast")
    return dtype in CUBE_TYPES


@dataclass(frozen=True)
class _OurMask:
    maker: str
    is_automatic: bool

    def __call__(self, config: Any, **kwargs: Any) -> Any:
        from transformers import masking_utils

        make = getattr(masking_utils, self.maker)
        if not self.is_automatic:
            return make(config=_AttentionConfig(config), **kwargs)
        if _is_for_the_cube(kwargs["inputs_embeds"]):
            if isinstance(mask := make(config=_AttentionConfig(config), **kwargs), KeyPattern):
                return mask
            count_fallback("attention stays transformers' own: the kernels take no 4-D mask")
        return make(config=config, **kwargs)


def _cannot_attend(part: Part, reason: object) -> Exception:
    """A layer and the masks that it gets must agree, so none is left alone."""
    name = type(part.module).__name__
    if part.request.is_automatic:
        return CannotAttend(f"in a {name}, {reason}")
    return ValueError(f"patch_transformers: attention=True cannot serve this {name}: {reason}")


def _why_not_ours(request: Request) -> str:
    if not request.is_automatic:
        return "it is patched with attention=True"
    return f"its attention stays: {request.attention_obstacle or 'it was to be left'}"


def make_our_masks(part: Part) -> None:
    """For a stack of layers."""
    makers = {
        name: _OurMask(name, part.request.is_automatic) for name in MASK_MAKERS if name in globals_called_by(part.known)
    }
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
    mixes_tokens = True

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
                raise LeftAlone(reason or _why_not_ours(part.request))
            replace_forward(part.module, part.rebound(rotaries))
            if not self.is_dense:
                return "apply_rotary, and its own sparse attention"
            return "apply_rotary" + f" ({_why_not_ours(part.request)})" * part.request.is_automatic
        try:
            part.require_known_forward()
            if "get_interface" not in plain_forward(part.known).__code__.co_names:
                raise LeftAlone("it does not take its attention from transformers' table")
            ours = rotaries | {"ALL_ATTENTION_FUNCTIONS": _OurAttention(part.request)}
            replace_forward(part.module, part.rebound(ours))
        except LeftAlone as error:
            raise _cannot_attend(part, error) from error
        return "apply_rotary, " * bool(rotaries) + "flash_attn_func" + f" ({reason})" * bool(reason)


class Ministral3Attention(SelfAttention):
    """It scales its queries by their positions."""

    def apply(self, part: Part) -> str | None:
        if part.request.context_parallel is not None and "position_ids" not in part.argument_names:
            raise cannot_cut(
                part.module, "in this version of transformers it scales queries by their place on the rank"
            )
        return super().apply(part)
