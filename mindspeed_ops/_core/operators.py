"""The table of public operators."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from . import kernels as _kernels
from .samples import Samples
from .tensors import VECTOR_TYPES
from .torch_ops import parameters_of, publish, results_of

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    reference: Callable[..., Any]
    # The binding's kernels that it runs, and the limits of the first.
    kernels: tuple[str, ...]
    limits: tuple[_kernels.Limit, ...]
    # Keyword arguments of one small call. `doctor` and the tests that cover every operator run it.
    sample: Callable[[Samples], dict[str, Any]]
    # The types of sample that have a kernel.
    dtypes: tuple[torch.dtype, ...]
    # The relative error that its results may have, where that is more than their rounding.
    tolerance: float
    # The tensors that may be None, and those that it writes to without a gradient.
    optional: tuple[str, ...]
    overwrites: tuple[str, ...]
    # Of torch.ops.mindspeed_ops.<its name>, the one that has its signature.
    overload: str


OPERATORS: dict[str, Operator] = {}


def operator(
    reference: Callable[..., Any],
    kernels: Sequence[str],
    sample: Callable[[Samples], dict[str, Any]],
    dtypes: tuple[torch.dtype, ...] = VECTOR_TYPES,
    tolerance: float = 0,
    *,
    overwrites: tuple[str, ...] = (),
    changes: tuple[str, ...] = (),
    results: str | None = None,
    default_overload: tuple[Callable[..., Any], str] | None = None,
) -> Callable[[Function], Function]:
    """Enters a function in the table, and in `torch.ops` under its own name and signature.

    It `overwrites` arguments without a gradient, and `changes` them with one. `results` are the schema's, where the
    annotation cannot say them. With a `default_overload`, a function and its schema, this one becomes `.public`.
    """

    def register(function: Function) -> Function:
        name, parameters = function.__name__, inspect.signature(function).parameters
        optional = tuple(key for key, parameter in parameters.items() if parameter.annotation == "Tensor | None")
        if default_overload:
            publish(name, *default_overload)
        signature = f"({parameters_of(function, overwrites + changes)}) -> {results or results_of(function)}"
        publish(f"{name}.public" if default_overload else name, function, signature)
        limits, *_ = [_kernels.declare(kernel) for kernel in kernels]
        overload = "public" if default_overload else "default"
        OPERATORS[name] = Operator(
            function,
            reference,
            tuple(kernels),
            tuple(limits),
            sample,
            dtypes,
            tolerance,
            optional,
            overwrites,
            overload,
        )
        return function

    return register
