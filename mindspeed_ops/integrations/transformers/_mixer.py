"""Qwen's gated DeltaNet layer without a cache. That of transformers copies q, k and v several times each way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.dispatch import with_reference
from ..._core.packing import cache_in, without
from ._adapter import LeftAlone, Part, agree, numbers, stand_in, trial
from ._rebinding import by_name


def with_taps_loaded(layer: Any, run: Callable[[], Any]) -> Any:
    """A layer reads the weight of its Conv1d without calling it, and so passes accelerate's offloading by."""
    if (offloading := getattr(getattr(layer, "conv1d", None), "_hf_hook", None)) is None:
        return run()
    offloading.pre_forward(layer.conv1d)
    try:
        return run()
    finally:
        offloading.post_forward(layer.conv1d, ())


def _project(layer: Any, x: Tensor) -> tuple[list[Tensor], Tensor, Tensor, Tensor]:
    """q, k and v, joined or apart as they come; the output's gate z; and the logits of beta and of the decay."""
    if not hasattr(layer, "in_proj_qkvz"):
        return [layer.in_proj_qkv(x)], layer.in_proj_z(x), layer.in_proj_b(x), layer.in_proj_a(x)
    # Qwen3-Next has them side by side for each key head. Kept apart from here on, their gradients are joined only once.
    heads, group = layer.num_k_heads, layer.num_v_heads // layer.num_k_heads
    widths = [layer.head_k_dim] * 2 + [group * layer.head_v_dim] * 2
    *qkv, z = (part.flatten(-2) for part in layer.in_proj_qkvz(x).unflatten(-1, (heads, -1)).split(widths, -1))
    b, a = layer.in_proj_ba(x).unflatten(-1, (heads, 2, group)).unbind(-2)
    return qkv, z, b.flatten(-2), a.flatten(-2)


def _small_twin(layer: Any) -> Any:
    """With two key heads of 2 channels, four value heads of 3, and 5 hidden channels."""
    weights = numbers(80, 5).split([32, 8, 20, 12, 4, 4])
    projections = {
        f"in_proj_{name}": functools.partial(F.linear, weight=weight)
        for name, weight in zip(("qkvz", "ba", "qkv", "z", "b", "a"), weights, strict=True)
        if hasattr(layer, f"in_proj_{name}")
    }
    return stand_in(
        layer,
        **projections,
        **{"num_k_heads": 2, "num_v_heads": 4, "head_k_dim": 2, "head_v_dim": 3, "key_dim": 4, "value_dim": 12},
        conv1d=SimpleNamespace(weight=numbers(20, 1, 4), bias=numbers(20)),
        A_log=numbers(4),
        dt_bias=numbers(5)[1:],
        norm=lambda x, gate: x + gate.flip(-1),
        out_proj=torch.neg,
    )


@dataclass(frozen=True)
class Mixer:
    # The layer's own forward, on our functions. It serves the calls that have a cache.
    theirs: Callable[..., Any]
    argument_names: tuple[str, ...]
    mask_padding: Callable[..., Tensor]
    convolve: Callable[..., Tensor]
    rule: Callable[..., tuple[Tensor, Tensor | None]]

    def matches(self, layer: Any) -> bool:
        try:
            with trial():
                call = {"hidden_states": numbers(2, 3, 5), "attention_mask": torch.tensor([[1, 1, 1], [0, 1, 1]])}
                twin = _small_twin(layer)
                return agree(*(with_reference(forward)(twin, **call) for forward in (self.theirs, self.__call__)))
        except LeftAlone:
            return False

    def _convolved(self, layer: Any, parts: list[Tensor], keywords: dict[str, Any]) -> Sequence[Tensor]:
        widths, conv = [part.shape[-1] for part in parts], layer.conv1d
        weights = conv.weight.squeeze(1).split(widths)
        biases = [None] * len(parts) if conv.bias is None else conv.bias.split(widths)
        y = [self.convolve(x.mT, weights[i], biases[i], layer.activation, **keywords).mT for i, x in enumerate(parts)]
        return y if len(y) > 1 else y[0].split([layer.key_dim, layer.key_dim, layer.value_dim], -1)

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = by_name(self.argument_names, args, kwargs)
        if cache_in(call) is not None:
            return self.theirs(layer, *args, **kwargs)
        keywords = without(call, self.argument_names)
        qkv, z, b, a = _project(layer, self.mask_padding(call["hidden_states"], call.get("attention_mask")))
        q, k, v = with_taps_loaded(layer, functools.partial(self._convolved, layer, qkv, keywords))
        o, _ = self.rule(
            q.unflatten(-1, (-1, layer.head_k_dim)),
            k.unflatten(-1, (-1, layer.head_k_dim)),
            v.unflatten(-1, (-1, layer.head_v_dim)),
            g=-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias),
            beta=b.sigmoid(),
            use_qk_l2norm_in_kernel=True,
            **keywords,
        )
        y = layer.norm(o.reshape(-1, layer.head_v_dim), z.reshape(-1, layer.head_v_dim))
        return layer.out_proj(y.reshape(v.shape))


def mixer_for(part: Part, theirs: Callable[..., Any], convolve: Any, rule: Any) -> Mixer | None:
    """None if the layer is not one of Qwen's, or computes something else."""
    if not (hasattr(part.module, "in_proj_qkvz") or hasattr(part.module, "in_proj_qkv")):
        return None
    mixer = Mixer(theirs, part.argument_names, part.file.get("apply_mask_to_padding_states"), convolve, rule)  # type: ignore[arg-type]
    return mixer if mixer.matches(part.module) else None
