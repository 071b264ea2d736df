"""The table of public operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .kernels import Limit, declare
from .samples import Samples
from .tensors import VECTOR_TYPES
from .torch_ops import parameters_of, publish, results_of

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    # The binding's kernels that it runs, and the limits of the first.
    kernels: tuple[str, ...]
    limits: tuple[Limit, ...]
    # Keyword arguments of one small call. `doctor` and the tests that cover every operator run it.
    sample: Callable[[Samples], dict[str, Any]]
    # The types of sample that have a kernel.
    dtypes: tuple[torch.dtype, ...]
    # The relative error that its results may have, where that is more than their rounding.
    tolerance: float
    # The tensors that may be None, and those that it writes to without a gradient.
    optional: tuple[str, ...]
    overwrites: tuple[str, ...]


OPERATORS: dict[str, Operator] = {}


def operator(
    kernels: Sequence[str],
    sample: Callable[[Samples], dict[str, Any]],
    dtypes: tuple[torch.dtype, ...] = VECTOR_TYPES,
    tolerance: float = 0,
    *,
    overwrites: tuple[str, ...] = (),
    changes: tuple[str, ...] = (),
    results: str | None = None,
) -> Callable[[Function], Function]:
    """Enters a function in the table, and in `torch.ops` under its own name and signature.

    It `overwrites` arguments without a gradient, and `changes` them with one. `results` are the schema's, where the
    annotation cannot say them.
    """

    def register(function: Function) -> Function:
        name, annotations = function.__name__, function.__annotations__
        optional = tuple(key for key, annotation in annotations.items() if annotation == "Tensor | None")
        schema = f"({parameters_of(function, overwrites + changes)}) -> {results or results_of(function)}"
        publish(name, function, schema)
        limits, *_ = [declare(kernel) for kernel in kernels]
        OPERATORS[name] = Operator(
            function, tuple(kernels), tuple(limits), sample, dtypes, tolerance, optional, overwrites
        )
        return function

    return register
