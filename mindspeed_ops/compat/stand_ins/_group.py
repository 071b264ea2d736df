"""A group of stand-ins, as a description of what changes in which module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

Names = Mapping[str, object]
# Takes the original, and gives what stands in for it.
Amendment = Callable[[Any], object]
# Runs on a module once it has loaded, and registers how to take its changes back.
Hook = Callable[[ModuleType, ExitStack], None]


@dataclass(frozen=True)
class Group:
    """Each table has the full names of modules as its keys."""

    # A real module loads first, and keeps its other names. An absent one is made up, so list its parents too.
    supplies: Mapping[str, Names] = field(default_factory=dict)
    # These have our names alone, and the real ones never run. Their parents must exist, or be supplied.
    replaces: Mapping[str, Names] = field(default_factory=dict)
    # Names, or "Class.attribute", that change in a real module once it has loaded, and in the modules that have
    # imported them. Neither a module nor a name is made up.
    amends: Mapping[str, Mapping[str, Amendment]] = field(default_factory=dict)
    # What else to do to the module of a name, and the top-level packages that this concerns.
    hook_for: Callable[[str], Hook | None] = lambda _: None
    hooked_packages: tuple[str, ...] = ()
    # Whether a loaded module, given by its name and its globals, has chosen a function that we can no longer change.
    has_chosen: Callable[[str, Names], bool] = lambda *_: False

    @property
    def modules(self) -> dict[str, Names]:
        """The modules that can be imported whether or not they are installed."""
        return {**self.supplies, **self.replaces}

    @property
    def packages(self) -> frozenset[str]:
        """The group need not be provided until one of these top-level packages is imported."""
        return frozenset(path.partition(".")[0] for path in (*self.modules, *self.amends, *self.hooked_packages))


def alias(function: Callable[..., Any]) -> Callable[..., Any]:
    """An object of its own, since MindSpeed's patcher rebinds a name in every module that holds the same one."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return call


def held_by(value: object) -> list[object]:
    """A function, and what it wraps. transformers 5.27 keeps its choice in a wrapper's closure."""
    held = [value]
    for cell in getattr(value, "__closure__", None) or ():
        try:
            held.append(cell.cell_contents)
        except ValueError:
            continue
    return held


def is_ours(value: object) -> bool:
    return any(str(getattr(each, "__module__", "")).startswith("mindspeed_ops.") for each in held_by(value))
