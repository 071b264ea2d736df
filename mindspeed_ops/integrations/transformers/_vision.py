"""The module that holds a vision tower and a stack of text layers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.packing import FLASH_KEYWORDS, KEYWORDS, can_look, refuse, without
from ._adapter import Adapter, Part
from ._context_parallel import cannot_cut, cut_calls
from ._rebinding import by_name
from ._stack import FOR_THE_TEXT
from ._swap import wrap_forward


def _is_padding_mask(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 2


class VisionAndText(Adapter):
    """It gives its keywords to both parts, and the tower would take the text's boundaries for those of its images."""

    def mask_for_the_text(self, call: dict[str, Any], is_automatic: bool) -> dict[str, Any]:
        """The keyword, if the stack must get the caller's mask and not what this module makes of it."""
        mask = call.get("attention_mask")
        return {"attention_mask": mask} if _is_padding_mask(mask) else {}

    def _enter(
        self, names: tuple[str, ...], is_automatic: bool, _: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        call = by_name(names, args, kwargs)
        packing = {name: call[name] for name in (*KEYWORDS, *FLASH_KEYWORDS) if call.get(name) is not None}
        call, mask = without(call, packing), call.get("attention_mask")
        packing |= self.mask_for_the_text(call, is_automatic)
        if mask is not None and _is_padding_mask(mask) and mask.dtype != torch.bool:
            # It works the positions out from a mask of ones and zeros.
            call["attention_mask"] = mask.clamp(max=1)
        return forward(**call, **({FOR_THE_TEXT: packing} if packing else {}))

    def apply(self, part: Part) -> str | None:
        if part.request.context_parallel is None:
            wrap_forward(part.module, functools.partial(self._enter, part.argument_names, part.request.is_automatic))
        else:
            cut_calls(part, part.request.context_parallel)
        return None


class Gemma3VisionAndText(VisionAndText):
    """It makes the stack's masks itself, since the tokens of an image see each other. Only images need those."""

    def mask_for_the_text(self, call: dict[str, Any], is_automatic: bool) -> dict[str, Any]:
        mask, kinds = call.get("attention_mask"), call.get("token_type_ids")
        if mask is not None and not _is_padding_mask(mask):
            return {}
        if kinds is None or (can_look(kinds) and not kinds.any()):
            return {"attention_mask": mask}
        if mask is not None and not is_automatic:
            refuse(mask > 1, "beside images, Gemma 3 would mix the sequences that attention_mask numbers")
        return {}

    def apply(self, part: Part) -> str | None:
        if part.request.context_parallel is not None:
            raise cannot_cut(part.module, "it makes its own masks, so pass its language model")
        return super().apply(part)
