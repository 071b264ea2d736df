"""The router and the experts of a mixture of experts. Nothing here waits for the device."""

from __future__ import annotations

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.experts import moe_w2_reduce, moe_w13
from ...ops.gemm import grouped_matmul
from ...ops.swiglu import clipped_swiglu
from ...ops.topk import moe_topk_softmax
from ._choice import needs_gradient, type_on_cube
from ._swap import find, replace, replace_forward, share

NAME = "mindspeed_ops"
# The kernels for a few tokens read an expert once for each token that chose it; the grouped product reads it once.
FEW_TOKENS = 16


def _route(router: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits = nn.functional.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
    # Qwen3.5-MoE has no such setting, and always renormalises.
    weights, ids = moe_topk_softmax(logits, router.top_k, bool(getattr(router, "norm_topk_prob", True)))
    return logits, weights.to(logits.dtype), ids.long()


def _swiglu(gate_up: Tensor) -> Tensor:
    return clipped_swiglu(gate_up, swiglu_alpha=1.0, swiglu_limit=math.inf, up_bias=0.0)


def _token_by_token(hidden: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    ids = ids.masked_fill(ids >= w13.shape[0], -1)
    return moe_w2_reduce(_swiglu(moe_w13(hidden, w13, ids)), w2, ids, weights)


def _scatter(rows: Tensor, places: Tensor) -> Tensor:
    """A permutation whose backward is a gather, where that of indexing would accumulate."""
    return torch.empty_like(rows).index_copy_(0, places, rows)


def _expert_by_expert(
    hidden: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, dtype: torch.dtype
) -> Tensor:
    # Another rank's experts sort past the last group, where the products and their gradients are zero.
    sorted_ids, order = ids.flatten().long().sort(stable=True)
    sizes = torch.searchsorted(sorted_ids, torch.arange(w13.shape[0] + 1, device=ids.device)).diff()
    places = _scatter(torch.arange(order.shape[0], device=ids.device), order)
    rows = _scatter(hidden.to(dtype).repeat_interleave(ids.shape[1], dim=0), places)
    act = _swiglu(grouped_matmul(rows, w13.to(dtype), sizes))
    # Weighting here spares the backward the wider rows that come out of w2.
    act = (act * _scatter(weights.reshape(-1, 1), places)).to(dtype)
    routed = _scatter(grouped_matmul(act, w2.to(dtype), sizes), order)
    return routed.view(*ids.shape, hidden.shape[1]).sum(1, dtype=hidden.dtype)


def _run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Under expert parallelism, an id past the last expert stands for one on another rank, and adds nothing."""
    inputs = hidden_states, experts.gate_up_proj, experts.down_proj, top_k_index, top_k_weights
    if hidden_states.shape[0] <= FEW_TOKENS and not needs_gradient(*inputs):
        return _token_by_token(*inputs)
    return _expert_by_expert(*inputs, type_on_cube(hidden_states, getattr(experts.config, "cube_dtype", None)))


def _registry() -> Any:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    return ALL_EXPERTS_FUNCTIONS


def _register(undo: ExitStack) -> None:
    _registry().register(NAME, _run_experts)
    # The interface has no call that takes a function out again.
    undo.callback(_registry()._global_mapping.pop, NAME, None)


class _ExpertsConfig:
    """One module's view of a config, which other models may share."""

    def __init__(self, config: Any, cube_dtype: torch.dtype | None) -> None:
        self.shared, self.cube_dtype = config, cube_dtype

    @property
    def _experts_implementation(self) -> Any:
        # A copy of a patched model may outlive the registration.
        return NAME if NAME in _registry()._global_mapping else self.shared._experts_implementation

    def __getattr__(self, name: str) -> Any:
        # Copying and unpickling look for special methods on an object that is still empty.
        if name == "shared" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.shared, name)


def patch_moe(model: nn.Module, cube_dtype: torch.dtype | None, undo: ExitStack) -> None:
    for router in find(model, "TopKRouter"):
        replace_forward(router, _route, undo)
    for experts in find(model, "Experts"):
        share(NAME, _register, undo)
        replace(experts, "config", _ExpertsConfig(experts.config, cube_dtype), undo)
