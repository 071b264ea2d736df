"""Layers of full attention. Their own forward runs, on our rotary embedding."""

from __future__ import annotations

from ._adapter import Adapter, LeftAlone, Part
from ._rotary import Rotary
from ._swap import globals_called_by, replace_forward


class SelfAttention(Adapter):
    def __init__(self, **rotaries: Rotary) -> None:
        """Each keyword names a function of the model's file."""
        self.rotaries = rotaries

    def apply(self, part: Part) -> str | None:
        theirs = globals_called_by(part.known)
        for name, rotary in self.rotaries.items():
            if name not in theirs:
                raise LeftAlone(f"its forward does not use {name}")
            rotary.require_match(theirs[name])
        replace_forward(part.module, part.rebound(dict(self.rotaries)))
        return "apply_rotary"
