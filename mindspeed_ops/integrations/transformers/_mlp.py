"""The dense MLP. Its projections stay modules, so that adapters, quantisation and sharding go on working."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops.activation.geglu import geglu
from ...ops.activation.swiglu import clipped_swiglu, swiglu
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


class DropoutMLP(MLP):
    """Seed-OSS's drops some of its result."""

    def run(self, operator: Any, mlp: Any, /, x: Tensor) -> Any:
        return torch.nn.functional.dropout(super().run(operator, mlp, x), mlp.residual_dropout, mlp.training)

    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        attributes, inputs = super().example(module)
        return attributes | {"training": False}, inputs


class GeluMLP(MLP):
    operator = staticmethod(geglu)  # type: ignore[assignment]

    def run(self, operator: Any, mlp: Any, /, x: Tensor) -> Any:
        return mlp.down_proj(operator(mlp.gate_proj(x), mlp.up_proj(x)))


class JoinedMLP(Formula):
    """Phi-3's and GLM's have one projection for gate and up."""

    operator = staticmethod(clipped_swiglu)
    bypassed = ("activation_fn",)

    def run(self, operator: Any, mlp: Any, /, hidden_states: Tensor) -> Any:
        return mlp.down_proj(operator(mlp.gate_up_proj(hidden_states), 1.0, math.inf, 0.0))

    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        projections = {"gate_up_proj": lambda x: torch.cat([x, x.flip(0)], -1), "down_proj": torch.neg}
        return projections, (around_the_limit(4, 8),)
