"""Checks of the arguments that are not tensors. Those that return a value give it as a plain Python number."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .tensors import FLOAT_TYPES


def one_of(op: str, name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def number(op: str, name: str, value: Any) -> float:
    if isinstance(value, (float, int, torch.SymFloat)):
        return value  # type: ignore[return-value]
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")
    return float(value)


def not_negative(op: str, name: str, value: Any) -> float:
    if not (converted := number(op, name, value)) >= 0:
        raise ValueError(f"{op}: {name} must be zero or more, got {value}")
    return converted


def optional_number(op: str, name: str, value: Any) -> float | None:
    return None if value is None else number(op, name, value)


def integer(op: str, name: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]
    if not isinstance(value, numbers.Integral):
        raise TypeError(f"{op}: {name} must be an integer, got {type(value).__name__}")
    return int(value)


def count(op: str, name: str, value: Any) -> int:
    if (converted := integer(op, name, value)) < 1:
        raise ValueError(f"{op}: {name} must be above zero, got {value}")
    return converted


def output_limit(op: str, dtype: torch.dtype | None) -> str | None:
    """Why no kernel writes this output_dtype, if none does."""
    one_of(op, "output_dtype", dtype, (None, *FLOAT_TYPES))
    if dtype == torch.float64:
        return "the kernels write bfloat16, float16 and float32, and this call asks for float64"
    return None


def rank(op: str, name: str, value: object, layouts: Sequence[str]) -> int:
    """For a tensor that has one of several layouts, before it is viewed as that of its table."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")
    if value.dim() not in [layout.count(",") + 1 for layout in layouts]:
        raise ValueError(f"{op}: {name} must have shape [{'] or ['.join(layouts)}], got {list(value.shape)}")
    return value.dim()


def unsupported(op: str, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Refuses the arguments that would change the result, and that we do not obey, unless they are at their default."""
    for name, default in defaults.items():
        value = given.get(name)
        if value is not None and (isinstance(value, Tensor) or value != default):
            got = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"{op}: {name} is not supported, and must be {default!r}, got {got}")


def keywords(op: str, given: Mapping[str, Any], refused: Mapping[str, Any], hints: Collection[str]) -> None:
    """Extra keywords. `hints` change no result, and any that is neither one nor `refused` is a mistake."""
    unsupported(op, given, refused)
    for name in given:
        if name not in refused and name not in hints:
            raise TypeError(f"{op} got an unexpected keyword argument {name!r}")
