"""What the patches of DeepSeek's sparse attention share: which calls they serve, and in which type."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.dispatch import count_fallback, with_reference
from ..._core.tensors import CUBE_TYPES
from ._adapter import LeftAlone, Part, agree, numbers, trial
from ._choice import type_for, type_on_cube
from ._foreign import foreign_attention
from ._rebinding import globals_called_by


def counts_its_tokens(part: Part) -> bool:
    """From 5.27 on, transformers gives sparse attention running counts of the real tokens as its mask."""
    return "create_compression_mask" in part.file


def require_ours_is_wanted(part: Part) -> None:
    if not counts_its_tokens(part):
        raise LeftAlone("our sparse attention needs transformers 5.27 or later")
    if part.request.is_automatic and not (part.request.attention or part.request.attention_obstacle):
        raise LeftAlone("its attention was to be left")


@dataclass(frozen=True)
class Terms:
    """What the request says about each call."""

    cube_dtype: torch.dtype | None
    is_automatic: bool
    # The module of the model's code, or None for a small example.
    file: str | None

    @staticmethod
    def of(part: Part) -> Terms:
        return Terms(part.request.cube_dtype, part.request.is_automatic, part.known.__module__)

    @staticmethod
    def exact() -> Terms:
        """For a small example, which runs the references in float32 even where those are otherwise refused."""
        return Terms(None, False, None)

    def narrowed(self, op: str, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        dtype = first.dtype if self.file is None else type_for(op, first, self.cube_dtype)
        return first.to(dtype), second.to(dtype)

    def type_obstacle(self, hidden: Tensor) -> str | None:
        """Unasked, a call that has no kernel stays as it was, and does not run our reference."""
        if self.is_automatic and (dtype := type_on_cube(hidden, None)) not in CUBE_TYPES:
            return f"the call has {dtype}, and no autocast"
        return None

    def obstacle(self, module: Any, hidden: Tensor, call: dict[str, Any]) -> str | None:
        """Why transformers' own attention must serve this call of a layer or of a stack, if it must."""
        config = module.config
        if call.get("output_attentions", getattr(config, "output_attentions", False)):
            return "the call asks for its weights"
        if module.training and config.attention_dropout:
            return "the kernels have no dropout"
        return foreign_attention(config._attn_implementation, str(self.file)) or self.type_obstacle(hidden)


def stays(reason: str | None) -> bool:
    if reason:
        count_fallback(f"sparse attention stays transformers' own: {reason}")
    return bool(reason)


class TheirFunctions:
    """The functions of its file that a class's forward calls, as attributes. A pickle holds only the class."""

    def __init__(self, owner: type[nn.Module]) -> None:
        self.owner = owner
        vars(self).update(globals_called_by(owner))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return TheirFunctions, (self.owner,)


def small_linear(inputs: int, outputs: int) -> Any:
    """A projection for a small example."""
    weight = numbers(outputs, inputs) / inputs**0.5
    projection: Any = functools.partial(F.linear, weight=weight)
    projection.weight = weight
    return projection


def require_same(name: str, theirs: Callable[[], Any], ours: Callable[[], Any]) -> None:
    """Each runs a small example, on our references."""
    with trial():
        if not agree(with_reference(theirs)(), with_reference(ours)()):
            raise LeftAlone(f"its maths differs from {name}")
