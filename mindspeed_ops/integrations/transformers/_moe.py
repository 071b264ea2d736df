"""The router and the experts of a mixture of experts. Nothing here waits for the device."""

from __future__ import annotations

import functools
import math
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.experts import moe_w2_reduce, moe_w13
from ...ops.gemm import grouped_matmul
from ...ops.swiglu import clipped_swiglu
from ...ops.topk import moe_topk_softmax
from ._choice import needs_gradient, type_on_cube
from ._swap import find, replace, replace_forward, share, unrecognised

NAME = "mindspeed_ops"
# The kernels for a few tokens read an expert once for each token that chose it; the grouped product reads it once.
FEW_TOKENS = 16


def _route(
    reports_softmax: bool, float_weights: bool, router: Any, hidden_states: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    logits = nn.functional.linear(hidden_states.reshape(-1, router.hidden_dim), router.weight)
    # Qwen3.5-MoE has no such setting, and always renormalises.
    weights, ids = moe_topk_softmax(logits, router.top_k, bool(getattr(router, "norm_topk_prob", True)))
    scores = logits.softmax(-1, dtype=torch.float32) if reports_softmax else logits
    return scores, weights if float_weights else weights.to(logits.dtype), ids.long()


def _conventions_of(router: nn.Module) -> tuple[bool, bool]:
    """Whether its first result is the softmax, and whether its weights stay float32, as a tiny call shows."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        logits = torch.tensor([[3.0, 1.0, 2.0]], dtype=torch.bfloat16)
        settings = {
            "weight": torch.eye(3, dtype=torch.bfloat16),
            "hidden_dim": 3,
            "num_experts": 3,
            "top_k": 2,
            "norm_topk_prob": True,
        }
        try:
            scores, weights, ids = type(router).forward(SimpleNamespace(**settings), logits)
        except (AttributeError, TypeError, ValueError) as error:
            raise unrecognised(router, f"its forward needs more than a softmax router has ({error})") from error
        reports_softmax = torch.allclose(scores.float(), logits.float().softmax(-1))
        is_top_k = ids.tolist() == [[0, 2]] and torch.allclose(
            weights.float(), torch.tensor([3.0, 2.0]).softmax(0), rtol=0.01
        )
    if not (is_top_k and (reports_softmax or torch.equal(scores, logits))):
        raise unrecognised(router, "it does not give the largest of a softmax")
    return reports_softmax, weights.dtype == torch.float32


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
        replace_forward(router, functools.partial(_route, *_conventions_of(router)), undo)
    for experts in find(model, "Experts"):
        if not all(hasattr(experts, name) for name in ("config", "gate_up_proj", "down_proj")):
            raise unrecognised(experts, "it does not keep its experts in gate_up_proj and down_proj")
        share(NAME, _register, undo)
        replace(experts, "config", _ExpertsConfig(experts.config, cube_dtype), undo)
