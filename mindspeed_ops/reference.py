"""Each operator in plain PyTorch: `mindspeed_ops.reference.rms_norm` is `rms_norm`, with its reference forced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ._core.dispatch import with_reference
from ._core.operators import OPERATORS


@functools.cache
def __getattr__(name: str) -> Callable[..., Any]:
    if name not in OPERATORS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return with_reference(OPERATORS[name].function)


def __dir__() -> list[str]:
    return sorted(OPERATORS)
