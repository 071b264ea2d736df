"""The dense MLP. Its projections stay modules, so that adapters, quantisation and sharding go on working."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops.activation.swiglu import swiglu
from ._adapter import Formula, numbers


def around_the_limit(*shape: int) -> Tensor:
    """Numbers on both sides of any model's limit."""
    return numbers(*shape) * torch.logspace(-1, 2, shape[-1])


@dataclass(frozen=True)
class MLP(Formula):
    # The attribute that holds the limit, if gate and up are clipped.
    limit: str | None = None

    operator = staticmethod(swiglu)
    bypassed = ("act_fn",)

    def run(self, operator: Any, mlp: Any, /, x: Tensor) -> Any:
        limit = None if self.limit is None else getattr(mlp, self.limit, None)
        return mlp.down_proj(operator(mlp.gate_proj(x), mlp.up_proj(x), swiglu_limit=limit))

    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        projections = {"gate_proj": torch.clone, "up_proj": torch.flipud, "down_proj": torch.neg}
        return projections, (around_the_limit(4, 8),)
