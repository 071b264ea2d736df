"""Our operators under other packages' import paths, so that a training script needs no change."""

from __future__ import annotations

import sys
import warnings
from contextlib import ExitStack

from ..._bootstrap import process
from ..._bootstrap.problem import Problem
from ..._core import checks as check
from ..._core.undo import Undoable
from . import cann_ops_transformer, causal_conv1d, dsa, fla, mindspeed, npu, trl, verl
from ._group import Group
from ._imports import Finder

__all__ = ["GROUPS", "Provision", "overwritten", "provide", "provided"]

GROUPS: dict[str, Group] = {
    "fla": fla.GROUP,
    "causal_conv1d": causal_conv1d.GROUP,
    "mindspeed": mindspeed.GROUP,
    "cann_ops_transformer": cann_ops_transformer.GROUP,
    "torch_npu": npu.GROUP,
    "dsa": dsa.GROUP,
    "trl": trl.GROUP,
    "verl": verl.GROUP,
}
_provided: dict[str, Finder] = process.setdefault("provided", {})


class Provision(Undoable):
    """What `provide` changed. Modules that have imported a stand-in keep it after `undo()`."""


def provided() -> tuple[str, ...]:
    return tuple(_provided)


def _warn_if_late(name: str) -> None:
    group = GROUPS[name]
    late = [
        path
        for path, module in sys.modules.copy().items()
        if path.partition(".")[0] not in ("mindspeed_ops", name)
        and path not in group.replaces
        and group.has_chosen(path, getattr(module, "__dict__", {}))
    ]
    if late:
        warnings.warn(
            f"mindspeed_ops.provide({name!r}) came after {', '.join(late)} had chosen its functions, and does not "
            "reach it. Call provide before that import, or start the script with `python -m mindspeed_ops run`.",
            RuntimeWarning,
            stacklevel=3,
        )


def provide(*names: str) -> Provision:
    """Answers other packages' imports with our operators. Call it before the model's code is imported.

    Providing a group again restores any of its names that other code has overwritten. The group still belongs to the
    first handle.

    Args:
        *names: The groups of stand-ins, such as `"fla"`, `"causal_conv1d"` or `"mindspeed"`.

    Returns:
        A handle whose `undo()` removes the stand-ins. It also works in a `with` statement.
    """
    for name in names:
        check.one_of("provide", "each name", name, tuple(GROUPS))
    with ExitStack() as undo:
        for name in names:
            if name in _provided:
                _provided[name].restore()
                continue
            _warn_if_late(name)
            # A stack of its own, since later imports add to it.
            _provided[name] = Finder(GROUPS[name], undo.enter_context(ExitStack()))
            undo.callback(_provided.pop, name)
            _provided[name].install()
        return Provision(undo.pop_all())


def overwritten() -> list[Problem]:
    """The stand-ins that something has replaced since, as MindSpeed's patcher may."""
    return [
        Problem(f"{label} was provided, and has been replaced since", "Call provide after whatever patches it.")
        for finder in _provided.values()
        for label in finder.overwritten()
    ]
