"""`--patch`, for one process."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack

from ..._bootstrap import process
from ..._core import checks as check
from ..._core.undo import Undoable
from ...compat.stand_ins import provide
from ...compat.stand_ins._group import Group
from ...compat.stand_ins._imports import Finder
from ..transformers._automatic import Patcher
from .recorder import Recorder
from .summary import summarise
from .variables import PARTS


class AutoPatch(Undoable):
    """`print` gives the summary of this process so far. `undo()` restores the models, and patches no more."""

    def __init__(self, recorder: Recorder, undo: ExitStack) -> None:
        super().__init__(undo)
        self._recorder = recorder

    def __repr__(self) -> str:
        return summarise([self._recorder.record()])


def auto_patch(leave: Iterable[str] = ()) -> AutoPatch:
    """Patches each transformers model at its next call, as `mindspeed-ops run --patch` does.

    It also reaches models that are already loaded, and replaces an earlier call or `--patch`. Whatever cannot be
    patched runs unchanged. A summary is printed when the process ends.

    Args:
        leave: The parts to leave to the trainer, out of `"attention"` and `"loss"`.

    Returns:
        A handle that prints the summary so far. Its `undo()`, or the end of a `with` block, restores the models.
    """
    parts = [leave] if isinstance(leave, str) else list(leave)
    for part in parts:
        check.one_of("auto_patch", "each part to leave", part, PARTS)
    if earlier := process.pop("auto_patch", None):
        earlier.undo()
    with ExitStack() as undo:
        patcher = Patcher(attention="attention" not in parts, loss="loss" not in parts)
        recorder = undo.enter_context(Recorder(patcher))
        hooks = {"transformers.modeling_utils": patcher.watch_models, "transformers.trainer": patcher.watch_trainer}
        Finder(Group(hook_for=hooks.get), undo.enter_context(ExitStack())).install()
        if "loss" not in parts:
            undo.enter_context(provide("trl", "verl"))
        process["auto_patch"] = handle = AutoPatch(recorder, undo.pop_all())
    return handle
