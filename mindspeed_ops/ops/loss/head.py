"""What the operators on an LM head share: the form of its logits."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ..._core import checks as check
from ..._core.precision import wide


def factor(op: str, name: str, value: Any) -> float:
    """A scale or a temperature."""
    if not 0 < (number := check.number(op, name, value)) < math.inf:
        raise ValueError(f"{op}: {name} must be finite and above zero, got {value}")
    return number


def cap(op: str, name: str, value: Any) -> float:
    if not 0 <= (number := check.number(op, name, value)) < math.inf:
        raise ValueError(f"{op}: {name} must be finite, and zero or more, got {value}")
    return number


def logits_of(hidden: Tensor, weight: Tensor, bias: Tensor | None, logit_scale: float, softcap: float) -> Tensor:
    """For the references, whose weight is widened already."""
    logits = wide(hidden) @ weight.t()
    logits = (logits if bias is None else logits + bias.to(logits.dtype)) * logit_scale
    return softcap * (logits / softcap).tanh() if softcap else logits
