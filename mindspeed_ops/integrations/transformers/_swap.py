"""Changes to one module that can be undone. They live in the module, so a copy or a pickle of it has them all."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

# The attribute in which a module lists its changes.
CHANGES = "_mindspeed_ops_changes"


def forward_name(module: nn.Module) -> str:
    """accelerate's device hooks take over `forward`, and call the real one by another name."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def foreign_forward(module: nn.Module) -> Any:
    """What stands in for the forward of this module's class, if anything does."""
    forward = getattr(module, forward_name(module))
    return None if getattr(forward, "__func__", None) is type(module).forward else forward


def own_forward(owner: type[nn.Module]) -> Any:
    """transformers wraps a decoder layer's forward anew for each subclass, such as the one that `fully_shard` makes."""
    forward: Any = owner.forward
    while getattr(getattr(forward, "__code__", None), "co_name", "") == "forward_with_checkpointing":
        forward = forward.__wrapped__
    return forward


class Swap:
    """A module's forward. It is no hook, since peft and others call `forward` directly.

    `run` takes the module and the call's arguments. If it `wraps`, the earlier forward comes between the two.
    """

    def __init__(self, module: nn.Module, run: Callable[..., Any], wraps: bool) -> None:
        self.module, self.wraps, self.earlier = module, wraps, foreign_forward(module)
        self.run: Callable[..., Any] | None = run

    def _earlier_of(self, module: nn.Module) -> Any:
        return functools.partial(type(module).forward, module) if self.earlier is None else self.earlier

    def _call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # Whoever has wrapped this since may go on calling it after the undo.
        if self.run is None:
            return self._earlier_of(module)(*args, **kwargs)
        if self.wraps:
            return self.run(module, self._earlier_of(module), *args, **kwargs)
        return self.run(module, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.module, args, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate()` and `Trainer` read from it what a model takes."""
        return inspect.signature(self._earlier_of(self.module))

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate's mixed precision takes a forward apart as a method, and binds it again."""

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(module, args, kwargs)

        forward.__signature__ = inspect.signature(type(self.module).forward)  # type: ignore[attr-defined]
        return forward


@dataclass
class _Change:
    name: str
    value: object
    # Empty if the module had no such attribute of its own.
    earlier: tuple[object, ...]


def replace(module: nn.Module, name: str, value: object) -> None:
    own = vars(module)
    earlier = (own[name],) if name in own and not isinstance(value, Swap) else ()
    own.setdefault(CHANGES, []).append(_Change(name, value, earlier))
    own[name] = value


def replace_forward(module: nn.Module, run: Callable[..., Any]) -> None:
    replace(module, forward_name(module), Swap(module, run, wraps=False))


def wrap_forward(module: nn.Module, run: Callable[..., Any]) -> None:
    replace(module, forward_name(module), Swap(module, run, wraps=True))


def _restore_forward(module: nn.Module, swap: Swap) -> None:
    own, swap.run = vars(module), None
    # accelerate may have moved it to another name.
    for name in [name for name, value in own.items() if value is swap]:
        if name == "forward" and swap.earlier is None:
            del own[name]
        else:
            own[name] = swap.earlier or MethodType(type(module).forward, module)


def restore(module: nn.Module) -> None:
    """Takes back all of this module's changes. What others have replaced since stays theirs."""
    own = vars(module)
    for change in reversed(own.pop(CHANGES, [])):
        if isinstance(change.value, Swap):
            _restore_forward(module, change.value)
        elif own.get(change.name) is change.value:
            del own[change.name]
            own.update((change.name, earlier) for earlier in change.earlier)


class ConfigView:
    """One module's view of a config, which other models may share. A subclass overrides some settings."""

    def __init__(self, config: Any) -> None:
        self.shared = config

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look for special methods on an object that is still empty.
        if name == "shared" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.shared, name)


def _with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    """A copy that finds `names` before its file's. Each decorator is copied too, and calls the copy within it."""
    scope, closure = function.__globals__, function.__closure__
    if hasattr(function, "__wrapped__"):
        cells = [cell for cell in closure or () if cell.cell_contents is function.__wrapped__]
        if not cells:
            raise LookupError("a decorator hides its forward")
        inner = CellType(_with_globals(function.__wrapped__, names))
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
    forward = inspect.unwrap(owner.forward)
    if not isinstance(forward, FunctionType):
        return {}
    return {name: forward.__globals__[name] for name in forward.__code__.co_names if name in forward.__globals__}


def positional_names(*owners: type[nn.Module]) -> tuple[str, ...]:
    """The forward's parameters, so that an argument can be found by name. Later classes serve for a bare `*args`."""
    for owner in owners:
        parameters = inspect.signature(owner.forward).parameters.values()
        if names := tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"):
            return names
    return ()


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """torch.compile in 2.7 takes any `strict` of zip for True."""
    return {**{name: args[index] for index, name in enumerate(names[: len(args)])}, **kwargs}
