"""Kimi delta attention: the delta rule with a decay for each channel, and the gate that makes those decays."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ops.linear_attention.decode_kda import fused_recurrent_kda
from ...ops.linear_attention.gates import fused_kda_gate
from ...ops.linear_attention.kda import chunk_kda
from ._adapter import Formula, numbers
from ._delta_rule import GatedDeltaRule


class KimiDeltaRule(GatedDeltaRule):
    theirs = ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention")
    by_chunk = staticmethod(chunk_kda)
    by_token = staticmethod(fused_recurrent_kda)


class ForgetGate(Formula):
    """Its two projections stay modules. Kimi-Linear's has no lower bound."""

    operator = staticmethod(fused_kda_gate)

    def run(self, operator: Any, gate: Any, /, hidden_states: Tensor) -> Any:
        g = gate.f_b_proj(gate.f_a_proj(hidden_states)).unflatten(-1, (-1, gate.head_dim))
        return operator(g, gate.A_log, gate.dt_bias, getattr(gate, "safe_gate_lower_bound", None))

    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        parameters = {"A_log": numbers(1, 1, 2, 1), "dt_bias": numbers(8), "num_heads": 2, "head_dim": 4}
        return {"f_a_proj": torch.fliplr, "f_b_proj": torch.neg, **parameters}, (numbers(1, 3, 8),)
