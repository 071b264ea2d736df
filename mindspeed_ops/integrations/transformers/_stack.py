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
    # Whether its full attention sees all earlier keys, or a window of them.
    is_dense: bool = True
    # Whether its sparse attention tells packed sequences apart, by cu_seq_lens_q. Other sparse attention mixes them.
    reads_offsets: bool = False

    def masks_go_by_position(self, part: Part) -> bool:
        return self.is_dense

    def apply(self, part: Part) -> str | None:
        is_ours = part.request.attention and self.is_dense
        if is_ours:
            make_our_masks(part)
        separates = is_ours or self.reads_offsets or self.masks_go_by_position(part)
        follows_config = self.is_dense and not is_ours
        packing = Packing(part.argument_names, self.recurrent, separates, follows_config, self.reads_offsets)
        wrap_forward(part.module, packing)
        return "packed batches" if separates else None


class GptOssStack(Stack):
    def masks_go_by_position(self, part: Part) -> bool:
        """They do not in transformers 5.2."""
        return "cache_position" not in part.argument_names
