"""Makes import paths lead to our functions, whether or not a real package has those paths."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import Any

Names = Mapping[str, object]
# Runs on a module once it has loaded, and registers how to take its changes back.
Hook = Callable[[ModuleType, ExitStack], None]
_MISSING = object()


def replace(owner: Any, name: str, value: object, undo: ExitStack) -> None:
    earlier = vars(owner).get(name, _MISSING)

    def restore() -> None:
        # Whoever has replaced it since keeps theirs.
        if vars(owner).get(name) is value:
            delattr(owner, name) if earlier is _MISSING else setattr(owner, name, earlier)

    setattr(owner, name, value)
    undo.callback(restore)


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
    """`modules` get these names, and are made up where they do not exist.

    With `replaces`, a real one runs only if it gets no names. `hook_for` gives what to do to any other module.
    """

    def __init__(
        self, modules: Mapping[str, Names], replaces: bool, hook_for: Callable[[str], Hook | None], undo: ExitStack
    ) -> None:
        self._modules, self._replaces, self._hook_for, self._undo = modules, replaces, hook_for, undo
        self._packages = {name.rpartition(".")[0] for name in modules}

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        self._undo.callback(sys.meta_path.remove, self)
        for name in self._modules:
            if is_dummy(sys.modules.get(name)):
                self._undo.callback(sys.modules.__setitem__, name, sys.modules.pop(name))
        for name, module in sys.modules.copy().items():
            if name in self._modules and module is not None:
                self._fill(module)
            elif module is not None and (hook := self._hook_for(name)):
                hook(module, self._undo)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        hook, is_provided = self._hook_for(fullname), fullname in self._modules
        if not (hook or is_provided):
            return None
        spec = None if self._replaces and self._modules.get(fullname) else self._real_spec(fullname, path, target)
        if spec is not None and spec.loader is not None:
            after = self._fill if hook is None else lambda module: hook(module, self._undo)
            spec.loader = _Loader(spec.loader, after, may_fail=is_provided)
        elif is_provided:
            loader = _Loader(None, self._make_up)
            spec = importlib.machinery.ModuleSpec(
                fullname, loader, origin="mindspeed_ops", is_package=fullname in self._packages
            )
        return spec

    def _real_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> importlib.machinery.ModuleSpec | None:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return next(
            filter(None, (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))),
            None,
        )

    def _fill(self, module: ModuleType) -> None:
        for name, value in self._modules[module.__name__].items():
            # A real package keeps its version.
            if name != "__version__" or not hasattr(module, name):
                replace(module, name, value, self._undo)

    def _make_up(self, module: ModuleType) -> None:
        self._fill(module)
        self._undo.callback(sys.modules.pop, module.__name__, None)
        parent, _, child = module.__name__.rpartition(".")
        if parent:
            replace(sys.modules[parent], child, module, self._undo)
        # As in the real packages, importing one makes its modules reachable as attributes.
        for name in self._modules:
            if name.rpartition(".")[0] == module.__name__:
                importlib.import_module(name)
