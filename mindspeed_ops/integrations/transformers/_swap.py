"""Finding the parts of a model, and changing them in ways that can be undone."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

FAMILIES = ("Qwen3Next", "Qwen3_5", "Qwen3_5Moe")

# For each change to the whole process: the patches that need it, and its undoing.
_shared: dict[Hashable, tuple[list[ExitStack], ExitStack]] = {}


def find(model: nn.Module, *roles: str) -> list[Any]:
    """The modules whose class is a family's name and then a role. `fully_shard` puts FSDP in front."""
    names = {family + role for family in FAMILIES for role in roles}
    return [module for module in model.modules() if type(module).__name__.removeprefix("FSDP") in names]


def modelling_of(module: nn.Module) -> Any:
    return sys.modules[type(module).forward.__module__]


def forward_name(module: nn.Module) -> str:
    """accelerate's device hooks take over `forward`, and call the real one by another name."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """torch.compile in 2.7 takes any `strict` of zip for True."""
    return {**{name: args[index] for index, name in enumerate(names[: len(args)])}, **kwargs}


def positional_names(module: nn.Module) -> tuple[str, ...]:
    """So that a hook can look up an argument by name, however it was passed."""
    return tuple(inspect.signature(type(module).forward).parameters)[1:]


def replace(owner: object, name: str, value: object, undo: ExitStack) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def replace_forward(module: nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    # A deep copy rebinds a partial to the copied module, which a closure would not allow.
    replace(module, forward_name(module), functools.partial(forward, module), undo)


def is_replaced(module: nn.Module) -> bool:
    forward = getattr(getattr(module, forward_name(module)), "func", None)
    return forward is not None and forward.__module__.startswith(f"{__package__}.")


def rewrite_calls(module: nn.Module, hook: Callable[..., Any], undo: ExitStack) -> None:
    undo.callback(module.register_forward_pre_hook(hook, with_kwargs=True).remove)


def share(key: Hashable, change: Callable[[ExitStack], None], undo: ExitStack) -> None:
    """Makes a change to the whole process for the first patch that needs it, and undoes it after the last."""
    if key not in _shared:
        with ExitStack() as restore:
            change(restore)
            _shared[key] = [], restore.pop_all()
    _shared[key][0].append(undo)
    undo.callback(_release, key, undo)


def _release(key: Hashable, user: ExitStack) -> None:
    users, restore = _shared[key]
    users.remove(user)
    if not users:
        del _shared[key]
        restore.close()


def unrecognised(module: nn.Module, difference: str) -> RuntimeError:
    version = sys.modules["transformers"].__version__
    return RuntimeError(
        f"patch_transformers: does not recognise the {type(module).__name__} of transformers {version}: {difference}. "
        "It knows the model code of 5.2 and of 5.27"
    )
