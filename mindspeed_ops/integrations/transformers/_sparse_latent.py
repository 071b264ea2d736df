"""The sparse attention of DeepSeek-V3.2 and GLM-5: an indexer lists keys, and MLA attends to their latents.

The two meet in transformers' own lists, which count the keys of each row. So either may stay transformers' own.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.packing import CACHES, cache_in, without
from ...ops.sparse_attention.dsa import compress_kv, lightning_indexer, sparse_mla
from ...ops.sparse_attention.dsa_lists import listed, shifted
from ._adapter import Adapter, LeftAlone, Part, numbers, stand_in
from ._rebinding import ConfigView, by_name
from ._rotary import Rotary
from ._self_attention import SelfAttention
from ._sparse import (
    Terms,
    TheirFunctions,
    counts_its_tokens,
    require_ours_is_wanted,
    require_same,
    small_linear,
    stays,
)
from ._stack import Stack
from ._swap import replace_forward


def _row_starts(rows: int, length: int, like: Tensor) -> Tensor:
    return length * torch.arange(rows, dtype=torch.int32, device=like.device)[:, None]


def _seen_ranks(counts: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """The range of real tokens that each query sees. A count that jumps begins a packed sequence."""
    steps, ends = counts[:, -queries - 1 :].diff(), counts[:, -queries:]
    ends = ends.masked_fill(steps == 0, 0)
    return torch.where(steps > 1, ends - 1, 0).cummax(1).values, ends


def _places_of(ranks: Tensor, counts: Tensor) -> Tensor:
    """From ranks among the real tokens to places in the row. The search runs once a key, and not once a slot."""
    rows, length = counts.shape
    every_rank = torch.arange(-1, length - 1, device=counts.device).expand(rows, -1).contiguous()
    # A mask with spare capacity begins with as many negative counts.
    table = (torch.searchsorted(counts.contiguous(), every_rank, right=True) - 1 + counts[0, 0]).int()
    entries = ranks + (1 + _row_starts(rows, length, ranks))[..., None]
    return table.flatten().index_select(0, entries.flatten()).view(ranks.shape)


@dataclass(frozen=True)
class _Indexing(abc.ABC):
    """An indexer's forward."""

    theirs: TheirFunctions
    argument_names: tuple[str, ...]
    terms: Terms

    @abc.abstractmethod
    def ranks(self, indexer: Any, q: Tensor, k: Tensor, call: dict[str, Any], keywords: dict[str, Any]) -> Tensor:
        """The lists, as ranks among each row's real tokens."""

    def best(
        self, indexer: Any, q: Tensor, k: Tensor, hidden: Tensor, topk: int, starts: Tensor, ends: Tensor
    ) -> Tensor:
        weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).float()
        weights = weights.flatten(0, 1) * (indexer.n_heads**-0.5 * indexer.softmax_scale)
        firsts, topk = _row_starts(k.shape[0], k.shape[1], k), min(topk, k.shape[1])
        ranges = (firsts + starts).flatten(), (firsts + ends.clamp(max=k.shape[1])).flatten()
        q, k = self.terms.narrowed("lightning_indexer", q.flatten(0, 1), k.flatten(0, 1))
        return shifted(lightning_indexer(q, k, weights, topk, *ranges)[0].unflatten(0, starts.shape), -firsts)

    def __call__(self, indexer: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = by_name(self.argument_names, args, kwargs)
        if self.terms.type_obstacle(call["hidden_states"]):
            return type(indexer).forward(indexer, *args, **kwargs)
        with torch.no_grad():
            q = indexer.wq_b(call["q_resid"]).unflatten(-1, (indexer.n_heads, indexer.head_dim))
            k = indexer.k_norm(indexer.wk(call["hidden_states"]))
            ranks = self.ranks(indexer, q, k, call, without(call, (*self.argument_names, *CACHES)))
            return _places_of(ranks, torch.atleast_2d(call["attention_mask"]))


class _TokenIndexing(_Indexing):
    def ranks(self, indexer: Any, q: Tensor, k: Tensor, call: dict[str, Any], keywords: dict[str, Any]) -> Tensor:
        counts, cache, width = call["attention_mask"], cache_in(call), indexer.qk_rope_head_dim
        rotate = getattr(self.theirs, "apply_rotary_pos_emb", None) or self.theirs.apply_rotary_pos_emb_interleave
        turned = rotate(q[..., :width], k[:, :, None, :width], *call["position_embeddings"], unsqueeze_dim=2)
        q, k = torch.cat([turned[0], q[..., width:]], -1), torch.cat([turned[1][:, :, 0], k[..., width:]], -1)
        k = self.theirs.prepare_indexer_keys(k, counts, **keywords)
        if cache is not None:
            k = cache.update_compressed_states(k, indexer.layer_idx, counts, q.shape[1])
        starts, ends = _seen_ranks(torch.atleast_2d(counts), q.shape[1])
        return self.best(indexer, q, k, call["hidden_states"], indexer.index_topk, starts, ends)


class _PoolIndexing(_Indexing):
    """glm5_next scores whole pools of tokens, and lists the tokens of the best."""

    def ranks(self, indexer: Any, q: Tensor, k: Tensor, call: dict[str, Any], keywords: dict[str, Any]) -> Tensor:
        hidden, counts, cache, size = call["hidden_states"], call["attention_mask"], cache_in(call), indexer.index_kpool
        states = torch.cat([k, nn.functional.linear(hidden, indexer.index_kpool_compress_gate)], -1)
        tail = None if cache is None else cache.get_compression_tail(indexer.layer_idx)
        pools, tail = self.theirs.prepare_compression_groups(states, counts, group_size=size, tail=tail, **keywords)
        # Each pool has been filled up to its size, so all of them are one sequence.
        keys, gates = pools.flatten(0, 2).chunk(2, -1)
        whole = keys.shape[0] * torch.arange(2, device=keys.device)
        k = compress_kv(keys, gates, indexer.index_kpool_compress_ape, whole)[0].unflatten(0, pools.shape[:2])
        if cache is not None:
            k = cache.update_compressed_states(
                k, indexer.layer_idx, counts, q.shape[1], group_size=size, tail=tail, groups=pools
            )
        starts, ends = _seen_ranks(torch.atleast_2d(counts), q.shape[1])
        best = self.best(indexer, q, k, hidden, indexer.index_topk // size, starts // size, ends // size)
        ranks = listed(size * best, torch.where(best >= 0, size * (best + 1), -size), size).flatten(-2)
        if not indexer.index_kpool_always_select_tail:
            return ranks
        # The unfinished pool goes first, since the kernels skip the padding at a list's end.
        return torch.cat([listed(ends // size * size, ends, size - 1), ranks], -1)


@dataclass(frozen=True)
class Indexer(Adapter):
    pools: bool = False

    def apply(self, part: Part) -> str | None:
        require_ours_is_wanted(part)
        part.require_known_forward()
        form, theirs = _PoolIndexing if self.pools else _TokenIndexing, TheirFunctions(part.known)

        def example(forward: Callable[..., Tensor]) -> Tensor:
            twin = stand_in(
                part.module,
                **{"wq_b": small_linear(5, 72), "wk": small_linear(5, 6), "weights_proj": small_linear(5, 12)},
                **{"n_heads": 12, "head_dim": 6, "qk_rope_head_dim": 4, "index_topk": 4, "index_kpool": 2},
                k_norm=torch.tanh,
                index_kpool_compress_gate=numbers(7, 5)[1:],
                index_kpool_compress_ape=numbers(2, 6),
            )
            angles, counts = numbers(1, 12, 2).repeat(1, 1, 2), torch.tensor([[0, 0, *range(1, 12)]])
            call = {"hidden_states": numbers(1, 12, 5), "q_resid": numbers(2, 12, 5)[1:], "attention_mask": counts}
            return forward(twin, **call, position_embeddings=(angles.cos(), angles.sin())).sort().values

        exact = form(theirs, part.argument_names, Terms.exact())
        require_same("lightning_indexer", lambda: example(part.known.forward), lambda: example(exact))
        replace_forward(part.module, form(theirs, part.argument_names, Terms.of(part)))
        return "compress_kv, " * self.pools + "lightning_indexer"


class _Unexpanded(ConfigView):
    """A layer as its own forward sees it. Its keys and values stay the latents and their rotary part."""

    def expand_kv(self, latents: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
        return latents, rotary


def _no_mask(*_: Any, **__: Any) -> None:
    return None


@dataclass(frozen=True)
class _AbsorbedAttention:
    """It stands in for transformers' table of attention functions, and for the function that a layer finds there."""

    terms: Terms

    def get_interface(self, *_: object) -> _AbsorbedAttention:
        return self

    def __call__(
        self,
        layer: Any,
        q: Tensor,
        latents: Tensor,
        rotary: Tensor,
        _: None,
        /,
        scaling: float,
        indices: Tensor,
        **__: Any,
    ) -> tuple[Tensor, None]:
        """q is `[B, H, S, D]`. kv_b_proj moves from every key onto q and the output."""
        (rows, heads, queries, _width), rank, plain = q.shape, latents.shape[-1], layer.qk_nope_head_dim
        # Its image of the identity is its matrix, whether that is adapted, quantised, sharded or offloaded.
        matrix = layer.kv_b_proj(torch.eye(rank, dtype=latents.dtype, device=latents.device)[None]).view(
            rank, heads, -1
        )
        absorbed = torch.einsum("bhsn,rhn->bshr", q[..., :plain], matrix[..., :plain])
        flat_q, kv = self.terms.narrowed(
            "sparse_mla",
            torch.cat([absorbed, q[..., plain:].transpose(1, 2).to(absorbed.dtype)], -1).flatten(0, 1),
            torch.cat([latents, rotary], -1).flatten(0, 2),
        )
        lists = indices if rows == 1 else shifted(indices, _row_starts(rows, latents.shape[2], indices))
        out = sparse_mla(flat_q, kv, lists.flatten(0, 1), scaling, rank)[0].to(absorbed.dtype)
        return torch.einsum("thr,rhv->thv", out, matrix[..., plain:]).unflatten(0, (rows, queries)), None


@dataclass(frozen=True)
class _LatentForward:
    # The layer's own forward twice: on our attention, and on transformers'.
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    terms: Terms
    # Those of an adapter on kv_b_proj. They would drop a channel of all the keys at once.
    dropouts: tuple[nn.Dropout, ...]

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        reason = self.terms.obstacle(layer, args[0] if args else kwargs["hidden_states"], kwargs)
        if any(dropout.training and dropout.p > 0 for dropout in self.dropouts):
            reason = "an adapter on kv_b_proj has dropout"
        return self.theirs(layer, *args, **kwargs) if stays(reason) else self.ours(_Unexpanded(layer), *args, **kwargs)


def _require_linear_expansion(part: Part) -> None:
    projection = part.module.kv_b_proj
    part.bypass("kv_b_proj")
    # peft adds each further adapter to these.
    part.tables += [child._modules for child in projection.children()]
    is_linear = isinstance(projection, nn.Linear) or type(projection).__module__.startswith("peft.tuners.lora.")
    if not is_linear or any(isinstance(each, nn.Linear) and each.bias is not None for each in projection.modules()):
        raise LeftAlone("its kv_b_proj is not linear, and so cannot move onto the queries")


def _require_plain_attention(part: Part) -> None:
    def example() -> tuple[Any, Tensor, Tensor, Tensor]:
        sizes = {"qk_nope_head_dim": 3, "qk_rope_head_dim": 2, "v_head_dim": 2, "num_key_value_groups": 1}
        twin = stand_in(part.module, **sizes, kv_b_proj=small_linear(4, 10))
        return twin, numbers(1, 2, 3, 5), numbers(1, 1, 3, 4), numbers(1, 1, 3, 2)

    def theirs() -> Any:
        twin, q, *latents = example()
        return part.file["eager_attention_forward"](twin, q, *twin.expand_kv(*latents), None, scaling=0.4)[0]

    def ours() -> Any:
        return _AbsorbedAttention(Terms.exact())(*example(), None, 0.4, torch.arange(3).expand(1, 3, 3))[0]

    part.relies_on(vars(part.module), "expand_kv")
    require_same("sparse_mla", theirs, ours)


class LatentAttention(SelfAttention):
    def __init__(self, **rotaries: Rotary) -> None:
        super().__init__(is_dense=False, **rotaries)

    def apply(self, part: Part) -> str | None:
        try:
            return self._absorb(part)
        except LeftAlone as reason:
            if not self._rotaries(part)[0]:
                raise
            return f"{super().apply(part)} ({reason})"

    def _absorb(self, part: Part) -> str:
        require_ours_is_wanted(part)
        part.require_known_forward()
        _require_linear_expansion(part)
        _require_plain_attention(part)
        (rotaries, _), terms = self._rotaries(part), Terms.of(part)
        names = {"build_attention_mask_from_topk": _no_mask, "ALL_ATTENTION_FUNCTIONS": _AbsorbedAttention(terms)}
        dropouts = tuple(each for each in part.module.kv_b_proj.modules() if isinstance(each, nn.Dropout))
        replace_forward(
            part.module, _LatentForward(part.rebound(rotaries | names), part.rebound(rotaries), terms, dropouts)
        )
        return "apply_rotary, " * bool(rotaries) + "sparse_mla"


class LatentStack(Stack):
    def apply(self, part: Part) -> str | None:
        """Its indexer tells packed sequences apart by the counts."""
        return Stack(is_dense=False, reads_offsets=counts_its_tokens(part)).apply(part)
