"""Runs a script as `python SCRIPT` would, with stand-ins in place before its first import."""

from __future__ import annotations

import multiprocessing.spawn
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..compat.stand_ins import provide


class _ProvideOnArrival:
    def __init__(self, groups: Sequence[str]) -> None:
        self._groups = tuple(groups)

    def __reduce__(self) -> tuple[Any, ...]:
        return provide, self._groups


def _provide_in_spawned_children(groups: Sequence[str]) -> None:
    """A spawned worker unpickles this data, and then imports the script again."""
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: (
        prepare(name) | {"mindspeed_ops": _ProvideOnArrival(groups)}
    )


def run_script(script: str, arguments: Sequence[str], groups: Sequence[str]) -> None:
    sys.argv = [script, *arguments]
    # `python -m` has put the working folder here, unless it was told to add no folder.
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = str(Path(script).resolve().parent)
    provide(*groups)
    _provide_in_spawned_children(groups)
    runpy.run_path(script, run_name="__main__")
