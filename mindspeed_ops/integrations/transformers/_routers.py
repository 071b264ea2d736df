"""The routers of mixtures of experts."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.topk import moe_topk_softmax
from ._adapter import Formula, LeftAlone, Part, numbers, stand_in, trial
from ._swap import replace_forward


def _by_expert(weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Routers give a token's experts in different orders."""
    ids, order = ids.sort()
    return weights.gather(1, order), ids


class _Router(Formula):
    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        experts = module.num_experts
        biases = {name: numbers(experts).abs() / 4 for name in ("bias", "e_score_correction_bias")}
        attributes = {name: bias for name, bias in biases.items() if getattr(module, name, None) is not None}
        return {"weight": numbers(experts, 4) / 2, "hidden_dim": 4, **attributes}, (numbers(3, 4),)

    def comparable(self, result: Any) -> Any:
        return result[0], _by_expert(*result[1:])


@dataclass(frozen=True)
class SoftmaxRouter(_Router):
    """Its two conventions differ between versions of transformers, so `apply` finds them out."""

    reports_softmax: bool = False
    float_weights: bool = False

    operator = staticmethod(moe_topk_softmax)

    def run(self, operator: Any, router: Any, /, hidden_states: Tensor) -> Any:
        bias = getattr(router, "bias", None)
        logits = nn.functional.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight, bias)
        # A router without this setting always renormalises.
        weights, ids = operator(logits, router.top_k, bool(getattr(router, "norm_topk_prob", True)))
        scores = logits.softmax(-1, dtype=torch.float32) if self.reports_softmax else logits
        return scores, weights if self.float_weights else weights.to(logits.dtype), ids.long()

    def _keeps_float_weights(self, router: nn.Module) -> bool:
        with trial():
            attributes, (hidden,) = self.example(router)
            halved = {name: x.bfloat16() for name, x in attributes.items() if isinstance(x, Tensor)}
            weights = type(router).forward(stand_in(router, **attributes | halved), hidden.bfloat16())[1]
            return bool(weights.dtype == torch.float32)

    def apply(self, part: Part) -> str | None:
        part.require_known_forward()
        try:
            variants = itertools.product((False, True), [self._keeps_float_weights(part.module)])
            variant = next((v for v in itertools.starmap(SoftmaxRouter, variants) if v.matches(part.module)), None)
        except LeftAlone as reason:
            raise part.unrecognised(str(reason)) from reason
        if variant is None:
            raise part.unrecognised("it does not give the largest of a softmax")
        replace_forward(part.module, variant)
        return "moe_topk_softmax"
