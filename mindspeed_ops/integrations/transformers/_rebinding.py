"""A class's own forward, run on our functions in place of some of its file's."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import CellType, FunctionType
from typing import Any

from torch import nn


class ConfigView:
    """One module's view of a config, which other models may share. A subclass overrides some settings."""

    def __init__(self, config: Any) -> None:
        self.shared = config

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look for special methods on an object that is still empty.
        if name == "shared" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.shared, name)


def _decorated(function: Any) -> Any:
    """The function within a decorator, or None. Some of transformers' decorators do not say what they wrap."""
    if hasattr(function, "__wrapped__") or getattr(function, "__name__", "forward") == "forward":
        return getattr(function, "__wrapped__", None)
    held = (cell.cell_contents for cell in getattr(function, "__closure__", None) or ())
    return next((inner for inner in held if getattr(inner, "__name__", None) == "forward"), None)


def plain_forward(owner: type[nn.Module]) -> Any:
    """The forward of this class, without its decorators."""
    forward = owner.forward
    while (inner := _decorated(forward)) is not None:
        forward = inner
    return forward


def _with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    """A copy that finds `names` before its file's. Each decorator is copied too, and calls the copy within it."""
    scope, closure = function.__globals__, function.__closure__
    if (decorated := _decorated(function)) is not None:
        cells = [cell for cell in closure or () if cell.cell_contents is decorated]
        if not cells:
            raise LookupError("a decorator hides its forward")
        inner = CellType(_with_globals(decorated, names))
        closure = tuple(inner if cell is cells[0] else cell for cell in closure)
    else:
        # torch.compile would look a global up in the module that `__name__` names.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | names
    # It also keeps what it compiled with the code object, which is therefore copied.
    copy = FunctionType(function.__code__.replace(), scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    return copy


class Rebound:
    """A class's own forward, calling our functions in place of some of its file's. Other models never see them."""

    def __init__(self, owner: type[nn.Module], names: dict[str, Any]) -> None:
        self.owner, self.names, self.function = owner, names, _with_globals(owner.forward, names)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rebound, (self.owner, self.names)


def globals_called_by(owner: type[nn.Module]) -> dict[str, Any]:
    """Those of its file's names that the forward of this class uses."""
    forward = plain_forward(owner)
    if not isinstance(forward, FunctionType):
        return {}
    return {name: forward.__globals__[name] for name in forward.__code__.co_names if name in forward.__globals__}


def positional_names(*owners: type[nn.Module]) -> tuple[str, ...]:
    """The forward's parameters, so that an argument can be found by name. Later classes serve for a bare `*args`."""
    for owner in owners:
        parameters = inspect.signature(plain_forward(owner)).parameters.values()
        if names := tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"):
            return names
    return ()


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """torch.compile in 2.7 takes any `strict` of zip for True."""
    return {**{name: args[index] for index, name in enumerate(names[: len(args)])}, **kwargs}
