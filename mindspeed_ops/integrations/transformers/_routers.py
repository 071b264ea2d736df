"""The routers of mixtures of experts."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.moe.topk import SCORES, moe_biased_topk, moe_topk_softmax
from ._adapter import Formula, LeftAlone, Part, numbers, stand_in, trial
from ._swap import replace_forward


def _by_expert(weights: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Routers give a token's experts in different orders."""
    ids, order = ids.sort()
    return weights.gather(1, order), ids


def _biases(experts: int) -> Tensor:
    """None is negative: transformers 5.2 would then choose experts outside the groups that it kept."""
    return numbers(experts).abs() / 4


class _Router(Formula):
    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        experts = module.num_experts
        biases = [name for name in ("bias", "e_score_correction_bias") if getattr(module, name, None) is not None]
        attributes = dict.fromkeys(biases, _biases(experts))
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


class GroupedRouter(_Router):
    """DeepSeek-V3's: sigmoids of float32 logits, chosen with a bias, within the best groups."""

    operator = staticmethod(moe_biased_topk)

    def run(self, operator: Any, router: Any, /, hidden_states: Tensor) -> Any:
        logits = nn.functional.linear(hidden_states.reshape(-1, router.hidden_dim).float(), router.weight.float())
        weights, ids = _choose_in_groups(operator, router, logits, router.e_score_correction_bias, router.num_group)
        return logits, weights, ids

    def apply(self, part: Part) -> str | None:
        # In transformers 5.2 it only projects, and its block chooses.
        return super().apply(part) if hasattr(part.module, "num_group") else None


def _choose_in_groups(operator: Any, settings: Any, logits: Tensor, bias: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    renormalize, scale = bool(settings.norm_topk_prob), settings.routed_scaling_factor
    weights, ids = operator(logits, bias, settings.top_k, "sigmoid", groups, settings.topk_group, renormalize, scale)
    return weights.to(logits.dtype), ids.long()


class RoutingBlock(Formula):
    """The block around a `GroupedRouter`, which in transformers 5.2 makes the choice in a method of its own."""

    operator = staticmethod(moe_biased_topk)
    method = "route_tokens_to_experts"

    def run(self, operator: Any, block: Any, /, router_logits: Tensor) -> Any:
        bias = block.gate.e_score_correction_bias
        weights, ids = _choose_in_groups(operator, block, router_logits, bias, block.n_group)
        return ids, weights

    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        experts = module.n_routed_experts
        return {"gate": SimpleNamespace(e_score_correction_bias=_biases(experts))}, (numbers(3, experts),)

    def comparable(self, result: Any) -> Any:
        return _by_expert(result[1], result[0])

    def apply(self, part: Part) -> str | None:
        if not hasattr(part.module, self.method):
            return None
        part.relies_on(vars(part.module), self.method)
        part.relies_on(vars(part.known), self.method)
        if owner := part.owner_of(getattr(part.module, self.method)):
            raise LeftAlone(f"{owner} has replaced its {self.method}")
        self.require_match(part.module)
        part.replace(self.method, functools.partial(self, part.module))
        return "moe_biased_topk"


@dataclass(frozen=True)
class BiasedRouter(_Router):
    """DeepSeek-V4's has no groups. It holds its score as a function, so `apply` finds out which that is."""

    score: str = SCORES[0]

    operator = staticmethod(moe_biased_topk)

    def run(self, operator: Any, router: Any, /, hidden_states: Tensor) -> Any:
        logits = nn.functional.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
        bias, scale = router.e_score_correction_bias, router.routed_scaling_factor
        weights, ids = operator(logits, bias, router.top_k, self.score, scale=scale)
        return logits, weights.to(logits.dtype), ids.long()

    def apply(self, part: Part) -> str | None:
        part.require_known_forward()
        variant = next((variant for variant in map(BiasedRouter, SCORES) if variant.matches(part.module)), self)
        return Formula.apply(variant, part)


class MiniMaxRouter(_Router):
    """Sigmoids, chosen with a bias that its block holds."""

    operator = staticmethod(moe_biased_topk)

    def run(self, operator: Any, router: Any, /, hidden_states: Tensor, e_score_correction_bias: Tensor) -> Any:
        hidden = hidden_states.reshape(-1, router.hidden_dim).to(router.weight.dtype)
        logits = nn.functional.linear(hidden, router.weight)
        weights, ids = operator(logits, e_score_correction_bias, router.top_k, "sigmoid")
        return logits, weights, ids.long()

    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        attributes, inputs = super().example(module)
        return attributes, (*inputs, _biases(module.num_experts))
