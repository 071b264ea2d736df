"""The RMS norms, plain and gated."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ops.norm.norms import rms_norm, rms_norm_gated
from ._adapter import Formula, numbers


def epsilon_of(norm: Any) -> Any:
    """transformers has renamed it in the norms that have no weight."""
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


class Norm(Formula):
    """Its result has the type of its input."""

    operator = staticmethod(rms_norm)

    def run(self, operator: Any, norm: Any, /, hidden_states: Tensor) -> Any:
        return operator(hidden_states, norm.weight, norm.variance_epsilon)

    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        # So small that epsilon counts.
        return {"weight": numbers(8)}, (numbers(2, 8) / 500,)


class PromotingNorm(Norm):
    """Llama's, whose result is float32 if its weight is."""

    def run(self, operator: Any, norm: Any, /, hidden_states: Tensor) -> Any:
        y = operator(hidden_states, norm.weight, norm.variance_epsilon)
        return y if y.dtype == norm.weight.dtype else y.to(torch.promote_types(y.dtype, norm.weight.dtype))


class ZeroCentredNorm(Norm):
    """It stores its weight less one."""

    def run(self, operator: Any, norm: Any, /, x: Tensor) -> Any:
        return operator(x, 1.0 + norm.weight.float(), norm.eps)


class UnweightedNorm(Norm):
    def run(self, operator: Any, norm: Any, /, x: Tensor) -> Any:
        return operator(x, None, epsilon_of(norm))


class GatedNorm(Formula):
    operator = staticmethod(rms_norm_gated)

    def run(self, operator: Any, norm: Any, /, hidden_states: Tensor, gate: Tensor) -> Any:
        activation = getattr(norm, "activation", "silu")
        return operator(hidden_states, gate, norm.weight, activation=activation, eps=norm.variance_epsilon)

    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        return {"weight": numbers(8)}, (numbers(3, 8) / 500, numbers(8, 3).T.flip(0))
