"""Gated DeltaNet layers that hold their functions as attributes, as in transformers 5.2.

Such a layer takes no keywords, so a packed batch's boundaries reach its functions through the object that has them.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.decode import causal_conv1d_update
from ._choice import needs_gradient
from ._delta_rule import MARK, chunked, convolve, recurrent
from ._packing import KEYWORDS, offsets_in
from ._swap import by_name, positional_names, replace, rewrite_calls

ATTRIBUTES = ("causal_conv1d_fn", "causal_conv1d_update", "chunk_gated_delta_rule", "recurrent_gated_delta_rule")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Functions:
    def __init__(self, cube_dtype: torch.dtype | None) -> None:
        self.cube_dtype = cube_dtype
        self.from_block: dict[str, Any] = {}
        self.cu_seqlens: Tensor | None = None

    def enter_block(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """The decoder block gets the model's keywords, and passes none on to this layer."""
        self.from_block = {name: kwargs.get(name) for name in KEYWORDS}

    def enter_layer(
        self, names: tuple[str, ...], _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments:
        call = {**self.from_block, **by_name(names, args, kwargs)}
        self.from_block = {}
        self.cu_seqlens = offsets_in(call, call["hidden_states"])
        return args, {name: value for name, value in kwargs.items() if name not in KEYWORDS}

    def causal_conv1d_fn(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, seq_idx: None = None
    ) -> Tensor:
        return convolve(x, weight.t(), bias, activation, self.cu_seqlens)

    def causal_conv1d_update(
        self, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
    ) -> Tensor:
        if state.dtype == x.dtype and not needs_gradient(x, state, weight, bias):
            return causal_conv1d_update(x.mT, state, weight.t(), bias, activation).mT
        inputs = torch.cat([state, x], dim=2)
        state.copy_(inputs[..., -state.shape[2] :])
        return convolve(inputs, weight.t(), bias, activation, None)[..., -x.shape[2] :].to(x.dtype)

    def chunk_gated_delta_rule(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        kwargs.update({"cu_seqlens": self.cu_seqlens, MARK: self.cube_dtype})
        return chunked(*args, **kwargs)

    def recurrent_gated_delta_rule(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        kwargs[MARK] = self.cube_dtype
        return recurrent(*args, **kwargs)


def holds_its_functions(layer: nn.Module) -> bool:
    return all(name in vars(layer) for name in ATTRIBUTES)


def patch_layer_functions(model: nn.Module, layer: nn.Module, cube_dtype: torch.dtype | None, undo: ExitStack) -> None:
    functions = _Functions(cube_dtype)
    for name in ATTRIBUTES:
        replace(layer, name, getattr(functions, name), undo)
    rewrite_calls(layer, functools.partial(functions.enter_layer, positional_names(layer)), undo)
    for block in model.modules():
        if any(child is layer for child in block.children()):
            rewrite_calls(block, functions.enter_block, undo)
