"""The module that holds a model's layers, and makes their masks and positions."""

from __future__ import annotations

from dataclasses import dataclass

from ._adapter import Adapter, Part
from ._packing import Packing
from ._swap import wrap_forward


@dataclass(frozen=True)
class Stack(Adapter):
    recurrent: bool = False
    masks_separate: bool = True

    def apply(self, part: Part) -> str | None:
        wrap_forward(part.module, Packing(part.argument_names, self.recurrent, self.masks_separate))
        return "packed batches" if self.masks_separate else None
