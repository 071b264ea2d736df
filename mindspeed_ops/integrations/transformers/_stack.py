"""The module that holds a model's layers, and makes their masks and positions."""

from __future__ import annotations

from dataclasses import dataclass

from ._adapter import Adapter, Part
from ._packing import Packing
from ._self_attention import make_our_masks
from ._swap import wrap_forward


@dataclass(frozen=True)
class Stack(Adapter):
    # Whether it has linear attention.
    recurrent: bool = False
    # Whether its full attention sees all earlier keys, or a window of them. Sparse attention cannot be packed.
    is_dense: bool = True

    def masks_go_by_position(self, part: Part) -> bool:
        return self.is_dense

    def apply(self, part: Part) -> str | None:
        is_ours = part.request.attention and self.is_dense
        if is_ours:
            make_our_masks(part)
        separates = is_ours or self.masks_go_by_position(part)
        wrap_forward(
            part.module, Packing(part.argument_names, self.recurrent, separates, self.is_dense and not is_ours)
        )
        return "packed batches" if separates else None


class GptOssStack(Stack):
    def masks_go_by_position(self, part: Part) -> bool:
        """They do not in transformers 5.2."""
        return "cache_position" not in part.argument_names
