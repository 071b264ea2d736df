"""What an adapter is: one variant of a model's part, the checks that a module is that variant, and our form of it."""

from __future__ import annotations

import abc
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ..._core.dispatch import with_reference
from ._foreign import owner_of, watches_calls
from ._rebinding import Rebound, globals_called_by, plain_forward, positional_names
from ._swap import has_hub_kernel, own_forward, replace, replace_forward, their_forward


class LeftAlone(Exception):
    """An adapter will not patch this module, and says why."""


class CannotAttend(Exception):
    """A layer and the masks that it gets must agree, so no layer of this model can take our attention."""


@dataclass(frozen=True)
class Request:
    """The arguments of one call of `patch_transformers`."""

    linear_cross_entropy: bool | Literal["train"]
    cube_dtype: torch.dtype | None
    attention: bool
    # The kernels that transformers applies by default give way to ours. Those of the user's `kernel_config` do not.
    over_hub_kernels: bool
    # None means under activation checkpointing, where only one layer holds the intermediates at a time.
    skip_recompute: bool | None = None
    # Nobody has asked for this model. So nothing is refused: a part or a call that we cannot serve stays as it was.
    is_automatic: bool = False
    # Why an automatic patch goes without our attention.
    attention_obstacle: str | None = None
    # The name of the group over which batches are cut. A group itself could not be copied with the model.
    context_parallel: str | None = None


@dataclass
class Part:
    """A module, and the class by which the table knows it: its own, or a base."""

    module: Any
    known: type[nn.Module]
    # The module that holds it, unless it is the root.
    parent: nn.Module | None
    request: Request
    # False when it is patched again, after others have changed it.
    is_first: bool
    # The layers of one class share a forward, which torch.compile then traces once.
    forwards: dict[tuple[object, ...], Rebound]
    # What its patch rests on, beside its own forward and children: entries of dictionaries, and the keys of others.
    readings: list[tuple[Mapping[str, Any], str]] = field(default_factory=list)
    tables: list[Mapping[Any, Any]] = field(default_factory=list)
    # Why the model's calls cannot go on without it.
    refusal: str | None = None
    # Whether it mixes tokens and was left, so that we do not know what it reads of a packed call.
    is_foreign_mixer: bool = False

    @property
    def argument_names(self) -> tuple[str, ...]:
        return positional_names(type(self.module), self.known)

    @property
    def file(self) -> dict[str, Any]:
        names: dict[str, Any] = getattr(plain_forward(self.known), "__globals__", {})
        return names

    def owner_of(self, function: Any) -> str | None:
        """A copy of a model's file, as remote code has, is no patch. transformers itself picks the two packages."""
        return owner_of(function, (self.known.__module__, "fla", "causal_conv1d"))

    def relies_on(self, names: Mapping[str, Any], *keys: str) -> None:
        self.readings += [(names, key) for key in keys]

    def replace(self, name: str, value: object) -> None:
        self.relies_on(vars(self.module), name)
        replace(self.module, name, value)

    def require_known_forward(self, may_be_wrapped: bool = False) -> None:
        """With `may_be_wrapped`, a framework's wrapper around the forward does no harm."""
        self.relies_on(self.file, *globals_called_by(self.known))
        if own_forward(type(self.module)) is not own_forward(self.known):
            raise LeftAlone(f"it overrides the forward of {self.known.__name__}")
        theirs = None if self.request.over_hub_kernels and has_hub_kernel(self.module) else their_forward(self.module)
        owner = self.owner_of(self.known.forward) or self.owner_of(theirs)
        if owner or (theirs is not None and not may_be_wrapped):
            raise LeftAlone(f"{owner or 'other code'} has replaced its forward")

    def bypass(self, name: str) -> None:
        """Ours does the work of this child without calling it, so nothing else may hang on that call."""
        if not isinstance(child := getattr(self.module, name, None), nn.Module):
            return
        hooks = [child._forward_pre_hooks, child._forward_hooks, child._backward_pre_hooks, child._backward_hooks]
        self.tables += hooks
        self.relies_on(vars(child), "forward")
        if watches_calls(hooks) or (not has_hub_kernel(child) and self.owner_of(their_forward(child))):
            raise LeftAlone(f"its {name} has a hook, or another forward")

    def rebound(self, names: dict[str, Any]) -> Rebound:
        """Its own forward, with `names` in place of those globals."""
        self.require_known_forward()
        theirs = globals_called_by(self.known)
        for name in names:
            if name not in theirs:
                raise self.unrecognised(f"its forward does not use {name}")
            if owner := self.owner_of(theirs[name]):
                raise LeftAlone(f"{owner} has replaced {name}")
        if (key := (self.known, *names)) not in self.forwards:
            try:
                self.forwards[key] = Rebound(self.known, names)
            except (AttributeError, LookupError, ValueError) as error:
                raise LeftAlone(f"its forward cannot be copied: {error}") from error
        return self.forwards[key]

    def unrecognised(self, difference: str) -> RuntimeError:
        version = sys.modules["transformers"].__version__
        return RuntimeError(
            f"patch_transformers: does not recognise the {self.known.__name__} of transformers {version}: {difference}"
        )


class Adapter(abc.ABC):
    mixes_tokens: ClassVar[bool] = False

    @abc.abstractmethod
    def apply(self, part: Part) -> str | None:
        """Patches the module and says what it now runs, or raises LeftAlone. None: there was nothing to do."""

    def hold(self, undo: ExitStack) -> None:  # noqa: B027
        """Makes the changes outside the model that last as long as the patch."""


@contextmanager
def trial() -> Iterator[None]:
    """For running the model's code on a small example, whatever the caller's defaults. It draws no random numbers."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        try:
            yield
        except LeftAlone:
            raise
        except Exception as error:
            raise LeftAlone(f"its code fails on a small example ({type(error).__name__}: {error})") from error


def numbers(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float32)


def stand_in(module: nn.Module, **attributes: Any) -> Any:
    """The module with small parameters in place of its own, which may be sharded, offloaded or on a device."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **attributes)
    return twin


def agree(theirs: Any, ours: Any) -> bool:
    if isinstance(ours, tuple):
        return isinstance(theirs, tuple) and len(theirs) == len(ours) and all(map(agree, theirs, ours))
    return bool(theirs.shape == ours.shape and torch.allclose(theirs.float(), ours.float(), rtol=1e-4, atol=1e-5))


class Formula(Adapter):
    """A forward that is one operator. A class's name does not tell its maths, so the two are compared on an example."""

    operator: ClassVar[Any]
    # The method that it replaces.
    method: ClassVar[str] = "forward"
    # The children whose work the operator does.
    bypassed: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def run(self, operator: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`operator` is ours, or its reference."""

    @abc.abstractmethod
    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        """The attributes of a small stand-in, and arguments for it."""

    def comparable(self, result: Any) -> Any:
        return result

    def matches(self, module: nn.Module) -> bool:
        with trial():
            attributes, inputs = self.example(module)
            twin = stand_in(module, **attributes)
            # A child may be patched already, and the example is on the CPU, where an NPU wheel has no kernel.
            theirs = with_reference(getattr(type(module), self.method))(twin, *inputs)
            return agree(
                self.comparable(theirs), self.comparable(self.run(with_reference(self.operator), twin, *inputs))
            )

    def require_match(self, module: nn.Module) -> None:
        if not self.matches(module):
            raise LeftAlone(f"its maths differs from {self.operator.__name__}")

    def apply(self, part: Part) -> str | None:
        part.require_known_forward()
        for name in self.bypassed:
            part.bypass(name)
        self.require_match(part.module)
        replace_forward(part.module, self)
        return str(self.operator.__name__)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(self.operator, module, *args, **kwargs)


@dataclass(frozen=True)
class Theirs(Adapter):
    """A part that we know, and have no operator for."""

    reason: str

    def apply(self, part: Part) -> str | None:
        raise LeftAlone(self.reason)
