"""A handle on changes that can be taken back."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TypeVar

Handle = TypeVar("Handle", bound="Undoable")


class Undoable:
    """It also works as a context manager."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo

    def undo(self) -> None:
        """Takes the changes back. Calling it again does nothing."""
        self._undo.close()

    def __enter__(self: Handle) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
