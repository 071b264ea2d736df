"""Patches each model at its first call. By then the trainer has resized, adapted, sharded and patched it."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from torch import nn

from ..._core.dispatch import outside_the_graph
from ...compat.stand_ins._imports import replace
from ._account import Group, account_of
from ._adapter import Request
from ._engine import chose_kernels, is_of_a_known_family
from ._foreign import watches_calls
from ._loss import logits_unseen
from ._swap import CHANGES, is_reached, restore
from ._watch import Watch, is_model

Account = tuple[str, list[tuple[Group, int]]]


def _watch_of(module: nn.Module) -> Watch | None:
    return vars(module)[CHANGES].watch if CHANGES in vars(module) else None


def _is_the_users(model: nn.Module) -> bool:
    return any(watch and not watch.request.is_automatic for watch in map(_watch_of, model.modules()))


def _bare_model(trainer: Any, wrapped: nn.Module) -> nn.Module | None:
    """The model of transformers whose output reaches the trainer as it is, if there is one."""
    model = outer = trainer.accelerator.unwrap_model(wrapped)
    # A compiled model keeps its wrapper there.
    model = getattr(model, "_orig_mod", model)
    # peft's prompt learning may compute its loss from the logits.
    if type(model).__module__.startswith("peft.") and not model.active_peft_config.is_prompt_learning:
        model = model.get_base_model()
    is_watched = watches_calls([each._forward_hooks for each in (wrapped, outer, model)])
    return model if is_model(model) and not is_watched else None


class Patcher:
    def __init__(self, attention: bool, loss: bool) -> None:
        self._attention, self._loss = attention, loss
        # It is told of each call of a model, and whether an account has changed.
        self.on_call: Callable[[bool], None] = lambda _: None
        self._lock = threading.RLock()
        self._live: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # The models that have been called, or lie within one. Those that stay unpatched have a reason.
        self._met: weakref.WeakKeyDictionary[nn.Module, str | None] = weakref.WeakKeyDictionary()
        # A model's account outlives it.
        self._owners: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        self._accounts: dict[int, Account] = {}
        self._serials = itertools.count()
        self._revision = Watch.revision
        self._is_on = True

    def accounts(self, is_current: bool) -> list[Account]:
        if is_current:
            with self._lock:
                self._update_accounts()
        return list(self._accounts.copy().values())

    def _update_accounts(self) -> None:
        self._revision = Watch.revision
        for owner, serial in list(self._owners.items()):
            if reason := self._met[owner]:
                counts = Counter([Group(type(owner).__name__, False, reason)])
            else:
                counts = Counter(group for _, group in account_of(owner, refreshes=False))
            if counts:
                self._accounts[serial] = self._accounts[serial][0], list(counts.items())

    def _owner_of(self, model: nn.Module) -> nn.Module:
        """peft calls the outer model's forward directly, and TRL only its stack of layers."""
        # A model that is being unpickled has no modules yet.
        holders = [other for other in self._live if "_modules" in vars(other) and model in other.modules()]
        return max([model, *holders], key=lambda holder: len(list(holder.modules())))

    def _patch(self, owner: Any) -> None:
        model_type, reason = owner.config.model_type or type(owner).__name__, None
        if not is_of_a_known_family(owner):
            reason = "we have no patch for this family"
            if all(model_type != earlier for earlier, _ in self._accounts.values()):
                print(f"mindspeed_ops: {model_type} runs unpatched, since {reason}", file=sys.stderr, flush=True)
        elif not _is_the_users(owner):
            request = Request(self._loss, None, self._attention, not chose_kernels(owner), is_automatic=True)
            (_watch_of(owner) or Watch(owner, request)).patch()
        for model in filter(is_model, owner.modules()):
            self._met[model] = reason
            # It may have been called before it became part of this one.
            if model is not owner and model in self._owners:
                del self._accounts[self._owners.pop(model)]
        if owner not in self._owners:
            self._owners[owner] = serial = next(self._serials)
            self._accounts[serial] = model_type, []

    def meet(self, model: nn.Module) -> None:
        if not self._is_on:
            return
        with self._lock:
            watch = _watch_of(model)
            # The user may have undone a patch of their own.
            is_new = model not in self._met or not (watch or self._met[model] or _is_the_users(model))
            if is_new:
                self._live.add(model)
                self._patch(self._owner_of(model))
            elif watch is not None and watch.request.is_automatic and not is_reached(model):
                # Whoever has replaced its forward since has cut its own check off.
                watch.refresh()
            has_news = is_new or self._revision != Watch.revision
            if has_news:
                self._update_accounts()
            self.on_call(has_news)

    def _stop(self) -> None:
        self._is_on = False
        self._update_accounts()
        for owner in [owner for owner in self._live if not _is_the_users(owner)]:
            for module in owner.modules():
                restore(module)
        self._owners.clear()

    def watch_models(self, module: ModuleType, undo: ExitStack) -> None:
        """For `transformers.modeling_utils`."""
        base = module.PreTrainedModel
        # The search is slow, and no model can exist before its class does.
        if any(kind.__module__ != module.__name__ for kind in base.__subclasses__()):
            self._live.update(each for each in gc.get_objects() if issubclass(type(each), base))

        def noting(method: Any) -> Any:
            @functools.wraps(method)
            def noted(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                self._live.add(model)
                return method(model, *args, **kwargs)

            return noted

        @outside_the_graph
        def _mindspeed_meet(model: nn.Module) -> bool:
            self.meet(model)
            return True

        call = base.__call__

        def __call__(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            model._mindspeed_meet()
            return call(model, *args, **kwargs)

        # It stays after the undo, for a wrapper that others have put around ours.
        base._mindspeed_meet = _mindspeed_meet
        replace(base, "__call__", __call__, undo)
        for name in ("post_init", "__setstate__"):
            replace(base, name, noting(getattr(base, name)), undo)
        undo.callback(self._stop)

    def watch_trainer(self, module: ModuleType, undo: ExitStack) -> None:
        """For `transformers.trainer`, whose own `compute_loss` may throw the logits away."""
        compute = module.Trainer.compute_loss
        signature = inspect.signature(compute)

        @functools.wraps(compute)
        def compute_loss(trainer: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            returns_outputs = signature.bind(trainer, model, *args, **kwargs).arguments.get("return_outputs")
            is_seen = returns_outputs or trainer.compute_loss_func is not None or trainer.label_smoother is not None
            if is_seen or (bare := _bare_model(trainer, model)) is None:
                return compute(trainer, model, *args, **kwargs)
            self.meet(bare)
            with logits_unseen(bare):
                return compute(trainer, model, *args, **kwargs)

        if self._loss:
            replace(module.Trainer, "compute_loss", compute_loss, undo)
