"""DeepSeek-V4's attention, to a window of tokens and to compressed entries, in calls without a cache.

The stack decides at each call. In place of transformers' masks it gives the layers a layout of the flat tokens, so that
nothing has the size of the queries by the keys. A layer that gets those masks runs its own forward.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.packing import cache_in
from ...ops.sparse_attention.dsa import compress_kv, lightning_indexer, sparse_mla
from ...ops.sparse_attention.dsa_lists import listed, sequence_of_each, shifted
from ._adapter import Adapter, LeftAlone, Part, numbers, stand_in
from ._rebinding import by_name
from ._rotary import TrailingRotary
from ._self_attention import SelfAttention
from ._sparse import (
    Terms,
    TheirFunctions,
    require_ours_is_wanted,
    require_same,
    small_linear,
    stays,
)
from ._stack import Stack, tokens_in
from ._swap import CHANGES, replace_forward

# It holds only tensors, which accelerate moves between devices and a checkpoint keeps:
#   window [T, W]      the keys in each token's window
#   sequence [T]       each token's sequence
#   count [T]          the real tokens of that sequence up to it, or 0 for padding
#   offsets [N + 1]    those of the sequences among the real tokens
#   order [T]          the real tokens and then the padding, if there is a mask
Layout = dict[str, Tensor]


def _layout_of(tokens: Tensor, window: int, call: dict[str, Any]) -> Layout:
    (rows, length), mask, positions = tokens.shape[:2], call.get("attention_mask"), call.get("position_ids")
    places = torch.arange(rows * length, dtype=torch.int32, device=tokens.device)
    offsets = call.get("cu_seq_lens_q") if rows == 1 else None
    # transformers' own window then ends wherever the positions do not rise by one.
    goes_by_position = offsets is None and mask is None and positions is not None
    if offsets is None:
        offsets = length * torch.arange(rows + 1, device=tokens.device)
    offsets = offsets.to(places)
    sequence = sequence_of_each(offsets, rows * length)
    firsts = offsets.index_select(0, sequence)
    earliest = torch.maximum(places + 1 - window, firsts)
    if goes_by_position and positions is not None:
        cuts = F.pad(positions.to(tokens.device).expand(rows, length).diff() != 1, (1, 0)).flatten()
        earliest = torch.maximum(earliest, torch.where(cuts, places, 0).cummax(0).values)
    keys = listed(earliest, places + 1, window)
    layout = {"window": keys, "sequence": sequence, "count": places + 1 - firsts, "offsets": offsets}
    real = None
    if mask is not None:
        real = mask.to(tokens.device).flatten() != 0
        counted = real.cumsum(0, dtype=torch.int32)
        layout["offsets"] = F.pad(counted, (1, 0)).index_select(0, offsets)
        layout["count"] = counted - layout["offsets"].index_select(0, sequence)
        ranks = torch.where(real, counted - 1, counted[-1] + places - counted)
        layout["order"] = places.scatter(0, ranks.long(), places)
        layout["window"] = keys.masked_fill(~real.index_select(0, keys.flatten().clamp(min=0)).view(keys.shape), -1)
    # The model takes its default positions from this.
    layout["compression"] = layout["count"].view(rows, length).long()
    if real is not None:
        layout["count"] = layout["count"] * real
    return layout


@dataclass(frozen=True)
class _Forward(abc.ABC):
    """The forward of one of a layer's three parts."""

    # It serves the calls that have transformers' masks.
    theirs: Callable[..., Any]
    rotate: Any
    argument_names: tuple[str, ...]
    terms: Terms

    @abc.abstractmethod
    def run(self, module: Any, hidden: Tensor, layout: Layout, call: dict[str, Any]) -> Any:
        """`call` has all the arguments by name."""

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = by_name(self.argument_names, args, kwargs)
        if not (isinstance(layout := call["attention_mask"], dict) and "window" in layout):
            return self.theirs(module, *args, **kwargs)
        return self.run(module, call["hidden_states"], layout, call)

    def entries(self, module: Any, hidden: Tensor, layout: Layout, overlap: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The compressed entries of all sequences, and the range of them that each token sees."""
        if "order" in layout:
            hidden = hidden.flatten(0, 1).index_select(0, layout["order"]).view(hidden.shape)
        kv, gate = module.kv_proj(hidden).flatten(0, 1), module.gate_proj(hidden).flatten(0, 1)
        entries, offsets = compress_kv(kv, gate, module.position_bias, layout["offsets"], overlap)
        rate, starts = module.position_bias.shape[0], offsets.index_select(0, layout["sequence"])
        groups = layout["count"] // rate
        # An entry turns by its first token's position. Tokens that see no entry write to a spare one at the end.
        latest = torch.where(groups > 0, starts + groups - 1, entries.shape[0]).long()
        positions = groups.new_zeros(entries.shape[0] + 1).scatter(0, latest, rate * (groups - 1).clamp(min=0))
        entries = module.kv_norm(F.pad(entries, (0, 0, 0, 1))[None])
        cos, sin = module.rotary_emb(entries, position_ids=positions[None].long(), layer_type="compress")
        return self.rotate(entries[:, None], cos, sin)[0, 0], starts, starts + groups


class _Indexing(_Forward):
    def run(self, module: Any, hidden: Tensor, layout: Layout, call: dict[str, Any]) -> Any:
        with torch.no_grad():
            k, starts, ends = self.entries(module, hidden, layout, overlap=True)
            cos, sin = module.rotary_emb(hidden, position_ids=call["position_ids"], layer_type="compress")
            q = module.q_b_proj(call["q_residual"]).unflatten(-1, (-1, module.head_dim))
            q, k = self.terms.narrowed("lightning_indexer", self.rotate(q, cos, sin, unsqueeze_dim=2).flatten(0, 1), k)
            scorer = module.scorer
            weights = scorer.weights_proj(hidden).float() * (scorer.weights_scaling * scorer.softmax_scale)
            topk = min(module.index_topk, hidden.shape[1] // module.compress_rate)
            return lightning_indexer(q, k, weights.flatten(0, 1), topk, starts, ends)[0]


class _Compressing(_Forward):
    def run(self, module: Any, hidden: Tensor, layout: Layout, call: dict[str, Any]) -> Any:
        entries, starts, ends = self.entries(module, hidden, layout, bool(module.overlap_groups))
        if module.indexer is None:
            return entries, listed(starts, ends, hidden.shape[1] // module.compress_rate)
        return entries, module.indexer(hidden, call["q_residual"], call["position_ids"], layout)


class _Attending(_Forward):
    def run(self, module: Any, hidden: Tensor, layout: Layout, call: dict[str, Any]) -> Any:
        cos, sin = call["position_embeddings"][module.rope_layer_type]
        q_residual, width = module.q_a_norm(module.q_a_proj(hidden)), module.head_dim
        q = self.rotate(module.q_b_norm(module.q_b_proj(q_residual).unflatten(-1, (-1, width))), cos, sin, 2)
        kv = self.rotate(module.kv_norm(module.kv_proj(hidden))[:, :, None], cos, sin, 2).flatten(0, 2)
        lists = layout["window"]
        if module.compressor is not None:
            entries, chosen = module.compressor(hidden, q_residual, call["position_ids"], layout)
            lists = torch.cat([lists, shifted(chosen, lists.new_full((), kv.shape[0]))], 1)
            kv = torch.cat([kv, entries])
        factors = self.terms.narrowed("sparse_mla", q.flatten(0, 1), kv)
        out = sparse_mla(*factors, lists, module.scaling, width, module.sinks)[0].view(q.shape).to(q.dtype)
        # The values are the keys, so the output turns back by the query's position.
        grouped = self.rotate(out, cos, -sin, 2).reshape(*hidden.shape[:2], module.config.o_groups, -1)
        return module.o_b_proj(module.o_a_proj(grouped).flatten(2)), None


def _small_rotary(_: Tensor, position_ids: Tensor, layer_type: str) -> tuple[Tensor, Tensor]:
    angles = (len(layer_type) + position_ids[..., None]).float().expand(-1, -1, 2)
    return angles.cos(), angles.sin()


def _small_compressor(module: Any, overlap: bool, **attributes: Any) -> Any:
    channels = 4 * (1 + overlap)
    projection = small_linear(5, channels)
    return stand_in(
        module,
        **{"kv_proj": projection, "gate_proj": lambda x: projection(x).flip(-1), "kv_norm": torch.tanh},
        **{"position_bias": numbers(2, channels), "compress_rate": 2, "head_dim": 4, "rotary_emb": _small_rotary},
        **attributes,
    )


class _CompressedPart(Adapter):
    form: ClassVar[type[_Forward]]
    runs: ClassVar[str]
    mixes_tokens = True

    @abc.abstractmethod
    def example(self, module: Any, forward: Callable[..., Any], call: dict[str, Any]) -> Tensor:
        """What this forward gives for a small twin of the module, in a form that both forwards share."""

    def patch(self, part: Part, theirs: Callable[..., Any], rotate: Any) -> None:
        def run(forward: Callable[..., Any], is_ours: bool) -> Tensor:
            hidden, places = numbers(1, 12, 5), torch.arange(12)
            mask = _layout_of(hidden, 3, {}) if is_ours else torch.arange(13)[None]
            call = {"hidden_states": hidden, "q_residual": hidden.cos(), "position_ids": places[None]}
            return self.example(part.module, forward, call | {"attention_mask": mask})

        exact = self.form(theirs, rotate, part.argument_names, Terms.exact())
        require_same(self.runs, lambda: run(part.known.forward, False), lambda: run(exact, True))
        replace_forward(part.module, self.form(theirs, rotate, part.argument_names, Terms.of(part)))

    def apply(self, part: Part) -> str | None:
        require_ours_is_wanted(part)
        part.bypass("scorer")
        self.patch(part, part.rebound({}), _TheirRotary(TheirFunctions(part.known)))
        return self.runs


@dataclass(frozen=True)
class _TheirRotary:
    functions: TheirFunctions

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.functions.apply_rotary_pos_emb(*args, **kwargs)


class CompressedIndexer(_CompressedPart):
    form, runs = _Indexing, "compress_kv, lightning_indexer"

    def example(self, module: Any, forward: Callable[..., Any], call: dict[str, Any]) -> Tensor:
        scorer = stand_in(module.scorer, weights_proj=small_linear(5, 12))
        vars(scorer).pop("forward", None)
        twin = _small_compressor(module, True, q_b_proj=small_linear(5, 48), num_heads=12, index_topk=2, scorer=scorer)
        lists: Tensor = forward(twin, **call)
        return lists.view(12, 2)


class Compressor(_CompressedPart):
    form, runs = _Compressing, "compress_kv"

    def example(self, module: Any, forward: Callable[..., Any], call: dict[str, Any]) -> Tensor:
        entries: Tensor = forward(_small_compressor(module, bool(module.overlap_groups), indexer=None), **call)[0]
        return entries.view(-1, 4)[:6]


class CompressedAttention(_CompressedPart):
    form, runs = _Attending, "sparse_mla"
    # Where ours cannot serve, its own forward still runs on our rotary embedding.
    rotating = SelfAttention(is_dense=False, apply_rotary_pos_emb=TrailingRotary())

    def example(self, module: Any, forward: Callable[..., Any], call: dict[str, Any]) -> Tensor:
        twin = stand_in(
            module,
            **{"q_a_proj": torch.fliplr, "q_a_norm": torch.tanh, "q_b_proj": small_linear(5, 8), "q_b_norm": torch.sin},
            **{"kv_proj": small_linear(5, 4), "kv_norm": torch.atan, "o_a_proj": torch.tanh, "o_b_proj": torch.neg},
            **{"head_dim": 4, "num_key_value_groups": 2, "sinks": numbers(2), "compressor": None, "training": False},
            config=SimpleNamespace(o_groups=2, _attn_implementation="eager"),
        )
        if not isinstance(call["attention_mask"], dict):
            window = torch.ones(12, 12).tril().triu(-2).log()
            call["attention_mask"] = {"sliding_attention": window[None, None]}
        tables = {name: _small_rotary(twin, call["position_ids"], name) for name in ("main", "compress")}
        out: Tensor = forward(twin, **call, position_embeddings=tables)[0]
        return out

    def apply(self, part: Part) -> str | None:
        try:
            require_ours_is_wanted(part)
            rotaries = self.rotating._rotaries(part)[0]
            rotate = rotaries.get("apply_rotary_pos_emb") or _TheirRotary(TheirFunctions(part.known))
            self.patch(part, part.rebound(rotaries), rotate)
        except LeftAlone as reason:
            return f"{self.rotating.apply(part)} ({reason})"
        return "apply_rotary, " * bool(rotaries) + self.runs


def _is_ours(module: Any) -> bool:
    swap = vars(module)[CHANGES].swap if CHANGES in vars(module) else None
    return swap is not None and isinstance(swap.replacement, _Forward)


@dataclass(frozen=True)
class _StackForward:
    theirs: Callable[..., Any]
    argument_names: tuple[str, ...]
    terms: Terms

    def _obstacle(self, model: Any, call: dict[str, Any], tokens: Tensor) -> str | None:
        mask, wants_cache = call.get("attention_mask"), call.get("use_cache")
        wants_cache = model.config.use_cache if wants_cache is None else wants_cache
        is_checkpointed = model.gradient_checkpointing and model.training and torch.is_grad_enabled()
        if (wants_cache and not is_checkpointed) or cache_in(call) is not None:
            return "the call has a cache"
        if call.get("is_causal", getattr(model.config, "is_causal", True)) is False:
            return "the call is not causal"
        if mask is not None and not (isinstance(mask, Tensor) and mask.shape == tokens.shape[:2]):
            return "the call has masks of its own"
        for attention in [getattr(layer, "self_attn", None) for layer in model.layers]:
            compressor = getattr(attention, "compressor", None)
            parts = (attention, compressor, getattr(compressor, "indexer", None))
            if not all(_is_ours(each) for each in parts if each is not None):
                return "a part of it is not patched"
        return self.terms.obstacle(model, tokens if tokens.is_floating_point() else model.embed_tokens.weight, call)

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = by_name(self.argument_names, args, kwargs)
        if (tokens := tokens_in(call)) is None:
            return self.theirs(model, **call)
        if stays(reason := self._obstacle(model, call, tokens)):
            if call.get("cu_seq_lens_q") is not None and not self.terms.is_automatic:
                raise ValueError(f"the attention of {type(model).__name__} would mix packed sequences, since {reason}")
            return self.theirs(model, **call)
        layout = _layout_of(tokens, model.config.sliding_window, call)
        if set(model.config.layer_types) == {"sliding_attention"}:
            del layout["compression"]
        return self.theirs(model, **{**call, "attention_mask": layout})


class CompressedStack(Stack):
    def apply(self, part: Part) -> str | None:
        try:
            require_ours_is_wanted(part)
            replace_forward(part.module, _StackForward(part.rebound({}), part.argument_names, Terms.of(part)))
        except LeftAlone:
            return Stack(is_dense=False).apply(part)
        return Stack(is_dense=False, reads_offsets=True).apply(part)
