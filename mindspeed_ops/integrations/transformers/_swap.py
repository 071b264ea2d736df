"""Changes to one module that can be undone. They live in the module, so a copy or a pickle of it has them all."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

from torch import nn

from ..._core.dispatch import outside_the_graph
from ._foreign import files_of, owner_of

# The attribute in which a module keeps its changes.
CHANGES = "_mindspeed_ops_changes"


def forward_name(module: nn.Module) -> str:
    """accelerate's device hooks take over `forward`, and call the real one by another name."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _instance_forward(module: nn.Module) -> Any:
    forward = getattr(module, forward_name(module))
    return None if getattr(forward, "__func__", None) is type(module).forward else forward


def their_forward(module: nn.Module) -> Any:
    """What, our own aside, stands in for the forward of this module's class, if anything does."""
    swap = vars(module)[CHANGES].swap if CHANGES in vars(module) else None
    return _instance_forward(module) if swap is None else swap.earlier


def has_hub_kernel(module: nn.Module) -> bool:
    """Whether the `kernels` package has put a forward there, as `from_pretrained` and `train()` have it do."""
    return "_kernel_repo" in vars(module)


def own_forward(owner: type[nn.Module]) -> Any:
    """transformers wraps a decoder layer's forward anew for each subclass, such as the one that `fully_shard` makes."""
    forward: Any = owner.forward
    while getattr(getattr(forward, "__code__", None), "co_name", "") == "forward_with_checkpointing":
        forward = forward.__wrapped__
    return forward


class Swap:
    """A module's forward. It is no hook, since peft and others call `forward` directly.

    Whoever has wrapped it may go on calling it after the undo. It is empty then, and runs the earlier forward.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.earlier = module, _instance_forward(module)
        self.empty()

    def empty(self) -> None:
        # This runs first, with the swap. It may change the other two, or give a reason to refuse the call.
        self.check: Callable[[Swap], str | None] | None = None
        # This takes the module, the forward within, and the call's arguments.
        self.wrapper: Callable[..., Any] | None = None
        # This takes the module and the call's arguments, in place of the earlier forward.
        self.replacement: Callable[..., Any] | None = None

    def _earlier_of(self, module: nn.Module) -> Any:
        return functools.partial(type(module).forward, module) if self.earlier is None else self.earlier

    @outside_the_graph
    def _run_check(self) -> str | None:
        return self.check(self) if self.check else None

    def _call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.check is not None and (refusal := self._run_check()):
            raise ValueError(refusal)
        forward = self._earlier_of(module) if self.replacement is None else functools.partial(self.replacement, module)
        return forward(*args, **kwargs) if self.wrapper is None else self.wrapper(module, forward, *args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self.module, args, kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate()` and `Trainer` read from it what a model takes."""
        return inspect.signature(self._earlier_of(self.module))

    @property
    def __wrapped__(self) -> Any:
        """accelerate takes its mixed precision off by this chain, and would bind the swap itself as a method."""
        if "accelerate" not in {file.partition(".")[0] for file in files_of(self.earlier)}:
            raise AttributeError("__wrapped__")
        return self.earlier

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate's mixed precision takes a forward apart as a method, and binds it again."""

        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return self._call(module, args, kwargs)

        forward.__signature__ = inspect.signature(type(self.module).forward)  # type: ignore[attr-defined]
        return forward


@dataclass
class Changes:
    swap: Swap | None = None
    # For each attribute, our value and then the module's own, if it had one.
    attributes: dict[str, tuple[object, ...]] = field(default_factory=dict)
    # What the module now runs, or why it was left.
    runs: str | None = None
    left: str | None = None
    # On a model, what keeps its parts patched.
    watch: Any = None


def changes_of(module: nn.Module) -> Changes:
    changes: Changes = vars(module).setdefault(CHANGES, Changes())
    return changes


def swap_of(module: nn.Module) -> Swap:
    changes = changes_of(module)
    if changes.swap is None:
        changes.swap = vars(module)[forward_name(module)] = Swap(module)
    return changes.swap


def replace(module: nn.Module, name: str, value: object) -> None:
    own = vars(module)
    changes_of(module).attributes[name] = (value, own[name]) if name in own else (value,)
    own[name] = value


def replace_forward(module: nn.Module, run: Callable[..., Any]) -> None:
    swap_of(module).replacement = run


def wrap_forward(module: nn.Module, run: Callable[..., Any]) -> None:
    swap_of(module).wrapper = run


def reinstate(module: nn.Module, over_hub_kernels: bool) -> None:
    """Puts our forward back where transformers has applied its kernels again, as it does at each change of mode."""
    swap = vars(module)[CHANGES].swap if CHANGES in vars(module) else None
    if swap is None or vars(module).get("forward") is swap or not hasattr(module, "kernel_layer_name"):
        return
    forward = _instance_forward(module)
    if forward is not swap and (forward is None or (over_hub_kernels and has_hub_kernel(module))):
        swap.earlier, vars(module)[forward_name(module)] = forward, swap


def _take_out(module: nn.Module, swap: Swap) -> None:
    own = vars(module)
    # accelerate may have moved it to another name.
    for name in [name for name, value in own.items() if value is swap]:
        if name == "forward" and swap.earlier is None:
            del own[name]
        else:
            own[name] = swap.earlier or MethodType(type(module).forward, module)


def is_reached(module: nn.Module) -> bool:
    """Whether calls get to our forward. A framework's wrapper calls what it found. Of other code we cannot tell."""
    forward = _instance_forward(module)
    return forward is not None and (forward is changes_of(module).swap or owner_of(forward) is None)


def clear(module: nn.Module, running: Swap | None = None) -> None:
    """Takes this module's changes back, but leaves an empty swap where calls still reach it, as they do `running`."""
    own, changes = vars(module), changes_of(module)
    for name, (ours, *theirs) in changes.attributes.items():
        # What others have replaced since stays theirs.
        if own.get(name) is ours:
            del own[name]
            own.update((name, value) for value in theirs)
    changes.attributes, changes.runs, changes.left = {}, None, None
    if (swap := changes.swap) is not None:
        swap.empty()
        if swap is not running and not is_reached(module):
            changes.swap = None


def restore(module: nn.Module) -> None:
    """Takes back all of this module's changes."""
    if CHANGES in vars(module):
        swap = changes_of(module).swap
        clear(module)
        del vars(module)[CHANGES]
        if swap is not None:
            _take_out(module, swap)
