"""Applies the table to a model, and applies it again to each part that others have changed since."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from ._adapter import Adapter, CannotAttend, LeftAlone, Part, Request
from ._rebinding import Rebound
from ._swap import Swap, changes_of, clear, reinstate, replace, swap_of
from ._table import FAMILIES

ADAPTERS = {name: adapter for family in FAMILIES.values() for name, adapter in family.items()}


def known(module: nn.Module) -> tuple[type[nn.Module], Adapter] | None:
    """By the nearest class that the table names: users subclass models, and so does `fully_shard`."""
    return next(((base, ADAPTERS[base.__name__]) for base in type(module).__mro__ if base.__name__ in ADAPTERS), None)


def is_model(module: nn.Module) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def _facts(module: nn.Module, part: Part | None) -> tuple[object, ...]:
    """All that decided how this module was patched."""
    own, kind = module.__dict__, type(module)
    facts = (kind, kind.forward, own.get("forward"), own.get("_old_forward"), *own["_modules"].values())
    if part is None:
        return facts
    return (*facts, *[names.get(name) for names, name in part.readings], *map(tuple, part.tables))


def _train(model: nn.Module, request: Request, /, *args: Any, **kwargs: Any) -> Any:
    """The next call would put our forwards back too, but a compiled one only after compiling again."""
    result = type(model).train(model, *args, **kwargs)
    for module in model.modules():
        reinstate(module, request.over_hub_kernels)
    return result


class Watch:
    """Keeps one model patched. A model within it has a watch of its own, since trainers call those directly."""

    # It counts the times that any watch has patched.
    revision = 0

    def __init__(self, root: nn.Module, request: Request) -> None:
        self.root, self.request = root, request
        self._seen: dict[nn.Module, tuple[Part | None, tuple[object, ...]]] = {}
        # Why calls cannot go on, now that a part which the request needs has been changed.
        self._refusal: str | None = None
        self._lacks_attention = self.has_foreign_mixer = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy looks at its model afresh."""
        return vars(self) | {"_seen": {}}

    def _scope(self, module: nn.Module) -> Iterator[nn.Module]:
        yield module
        if module is self.root or not is_model(module):
            for child in module.children():
                yield from self._scope(child)

    def _is_current(self, module: nn.Module) -> bool:
        part, facts = self._seen.get(module, (None, None))
        return _facts(module, part) == facts

    def _apply(self, part: Part, adapter: Adapter) -> None:
        changes = changes_of(part.module)
        try:
            changes.runs = adapter.apply(part)
        except LeftAlone as reason:
            changes.left = str(reason)
        except (ValueError, RuntimeError) as error:
            if part.is_first:
                raise
            changes.left = str(error).removeprefix("patch_transformers: ")
            part.refusal = None if self.request.is_automatic else str(error)
        part.is_foreign_mixer = adapter.mixes_tokens and changes.left is not None

    def _guard_root(self) -> None:
        changes_of(self.root).watch = self
        # A wrapper, such as peft's, only passes its calls on to a model.
        if is_model(self.root) or not any(map(is_model, self.root.modules())):
            swap_of(self.root).check = self
        if is_model(self.root) and "train" not in vars(self.root):
            replace(self.root, "train", functools.partial(_train, self.root, self.request))

    def patch(self, is_first: bool = False, running: Swap | None = None) -> None:
        """Patches what is new or has changed. Only the first time does a part that cannot be served raise at once."""
        Watch.revision += 1
        if self._lacks_attention:
            self._seen, self._lacks_attention = {}, False
        try:
            self._patch(self.request, is_first, running)
        except CannotAttend as reason:
            self._seen, self._lacks_attention = {}, True
            request = dataclasses.replace(self.request, attention=False, attention_obstacle=str(reason))
            self._patch(request, is_first, running)

    def _patch(self, request: Request, is_first: bool, running: Swap | None) -> None:
        modules = list(dict.fromkeys(self._scope(self.root)))
        for module in modules:
            reinstate(module, self.request.over_hub_kernels)
        parts = {module: self._seen[module][0] for module in modules if self._is_current(module)}
        parents = {child: module for module in modules for child in module.children()}
        forwards: dict[tuple[object, ...], Rebound] = {}
        for module in [module for module in modules if module not in parts]:
            parts[module] = None
            if module is not self.root and is_model(module):
                (changes_of(module).watch or Watch(module, self.request)).patch(is_first)
                continue
            if (row := known(module)) or module is self.root:
                clear(module, running)
            if row:
                parts[module] = part = Part(module, row[0], parents.get(module), request, is_first, forwards)
                self._apply(part, row[1])
            if module is self.root:
                self._guard_root()
        self._seen = {module: (part, _facts(module, part)) for module, part in parts.items()}
        self._refusal = next((part.refusal for part in parts.values() if part and part.refusal), None)
        self.has_foreign_mixer = any(part and part.is_foreign_mixer for part in parts.values())

    def refresh(self, running: Swap | None = None) -> str | None:
        """Returns the reason, if calls must be refused."""
        if not self._seen or any(_facts(module, part) != facts for module, (part, facts) in self._seen.items()):
            self.patch(running=running)
        return self._refusal

    __call__ = refresh
