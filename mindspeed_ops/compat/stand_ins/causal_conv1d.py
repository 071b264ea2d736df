"""The `causal_conv1d` package, whose channels come before its tokens."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import checks as check
from ..._core.indices import blocks_at
from ..._core.tensors import Tensors, floats, indices
from ...ops.linear_attention import convolution, decode
from ...ops.linear_attention.decode_reference import slots_of, store_in_slots
from . import _transformers
from ._group import Group, Hook, Names, is_ours
from ._imports import replace

# In that package's terms, which are what its callers know.
WHOLE = Tensors(
    {
        "weight": floats("D,W", above_zero=("W",)),
        "x": floats("B,D,T"),
        "initial_states final_states_out": floats("B,D,L"),
    }
)
STEP = Tensors(
    {"weight": floats("D,W"), "x": floats("B,D,..."), "conv_state": floats("S,D,L"), "cache_seqlens": indices("B")}
)


def _check(op: str, table: Tensors, x: Tensor, weight: Tensor, **others: Tensor | None) -> None:
    if check.rank(op, "x", x, ["B,D,T"] if table is WHOLE else ["B,D", "B,D,T"]) == 3:
        check.rank(op, "weight", weight, ["D,W"])
        if x.shape[1] != weight.shape[0] == x.shape[2]:
            raise ValueError(
                f"{op}: x must have shape [B, {weight.shape[0]}, T], channels first, and got {list(x.shape)}, which is "
                "[B, T, D]. MindSpeed-MM passes that with causal_conv1d_implementation='eager': choose 'triton' and "
                "provide 'mindspeed', or do not provide 'causal_conv1d'"
            )
    table.check(op, {"weight": weight, "x": x, **others}, [name for name in others if name != "conv_state"])


def _laid_out_like(y: Tensor, x: Tensor) -> Tensor:
    return y.contiguous() if x.is_contiguous() else y


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """x is `[B, D, T]`, weight `[D, W]`, and a state `[B, D, W - 1]`."""
    op, states = "causal_conv1d_fn", {"initial_states": initial_states, "final_states_out": final_states_out}
    _check(op, WHOLE, x, weight, **states)
    for name, state in states.items():
        if state is not None and state.shape[2] != weight.shape[1] - 1:
            raise ValueError(
                f"{op}: {name} must have shape {[*x.shape[:2], weight.shape[1] - 1]}, got {list(state.shape)}"
            )
    # Our states are one input longer, and their oldest feeds no output.
    initial = None if initial_states is None else torch.nn.functional.pad(initial_states, (1, 0))
    y, final = convolution.causal_conv1d(
        x.mT, weight.t(), bias, None, initial, activation, None, return_final_states, seq_idx=seq_idx
    )
    y = _laid_out_like(y.mT, x)
    if final is None:
        return y
    return y, final[..., 1:] if final_states_out is None else final_states_out.copy_(final[..., 1:])


def _ring_order(state: Tensor, oldest: Tensor) -> Tensor:
    """For each row of a ring `[B, D, L]`, the places of its inputs, from the oldest on."""
    places = (oldest.long()[:, None] + torch.arange(state.shape[2], device=state.device)) % state.shape[2]
    return places[:, None].expand(state.shape)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """x is `[B, D]` or `[B, D, T]`, and conv_state `[S, D, L]` changes in place. cache_seqlens makes that a ring."""
    op = "causal_conv1d_update"
    _check(op, STEP, x, weight, conv_state=conv_state, cache_seqlens=cache_seqlens)
    tokens = x.mT if x.dim() == 3 else x
    if cache_seqlens is None:
        y = decode.causal_conv1d_update(tokens, conv_state, weight.t(), bias, activation, conv_state_indices)
    else:
        slots = slots_of(op, conv_state, conv_state_indices)
        rings = blocks_at(conv_state, slots)
        in_order = rings.gather(2, _ring_order(rings, cache_seqlens))
        y = decode.causal_conv1d_update(tokens, in_order, weight.t(), bias, activation)
        rings.scatter_(2, _ring_order(rings, cache_seqlens + (x.shape[2] if x.dim() == 3 else 1)), in_order)
        y = store_in_slots(conv_state, slots, rings, y)
    return _laid_out_like(y.mT, x) if x.dim() == 3 else y


def _convolve(conv1d: nn.Conv1d, x: Tensor) -> Any:
    return causal_conv1d_fn(x, conv1d.weight.squeeze(1), conv1d.bias)


def _reach_mamba(module: ModuleType, undo: ExitStack) -> None:
    """Off CUDA, a 5.2 Mamba never looks for the package. It runs its Conv1d, and keeps the causal part."""
    for name, mixer in vars(module).items():
        if name.endswith("MambaMixer") and hasattr(mixer, "slow_forward"):
            replace(mixer, "__init__", _with_our_convolution(mixer.__init__), undo)


def _with_our_convolution(initialise: Any) -> Any:
    @functools.wraps(initialise)
    def with_ours(mixer: Any, *args: Any, **kwargs: Any) -> None:
        initialise(mixer, *args, **kwargs)
        mixer.conv1d.forward = functools.partial(_convolve, mixer.conv1d)

    return with_ours


def _hook_for(name: str) -> Hook | None:
    if name.startswith("transformers.") and name.endswith((".modeling_mamba", ".modeling_falcon_mamba")):
        return _reach_mamba
    return _transformers.hook_for("causal_conv1d", name)


_FUNCTIONS: Names = {"causal_conv1d_fn": causal_conv1d_fn, "causal_conv1d_update": causal_conv1d_update}
GROUP = Group(
    supplies={
        "causal_conv1d": {"__version__": "1.6.1", **_FUNCTIONS},
        "causal_conv1d.causal_conv1d_interface": _FUNCTIONS,
    },
    hook_for=_hook_for,
    hooked_packages=("transformers",),
    has_chosen=lambda _, names: "causal_conv1d_fn" in names and not is_ours(names["causal_conv1d_fn"]),
)
