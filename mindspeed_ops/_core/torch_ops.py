"""Offers Python functions in `torch.ops.mindspeed_ops`, on every target."""

from __future__ import annotations

import inspect
import string
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._bootstrap import process, runtime
from .._bootstrap.problem import Problem

# torch.library.infer_schema takes no optional result and no **kwargs.
_TYPES = {
    "Tensor": "Tensor",
    "int": "SymInt",
    "float": "float",
    "bool": "bool",
    "str": "str",
    "torch.dtype": "ScalarType",
    "tuple[Tensor, Tensor]": "Tensor[]",
    "Sequence[int]": "SymInt[]",
    "tuple[int, int]": "SymInt[2]",
    # A schema has no unions, so through torch.ops each of these has its first type.
    "Tensor | int": "Tensor",
    "Tensor | Sequence[int]": "Tensor",
    "str | ProcessGroup": "str",
    # No schema can carry a context. Where it is positional it keeps its place, and must be None.
    "CPContext": "Tensor",
}
# A schema has no name for bfloat16, only its number.
_DEFAULTS = {torch.float32: "float", torch.bfloat16: "15", (1, 1, 128): "[1, 1, 128]", (-1, -1): "[-1, -1]"}
# PyTorch takes each registration once, so this outlives a reload of the package.
# It is made two calls deep in a string, because a Library takes its callers' file names, and only in UTF-8.
library: torch.library.Library = process.get("library") or eval(
    '(lambda: torch.library.Library("mindspeed_ops", "FRAGMENT"))()'
)
process["library"] = library


def is_new(name: str) -> bool:
    """True once in a process for each name."""
    done: set[str] = process.setdefault("registered", set())
    was_new = name not in done
    done.add(name)
    return was_new


def _type(annotation: str, alias: str = "") -> str:
    name, optional, _ = annotation.partition(" | None")
    return _TYPES[name] + alias + "?" * bool(optional)


def parameters_of(function: Callable[..., Any], changes: Sequence[str] = ()) -> str:
    """A schema's parameters, from the annotations. `changes` are those that it writes to."""
    parts = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD or (name, parameter.kind) == ("cp_context", parameter.KEYWORD_ONLY):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        alias = f"({string.ascii_lowercase[changes.index(name)]}!)" if name in changes else ""
        default = (
            ""
            if parameter.default is parameter.empty
            else f"={_DEFAULTS.get(parameter.default, repr(parameter.default))}"
        )
        parts.append(f"{_type(parameter.annotation, alias)} {name}{default}")
    return ", ".join(parts)


def results_of(function: Callable[..., Any]) -> str:
    annotation = function.__annotations__["return"]
    if annotation.startswith("tuple["):
        return f"({', '.join(map(_type, annotation[len('tuple[') : -1].split(', ')))})"
    return "()" if annotation == "None" else _type(annotation)


def _is_taken(name: str) -> bool:
    if not is_new(f"{name} was looked for") or not torch._C._jit_get_schemas_for_operator(f"mindspeed_ops::{name}"):
        return name in process.setdefault("taken", set())
    process.setdefault("taken", set()).add(name)
    problem = Problem(f"another package has defined torch.ops.mindspeed_ops.{name}", f"Call mindspeed_ops.{name}.")
    warnings.warn(f"mindspeed_ops: {runtime.report(problem)}", RuntimeWarning, stacklevel=2)
    return True


def publish(name: str, function: Callable[..., Any], signature: str) -> None:
    """Autograd, fake tensors and compilers all see what the function calls."""
    if _is_taken(name) or not is_new(name):
        return
    library.define(name + signature)
    library.impl(name, function, "CompositeImplicitAutograd")
    if "!" in signature:
        # As in the binding: PyTorch's own handling of these aborts on an operator that changes an argument.
        for key in ("Negative", "Conjugate"):
            library.impl(name, torch.library.fallthrough_kernel, key)
