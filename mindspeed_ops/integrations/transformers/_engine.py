"""Patches a model, and takes it back."""

from __future__ import annotations

import weakref
from collections import Counter
from contextlib import ExitStack

from torch import nn

from ..._core.undo import Undoable
from ._account import Group, account_of, format_groups
from ._adapter import Adapter, Request
from ._context_parallel import cannot_cut
from ._loss import CausalLM
from ._stack import Stack
from ._swap import CHANGES, restore
from ._table import FAMILIES
from ._vision import VisionAndText
from ._watch import Watch, is_model, known

# The modules whose changes some handle can undo. A copy of one has the changes, and no handle.
_held: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Patch(Undoable):
    """What `patch_transformers` has changed, as it stands now. `undo()` restores the model.

    `patched` maps a module's name to what it runs, and `left` to the reason why it was left. `print` sums them up.
    """

    def __init__(self, model: nn.Module, undo: ExitStack) -> None:
        super().__init__(undo)
        # After the undo, the last account stands in for the model.
        self._subject: nn.Module | dict[str, Group] = model
        undo.callback(lambda: setattr(self, "_subject", self._account))

    @property
    def _account(self) -> dict[str, Group]:
        return self._subject if isinstance(self._subject, dict) else dict(account_of(self._subject))

    @property
    def patched(self) -> dict[str, str]:
        return {name: group.note for name, group in self._account.items() if group.is_patched}

    @property
    def left(self) -> dict[str, str]:
        return {name: group.note for name, group in self._account.items() if not group.is_patched}

    def __repr__(self) -> str:
        return "\n".join(format_groups(Counter(self._account.values())))


def _unheld(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if CHANGES in vars(module) and module not in _held]


def _take_back(model: nn.Module, changed: list[nn.Module]) -> None:
    # peft may have put copies of changed modules into the model since.
    for module in [*changed, *_unheld(model)]:
        restore(module)
        _held.discard(module)


def _adapters_in(model: nn.Module) -> list[Adapter]:
    return [row[1] for module in model.modules() if (row := known(module))]


def is_of_a_known_family(model: nn.Module) -> bool:
    """Other families borrow a class or two under the same name, so a whole model is told by its stack of layers."""
    is_whole = any(map(is_model, model.modules()))
    return any(isinstance(adapter, Stack) or not is_whole for adapter in _adapters_in(model))


def chose_kernels(model: nn.Module) -> bool:
    return any(getattr(module, "kernel_config", None) is not None for module in model.modules())


def _check_cut(model: nn.Module) -> None:
    """Another head, such as a classifier's, would take a rank's last token for the sequence's."""
    holders = [each for each in model.modules() if is_model(each) and is_of_a_known_family(each)]
    if not holders:
        raise cannot_cut(model, "it is not a whole model")
    for holder in holders:
        if not ((row := known(holder)) and isinstance(row[1], (CausalLM, Stack, VisionAndText))):
            raise cannot_cut(holder, "only a causal LM head works on a part of the tokens")


def _check(model: nn.Module, request: Request) -> None:
    if not is_of_a_known_family(model):
        raise ValueError(
            f"patch_transformers: model must be of a family that it knows ({', '.join(FAMILIES)}), "
            f"got {type(model).__name__}"
        )
    if request.context_parallel is not None:
        _check_cut(model)
    if any(module in _held for module in model.modules()):
        raise ValueError("patch_transformers: model is patched already; call undo() on the earlier patch first")
    if request.linear_cross_entropy and not any(isinstance(adapter, CausalLM) for adapter in _adapters_in(model)):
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
