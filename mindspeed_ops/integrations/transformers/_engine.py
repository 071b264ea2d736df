"""Patches a model, keeps an account of it, and takes it back."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from torch import nn

from ..._core.undo import Undoable
from ._adapter import Request
from ._loss import CausalLM
from ._stack import Stack
from ._swap import CHANGES, Changes, restore
from ._table import FAMILIES
from ._watch import Watch, is_model, known

# The modules whose changes some handle can undo. A copy of one has the changes, and no handle.
_held: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _Line(NamedTuple):
    name: str
    kind: str
    is_patched: bool
    note: str


def _has_maths_of_its_own(module: nn.Module) -> bool:
    """Containers and PyTorch's layers are not worth a line."""
    return any(True for _ in module.parameters(recurse=False)) and not isinstance(
        module, nn.Linear | nn.Embedding | nn.LayerNorm | nn.Conv1d | nn.Conv2d | nn.Conv3d
    )


def _account(model: nn.Module) -> Iterator[_Line]:
    for name, module in model.named_modules():
        changes = vars(module).get(CHANGES, Changes())
        if changes.watch is not None:
            changes.watch.refresh()
        if note := changes.runs or changes.left:
            yield _Line(name, type(module).__name__, bool(changes.runs), note)
        elif _has_maths_of_its_own(module) and not known(module):
            yield _Line(name, type(module).__name__, False, "it is not in the table")


class Patch(Undoable):
    """What `patch_transformers` has changed, as it stands now. `undo()` restores the model.

    `patched` maps a module's name to what it runs, and `left` to the reason why it was left. `print` sums them up.
    """

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        super().__init__(undo)
        # After the undo, the last account stands in for the model.
        self._subject: nn.Module | list[_Line] = model
        undo.callback(lambda: setattr(self, "_subject", self._lines))

    @property
    def _lines(self) -> list[_Line]:
        return self._subject if isinstance(self._subject, list) else list(_account(self._subject))

    @property
    def patched(self) -> dict[str, str]:
        return {line.name: line.note for line in self._lines if line.is_patched}

    @property
    def left(self) -> dict[str, str]:
        return {line.name: line.note for line in self._lines if not line.is_patched}

    def __repr__(self) -> str:
        account, text = self._lines, []
        width = max((len(line.kind) for line in account), default=0)
        for title, is_patched in (("Patched", True), ("Left as it was", False)):
            counts = Counter((line.kind, line.note) for line in account if line.is_patched == is_patched)
            text += [f"{title}:"] * bool(counts)
            text += [f"{count:5} {kind:{width}}  {note}" for (kind, note), count in counts.items()]
        return "\n".join(text)


def _unheld(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if CHANGES in vars(module) and module not in _held]


def _take_back(model: nn.Module, changed: list[nn.Module]) -> None:
    # peft may have put copies of changed modules into the model since.
    for module in [*changed, *_unheld(model)]:
        restore(module)
        _held.discard(module)


def _check(model: nn.Module, request: Request) -> None:
    adapters = [row[1] for module in model.modules() if (row := known(module))]
    # Other families borrow a class or two under the same name, so a whole model is told by its stack of layers.
    is_whole = any(map(is_model, model.modules()))
    if not any(isinstance(adapter, Stack) or not is_whole for adapter in adapters):
        raise ValueError(
            f"patch_transformers: model must be of a family that it knows ({', '.join(FAMILIES)}), "
            f"got {type(model).__name__}"
        )
    if any(module in _held for module in model.modules()):
        raise ValueError("patch_transformers: model is patched already; call undo() on the earlier patch first")
    if request.linear_cross_entropy and not any(isinstance(adapter, CausalLM) for adapter in adapters):
        raise ValueError(
            f"patch_transformers: linear_cross_entropy needs a model with an LM head, got {type(model).__name__}"
        )


def patch(model: nn.Module, request: Request) -> Patch:
    _check(model, request)
    for module in _unheld(model):
        restore(module)
    changed: list[nn.Module] = []
    with ExitStack() as undo:
        undo.callback(_take_back, model, changed)
        Watch(model, request).patch(is_first=True)
        changed += _unheld(model)
        _held.update(changed)
        for adapter in {row[1] for module in changed if (row := known(module))}:
            adapter.hold(undo)
        return Patch(model, undo.pop_all())
