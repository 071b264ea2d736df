"""Makes import paths lead to our functions, whether or not a real package has those paths."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ._group import Group, held_by

_MISSING = object()


def replace(owner: Any, name: str, value: object, undo: ExitStack) -> None:
    earlier = vars(owner).get(name, _MISSING)

    def restore() -> None:
        # Whoever has replaced it since keeps theirs.
        if vars(owner).get(name) is value:
            delattr(owner, name) if earlier is _MISSING else setattr(owner, name, earlier)

    setattr(owner, name, value)
    undo.callback(restore)


def _holders(value: object) -> Iterator[tuple[ModuleType, str]]:
    """The globals of others' modules that are this very function or class."""
    for path, module in sys.modules.copy().items():
        if callable(value) and isinstance(module, ModuleType) and path.partition(".")[0] != "mindspeed_ops":
            # Any ordinary look at a lazy module would load it.
            names = object.__getattribute__(module, "__dict__")
            yield from [(module, name) for name, held in names.copy().items() if held is value]


def rebind(name: str, theirs: object, ours: object, undo: ExitStack) -> None:
    """Wherever a patcher has spread its function under this name. The module that defines it keeps it."""
    for module, alias in _holders(theirs):
        if alias == name and module.__name__ != getattr(theirs, "__module__", None):
            replace(module, name, ours, undo)


def is_dummy(module: object) -> bool:
    """MindSpeed plants such modules for the packages that it patches and does not find."""
    return getattr(module, "__file__", None) == "mindspeed.dummy_module.py"


class _Loader(importlib.abc.Loader):
    """Runs a module's real loader, if it has one, and then `after`."""

    def __init__(self, real: Any, after: Callable[[ModuleType], None], may_fail: bool = False) -> None:
        self._real, self._after, self._may_fail = real, after, may_fail

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType | None:
        return self._real.create_module(spec) if self._real else None

    def exec_module(self, module: ModuleType) -> None:
        try:
            if self._real:
                self._real.exec_module(module)
        except (ImportError, OSError, RuntimeError) as error:
            # These packages need CUDA or Triton, which the machines that we serve often lack.
            if not self._may_fail:
                raise
            message = (
                f"mindspeed_ops: the installed {module.__name__} fails to import ({error}), and has only our names"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._after(module)


class Finder(importlib.abc.MetaPathFinder):
    """Keeps a group in force, in the modules that are loaded and in those that load later."""

    def __init__(self, group: Group, undo: ExitStack) -> None:
        self._group, self._modules, self._undo = group, group.modules, undo
        self._packages = {name.rpartition(".")[0] for name in self._modules}
        # By full name: the module or class, the attribute, and our stand-in.
        self._placed: dict[str, tuple[Any, str, object]] = {}

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        self._undo.callback(sys.meta_path.remove, self)
        for name in self._modules:
            if is_dummy(sys.modules.get(name)):
                self._undo.callback(sys.modules.__setitem__, name, sys.modules.pop(name))
        for name, module in sys.modules.copy().items():
            if module is not None and self._concerns(name):
                self._change(name, module)

    def overwritten(self) -> list[str]:
        """A wrapper around a stand-in still reaches it, and does not count."""
        return [
            label
            for label, (owner, name, value) in self._placed.items()
            if not any(held is value for held in held_by(vars(owner).get(name)))
        ]

    def restore(self) -> None:
        """Puts overwritten stand-ins back."""
        for label in self.overwritten():
            owner, name, value = self._placed[label]
            theirs = vars(owner).get(name)
            replace(owner, name, value, self._undo)
            rebind(name, theirs, value, self._undo)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not self._concerns(fullname):
            return None
        spec = None if fullname in self._group.replaces else self._real_spec(fullname, path, target)
        if spec is not None and spec.loader is not None:
            after = functools.partial(self._change, fullname)
            spec.loader = _Loader(spec.loader, after, may_fail=fullname in self._modules)
        elif fullname in self._modules:
            loader = _Loader(None, self._make_up)
            spec = importlib.machinery.ModuleSpec(
                fullname, loader, origin="mindspeed_ops", is_package=fullname in self._packages
            )
        return spec

    def _concerns(self, name: str) -> bool:
        return name in self._modules or name in self._group.amends or self._group.hook_for(name) is not None

    def _real_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> importlib.machinery.ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return next(
            filter(None, (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))),
            None,
        )

    def _change(self, path: str, module: ModuleType) -> None:
        for name, value in self._modules.get(path, {}).items():
            # A real package keeps its version.
            if name != "__version__" or not hasattr(module, name):
                self._place(f"{path}.{name}", module, name, value)
        for name in self._group.amends.get(path, {}):
            self._amend(path, module, name)
        if hook := self._group.hook_for(path):
            hook(module, self._undo)

    def _place(self, label: str, owner: Any, name: str, value: object) -> None:
        replace(owner, name, value, self._undo)
        if callable(value):
            self._placed[label] = owner, name, value

    def _amend(self, path: str, module: ModuleType, dotted: str) -> None:
        *classes, name = dotted.split(".")
        owner: object = module
        for inner in classes:
            owner = getattr(owner, inner, _MISSING)
        original = _MISSING if owner is _MISSING else getattr(owner, name, _MISSING)
        # A module may have imported the name from one that is amended already.
        if original is _MISSING or any(original is value for *_, value in self._placed.values()):
            return
        value = self._group.amends[path][dotted](original)
        self._place(f"{path}.{dotted}", owner, name, value)
        if not classes:
            for holder, alias in _holders(original):
                replace(holder, alias, value, self._undo)

    def _make_up(self, module: ModuleType) -> None:
        self._change(module.__name__, module)
        self._undo.callback(sys.modules.pop, module.__name__, None)
        parent, _, child = module.__name__.rpartition(".")
        if parent:
            replace(sys.modules[parent], child, module, self._undo)
        # As in the real packages, importing one makes its modules reachable as attributes.
        for name in self._modules:
            if name.rpartition(".")[0] == module.__name__:
                importlib.import_module(name)
