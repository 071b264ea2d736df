"""What an adapter is: one variant of a model's part, the checks that a module is that variant, and our form of it."""

from __future__ import annotations

import abc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from ..._operators import OPERATORS
from ._swap import Rebound, foreign_forward, globals_called_by, own_forward, positional_names, replace_forward


class LeftAlone(Exception):
    """An adapter will not patch this module, and says why."""


@dataclass
class Request:
    """The arguments of one call of `patch_transformers`."""

    linear_cross_entropy: bool | Literal["train"]
    cube_dtype: torch.dtype | None
    attention: bool
    # What the handle takes back.
    undo: ExitStack = field(default_factory=ExitStack)
    # The layers of one class share a forward, which torch.compile then traces once.
    forwards: dict[type, Rebound] = field(default_factory=dict)


@dataclass
class Part:
    """A module, and the class by which the table knows it: its own, or a base."""

    module: Any
    known: type[nn.Module]
    request: Request

    @property
    def argument_names(self) -> tuple[str, ...]:
        return positional_names(type(self.module), self.known)

    def require_known_forward(self) -> None:
        if own_forward(type(self.module)) is not own_forward(self.known):
            raise LeftAlone(f"it overrides the forward of {self.known.__name__}")
        if foreign_forward(self.module) is not None:
            raise LeftAlone("other code has replaced its forward")

    def rebound(self, names: dict[str, Any]) -> Rebound:
        """Its own forward, with `names` in place of those globals."""
        self.require_known_forward()
        if missing := [name for name in names if name not in globals_called_by(self.known)]:
            raise self.unrecognised(f"its forward does not use {missing[0]}")
        if self.known not in self.request.forwards:
            try:
                self.request.forwards[self.known] = Rebound(self.known, names)
            except (AttributeError, LookupError, ValueError) as error:
                raise LeftAlone(f"its forward cannot be copied: {error}") from error
        return self.request.forwards[self.known]

    def unrecognised(self, difference: str) -> RuntimeError:
        version = sys.modules["transformers"].__version__
        return RuntimeError(
            f"patch_transformers: does not recognise the {self.known.__name__} of transformers {version}: "
            f"{difference}. It knows the model code of 5.2 and of 5.27"
        )


class Adapter(abc.ABC):
    @abc.abstractmethod
    def apply(self, part: Part) -> str | None:
        """Patches the module and says what it now runs, or raises LeftAlone. None: there was nothing to do."""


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


def reference_of(operator: Callable[..., Any]) -> Any:
    return OPERATORS[operator.__name__].reference


class Formula(Adapter):
    """A forward that is one operator. A class's name does not tell its maths, so the two are compared on an example."""

    operator: ClassVar[Any]
    # The method that it replaces.
    method: ClassVar[str] = "forward"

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
            theirs = getattr(type(module), self.method)(twin, *inputs)
            return agree(self.comparable(theirs), self.comparable(self.run(reference_of(self.operator), twin, *inputs)))

    def require_match(self, module: nn.Module) -> None:
        if not self.matches(module):
            raise LeftAlone(f"its maths differs from {self.operator.__name__}")

    def apply(self, part: Part) -> str | None:
        part.require_known_forward()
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
