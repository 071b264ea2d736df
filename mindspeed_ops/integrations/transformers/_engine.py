"""Applies the table to a model, keeps an account of it, and takes it back."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

from torch import nn

from ..._undo import Undoable
from ._adapter import Adapter, LeftAlone, Part, Request
from ._loss import CausalLM
from ._swap import CHANGES, restore
from ._table import FAMILIES

ADAPTERS = {name: adapter for family in FAMILIES.values() for name, adapter in family.items()}
# The modules whose changes some handle can undo. A copy of one has the changes, and no handle.
_held: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Patch(Undoable):
    """What `patch_transformers` changed. `undo()` restores the model.

    `patched` maps a module's name to what it now runs, and `left` to the reason why it was left. `print` sums them up.
    """

    def __init__(self, undo: ExitStack) -> None:
        super().__init__(undo)
        self.patched: dict[str, str] = {}
        self.left: dict[str, str] = {}
        self._classes: dict[str, str] = {}

    def __repr__(self) -> str:
        lines, width = [], max(map(len, self._classes.values()), default=0)
        for title, notes in (("Patched", self.patched), ("Left as it was", self.left)):
            counts = Counter((self._classes[name], note) for name, note in notes.items())
            lines += [f"{title}:"] * bool(counts)
            lines += [f"{count:5} {kind:{width}}  {note}" for (kind, note), count in counts.items()]
        return "\n".join(lines)


def _known(module: nn.Module) -> tuple[type[nn.Module], Adapter] | None:
    """By the nearest class that the table names: users subclass models, and so does `fully_shard`."""
    return next(((base, ADAPTERS[base.__name__]) for base in type(module).__mro__ if base.__name__ in ADAPTERS), None)


def _has_maths_of_its_own(module: nn.Module) -> bool:
    """Containers and PyTorch's layers are not worth a line."""
    return any(True for _ in module.parameters(recurse=False)) and not isinstance(
        module, nn.Linear | nn.Embedding | nn.LayerNorm | nn.Conv1d | nn.Conv2d | nn.Conv3d
    )


def _unheld(model: nn.Module) -> Iterator[nn.Module]:
    return (module for module in model.modules() if CHANGES in vars(module) and module not in _held)


def _take_back(model: nn.Module, changed: list[nn.Module]) -> None:
    # peft may have put copies of changed modules into the model since.
    for module in [*changed, *_unheld(model)]:
        restore(module)
        _held.discard(module)


def _check(model: nn.Module, request: Request) -> None:
    adapters = [known[1] for module in model.modules() if (known := _known(module))]
    if not adapters:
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
    handle = Patch(request.undo)
    request.undo.callback(_take_back, model, changed)
    with ExitStack() as on_failure:
        on_failure.callback(handle.undo)
        for name, module in model.named_modules():
            try:
                if known := _known(module):
                    if runs := known[1].apply(Part(module, known[0], request)):
                        handle.patched[name] = runs
                elif _has_maths_of_its_own(module):
                    raise LeftAlone("it is not in the table")
            except LeftAlone as reason:
                handle.left[name] = str(reason)
            if name in handle.patched or name in handle.left:
                handle._classes[name] = type(module).__name__
        on_failure.pop_all()
    changed += _unheld(model)
    _held.update(changed)
    return handle
