"""The experts of a mixture. Nothing here waits for the device.

They go through transformers' table of implementations, since expert parallelism wraps the module's own forward.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._core.dispatch import outside_the_graph, with_reference
from ...ops.activation.swiglu import clipped_swiglu
from ...ops.moe.experts import moe_w2_reduce, moe_w13
from ...ops.moe.mixture import moe_experts
from ._adapter import Adapter, LeftAlone, Part, agree, trial
from ._choice import needs_gradient, type_for
from ._mlp import around_the_limit
from ._rebinding import ConfigView

NAME = "mindspeed_ops"
# The kernels for a few tokens read an expert once for each token that chose it; the grouped product reads it once.
FEW_TOKENS = 16


@dataclass(frozen=True)
class Experts(Adapter):
    """`gate_up_proj` is `[E, 2I, H]`, gate first, and `down_proj` is `[E, H, I]`."""

    # The attribute that holds the limit, if gate and up are clipped.
    limit: str | None = None

    # transformers' `is_transposed` and `has_bias`.
    layout: ClassVar[tuple[bool, bool]] = (False, False)
    interleaved: ClassVar[bool] = False

    def constants(self, experts: Any) -> tuple[float, float, float]:
        """The SwiGLU's alpha, its limit, and the bias of up."""
        return 1.0, math.inf if self.limit is None else getattr(experts, self.limit), 0.0

    def parameters(self, experts: Any) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """The matrices and the biases, as `moe_experts` takes them."""
        return experts.gate_up_proj, experts.down_proj, None, None

    def by_token(self, experts: Any, hidden: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ids = ids.masked_fill((ids < 0) | (ids >= experts.gate_up_proj.shape[0]), -1)
        act = clipped_swiglu(moe_w13(hidden, experts.gate_up_proj, ids), *self.constants(experts))
        return moe_w2_reduce(act, experts.down_proj, ids, weights)

    def by_expert(
        self, experts: Any, hidden: Tensor, ids: Tensor, weights: Tensor, cube_dtype: torch.dtype | None
    ) -> Tensor:
        dtype = type_for("moe_experts", hidden, cube_dtype)
        w13, w2, w13_bias, w2_bias = self.parameters(experts)
        tensors = hidden.to(dtype), w13.to(dtype), w2.to(dtype), ids, weights, w13_bias, w2_bias
        return moe_experts(*tensors, *self.constants(experts), self.interleaved).to(hidden.dtype)

    def run(self, experts: Any, hidden: Tensor, ids: Tensor, weights: Tensor, cube_dtype: torch.dtype | None) -> Tensor:
        """An id below zero or past the last expert stands for one on another rank, and adds nothing."""
        if hidden.shape[0] <= FEW_TOKENS and not needs_gradient(
            hidden, weights, experts.gate_up_proj, experts.down_proj
        ):
            return self.by_token(experts, hidden, ids, weights)
        return self.by_expert(experts, hidden, ids, weights, cube_dtype)

    def require_match(self, experts: Any) -> None:
        if not all(hasattr(experts, name) for name in ("config", "is_transposed", "gate_up_proj", "down_proj")):
            raise LeftAlone("it does not keep its experts in gate_up_proj and down_proj, behind transformers' table")
        if (experts.is_transposed, experts.has_bias) != self.layout or getattr(experts, "has_post_expert_norm", False):
            raise LeftAlone("its weights are not laid out as this family's are")
        with trial():
            gate_up = around_the_limit(4, 8).repeat(1, 2).roll(1, 1)
            halves = gate_up.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.interleaved else gate_up
            if not agree(
                experts._apply_gate(gate_up), with_reference(clipped_swiglu)(halves, *self.constants(experts))
            ):
                raise LeftAlone("its activation differs from clipped_swiglu")

    def apply(self, part: Part) -> str | None:
        part.require_known_forward(may_be_wrapped=True)
        part.bypass("act_fn")
        self.require_match(part.module)
        part.replace("config", _ExpertsConfig(part.module.config, self, part.request.cube_dtype))
        return "moe_experts"

    def hold(self, undo: ExitStack) -> None:
        _register()
        _users.append(self)
        undo.callback(_release, self)


class GptOssExperts(Experts):
    """Its matrices are transposed and have biases, and the channels of gate and up alternate."""

    layout = (True, True)
    interleaved = True

    def constants(self, experts: Any) -> tuple[float, float, float]:
        return experts.alpha, experts.limit, 1.0

    def parameters(self, experts: Any) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        return experts.gate_up_proj.mT, experts.down_proj.mT, experts.gate_up_proj_bias, experts.down_proj_bias

    def run(self, experts: Any, hidden: Tensor, ids: Tensor, weights: Tensor, cube_dtype: torch.dtype | None) -> Tensor:
        """The kernels for a few tokens take neither its layout nor a bias."""
        return self.by_expert(experts, hidden, ids, weights, cube_dtype)


@outside_the_graph
def _for_unpatched(experts: Any) -> Experts:
    """A model that is not patched may name this implementation in its config, whatever its experts compute."""
    adapter = Experts()
    try:
        adapter.require_match(experts)
    except LeftAlone as reason:
        name = type(experts).__name__
        raise ValueError(f'experts_implementation="{NAME}" cannot serve this {name}: {reason}') from reason
    return adapter


def _run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    adapter, cube_dtype = getattr(experts.config, "patched_with", None) or (_for_unpatched(experts), None)
    return adapter.run(experts, hidden_states, top_k_index, top_k_weights, cube_dtype)


# The patches that need the registration.
_users: list[Experts] = []


def _implementations() -> Any:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    # The interface has no call that takes a function out again.
    return ALL_EXPERTS_FUNCTIONS._global_mapping


@outside_the_graph
def _register() -> str:
    _implementations()[NAME] = _run_experts
    return NAME


def _release(user: Experts) -> None:
    _users.remove(user)
    if not _users:
        _implementations().pop(NAME, None)


class _ExpertsConfig(ConfigView):
    def __init__(self, config: Any, adapter: Experts, cube_dtype: torch.dtype | None) -> None:
        super().__init__(config)
        self.patched_with = adapter, cube_dtype

    @property
    def _experts_implementation(self) -> str:
        # A copy of a patched model outlives the patch, or is loaded in another process.
        return _register()
