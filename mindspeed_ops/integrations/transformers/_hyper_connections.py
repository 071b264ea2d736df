"""Hyper-connections: the modules that collapse the residual streams, and the layers that mix them again."""

from __future__ import annotations

import abc
import dataclasses
import functools
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._core.packing import CACHES, without
from ...ops.mhc.mhc import mhc_head, mhc_post, mhc_pre_sinkhorn
from ._adapter import Formula, Part, numbers
from ._choice import type_for
from ._norms import epsilon_of
from ._rebinding import by_name
from ._swap import own_forward


def _streams(count: int) -> Tensor:
    """So small that the norm's epsilon counts."""
    return numbers(1, 3, count, 4) / 500


@dataclass(frozen=True)
class _Collapse(Formula):
    """The cube projects the streams, and so takes a 16-bit copy of float32 ones. The streams themselves stay so."""

    cube_dtype: torch.dtype | None = None

    bypassed = ("input_norm",)

    def narrowed(self, streams: Tensor) -> Tensor:
        return streams.to(type_for(self.operator.__name__, streams, self.cube_dtype))

    def apply(self, part: Part) -> str | None:
        return Formula.apply(dataclasses.replace(self, cube_dtype=part.request.cube_dtype), part)


class HyperConnection(_Collapse):
    operator = staticmethod(mhc_pre_sinkhorn)

    def run(self, operator: Any, hc: Any, /, streams: Tensor) -> Any:
        count, epsilons = hc.hc_mult, (hc.hc_eps, epsilon_of(hc.input_norm))
        collapsed, post, comb = operator(streams, hc.fn, hc.scale, hc.base, count, hc.hc_sinkhorn_iters, *epsilons)
        return post, comb.unflatten(-1, (count, count)), collapsed

    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        count = module.hc_mult
        mixes = (2 + count) * count
        return {"fn": numbers(mixes, 4 * count) / 4, "scale": numbers(3), "base": numbers(mixes)}, (_streams(count),)

    def comparable(self, result: Any) -> Any:
        return *result[:2], 500 * result[2]

    def __call__(self, hc: Any, /, hidden_streams: Tensor) -> Any:
        post, comb, collapsed = self.run(self.operator, hc, self.narrowed(hidden_streams))
        return post, comb, collapsed.to(hidden_streams.dtype)


class HyperHead(_Collapse):
    operator = staticmethod(mhc_head)

    def run(self, operator: Any, head: Any, /, streams: Tensor) -> Any:
        return operator(streams, head.hc_fn, head.hc_scale, head.hc_base, head.eps, epsilon_of(head.input_norm))

    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Tensor, ...]]:
        return {"hc_fn": numbers(2, 8) / 4, "hc_scale": numbers(1), "hc_base": numbers(2)}, (_streams(2),)

    def comparable(self, result: Any) -> Any:
        return 500 * result

    def __call__(self, head: Any, /, x: Tensor) -> Any:
        return self.run(self.operator, head, self.narrowed(x)).to(x.dtype)


def _toy_block(hidden_states: Tensor, **keywords: Any) -> Tensor:
    """Its result tells which keywords came, and with what."""
    return hidden_states.flip(-1) + zlib.crc32(repr(sorted(keywords.items())).encode()) % 997 / 100


@dataclass(frozen=True)
class _HyperLayer(Formula):
    """The mixing is written out in the layer's forward, so ours takes the place of the whole."""

    # The forward's parameters, which differ between versions of transformers.
    names: tuple[str, ...] = ()

    operator = staticmethod(mhc_post)

    def example(self, module: Any) -> tuple[dict[str, Any], tuple[Any, ...]]:
        blocks = {
            "attn_hc": lambda x: (numbers(1, 3, 2), numbers(1, 3, 2, 2), x.sum(2)),
            "ffn_hc": lambda x: (numbers(1, 3, 2).cos(), numbers(1, 3, 2, 2).cos(), x.mean(2)),
            "input_layernorm": torch.sin,
            "post_attention_layernorm": torch.tanh,
            "self_attn": lambda *args, **call: self.toy_attention(module, _toy_block(*args, **call)),
            "mlp": _toy_block,
        }
        return blocks, (numbers(1, 3, 2, 4), *self.names[1:])

    def toy_attention(self, layer: Any, result: Tensor) -> Any:
        return result, None

    @abc.abstractmethod
    def mix(self, operator: Any, layer: Any, /, hidden_states: Tensor, **call: Any) -> Any:
        """The forward, given its arguments by name."""

    def run(self, operator: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.mix(operator, layer, **by_name(self.names, args, kwargs))

    def apply(self, part: Part) -> str | None:
        return Formula.apply(dataclasses.replace(self, names=part.argument_names), part)

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """transformers may checkpoint a layer in a decorator of the forward, which has gone with it."""
        if "past_key_values" in kwargs and "cache" in self.names:
            kwargs["cache"] = kwargs.pop("past_key_values")
        run = functools.partial(self.run, self.operator, layer)
        is_due = layer.gradient_checkpointing and layer.training and torch.is_grad_enabled()
        if not is_due or own_forward(type(layer)) is type(layer).forward:
            return run(*args, **kwargs)
        # The replay would write to a cache a second time.
        kwargs |= {name: off for name, off in (*dict.fromkeys(CACHES).items(), ("use_cache", False)) if name in kwargs}
        return layer._gradient_checkpointing_func(functools.partial(run, **kwargs), *args)


class DeepseekV4Layer(_HyperLayer):
    def mix(self, operator: Any, layer: Any, /, hidden_states: Tensor, **call: Any) -> Any:
        input_ids = call.pop("input_ids", None)
        post, comb, collapsed = layer.attn_hc(hidden_states)
        attended, _ = layer.self_attn(hidden_states=layer.input_layernorm(collapsed), **call)
        streams = operator(hidden_states, comb, attended, post)
        post, comb, collapsed = layer.ffn_hc(streams)
        return operator(streams, comb, layer.mlp(layer.post_attention_layernorm(collapsed), input_ids=input_ids), post)


class Glm5NextLayer(_HyperLayer):
    """It also returns the keys that its sparse attention chose, for the next layer."""

    def mix(self, operator: Any, layer: Any, /, hidden_states: Tensor, **call: Any) -> Any:
        post, comb, collapsed = layer.attn_hc(hidden_states)
        normed = layer.input_layernorm(collapsed)
        if layer.block_type == "linear_attention":
            if "past_key_values" in call:
                call["cache_params"] = call.pop("past_key_values")
            call = without(call, ("position_ids", "use_cache", "position_embeddings", "prev_topk_indices"))
            attended, chosen = layer.self_attn(hidden_states=normed, **call), None
        else:
            attended, _, chosen = layer.self_attn(hidden_states=normed, **call)
        streams = operator(hidden_states, comb, attended, post)
        post, comb, collapsed = layer.ffn_hc(streams)
        return operator(streams, comb, layer.mlp(layer.post_attention_layernorm(collapsed)), post), chosen

    def toy_attention(self, layer: Any, result: Tensor) -> Any:
        return result if layer.block_type == "linear_attention" else (result, None, -result)

    def comparable(self, result: Any) -> Any:
        return tuple(each for each in result if each is not None)
