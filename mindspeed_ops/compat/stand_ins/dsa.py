"""The group "dsa": DeepSeek's sparse attention, as MindSpeed-LLM calls it. It takes the place of Huawei's kernels.

This file has the wrappers that its DeepSeek-V4 imports. Those for Megatron put the tokens first, and those for FSDP2
the batch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ...ops.sparse_attention.dsa import indexer_kl_loss, sparse_mla
from ...ops.sparse_attention.dsa_lists import listed, shifted
from . import dsa_npu
from ._group import Amendment, Group
from .dsa_places import Seen, Spans, flat_heads, flat_rows, last, spans_of

# Only this ratio chooses among the compressed keys. At any other, a query attends to all that it sees.
INDEXED_RATIO = 4
Tracker = Callable[[Tensor], object]


def _raw_lengths(entries: Spans, ratio: int, residuals: Tensor) -> Tensor:
    return ratio * entries.lengths + last(residuals.to(entries.lengths.device), entries.lengths.shape[0])


def _choose(
    q: Tensor, k: Tensor, weights: Tensor, topk: int, spans: tuple[Spans, Spans], ratio: int, residuals: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The tensors have the batch first."""
    op, (queries, entries) = "npu_lightning_indexer", spans
    raw = _raw_lengths(entries, ratio, queries.lengths % ratio if residuals is None else residuals)
    seen = Seen.causally(q.shape[0] * q.shape[1], queries, entries, ratio, raw)
    return seen.best(flat_heads(q).bfloat16(), flat_rows(op, "key", k).bfloat16(), weights.flatten(0, 1), topk)


class _WithLoss(torch.autograd.Function):
    """Passes the output on. Its backward also starts the loss's, whatever the output's gradient is."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, loss: Tensor, scale: Tensor | float, report: Callable[[], object]) -> Tensor:
        ctx.dloss, ctx.report = torch.ones_like(loss) * scale, report
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, None, None]:
        ctx.report()
        return dout, ctx.dloss, None, None


@dataclass(frozen=True)
class _IndexerLoss:
    # These have the batch first.
    q: Tensor
    k: Tensor
    weights: Tensor
    gradient_scale: Tensor | float
    tracker: Tracker | None
    tracked_scale: float

    def added_to(self, op: str, out: Tensor, lists: Tensor, probs: Tensor) -> Tensor:
        q, k = flat_heads(self.q).bfloat16(), flat_rows(op, "key_index", self.k).bfloat16()
        loss = indexer_kl_loss(q, k, self.weights.flatten(0, 1), lists, probs)
        value, tracker, scale = loss.detach(), self.tracker, self.tracked_scale
        joined: Tensor = _WithLoss.apply(out, loss, self.gradient_scale, lambda: tracker and tracker(scale * value))
        return joined


@dataclass(frozen=True)
class _Attention:
    op: str
    scale: float | None
    ratio: int
    modes: tuple[int, int]
    window: tuple[int, int]
    sinks: Tensor | None
    residuals: Tensor | None
    layout: str = "BSND"
    # Those of the queries, the keys and the compressed keys.
    offsets: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)

    def _entries(self, keys: Spans, cmp_kv: Tensor, ratio: int) -> Spans:
        if self.layout == "BSND":
            return Spans.of_rows(cmp_kv)
        ends = (keys.lengths // ratio).cumsum(0, dtype=torch.int32) if self.offsets[2] is None else self.offsets[2]
        return Spans.of_ends(cmp_kv, ends, keys.lengths.shape[0])

    def __call__(
        self, q: Tensor, kv: Tensor, cmp_kv: Tensor | None, indices: Tensor | None, loss: _IndexerLoss | None = None
    ) -> Tensor:
        """The tensors have the batch first, and the keys one head."""
        op, ratio, tokens = self.op, self.ratio or 1, q.shape[0] * q.shape[1]
        check.one_of(op, "ori_mask_mode", self.modes[0], (4,))
        check.one_of(op, "cmp_mask_mode", self.modes[1], (3,))
        check.one_of(op, "ori_win_right", self.window[1], (0,))
        width = check.count(op, "ori_win_left + 1", self.window[0] + 1)
        queries, keys = spans_of(op, self.layout, q, kv, *(self.offsets[:2] if self.layout == "TND" else (None, None)))
        near, rows = Seen.causally(tokens, queries, keys), flat_rows(op, "ori_kv", kv)
        lists, chosen = listed(torch.maximum(near.starts, near.ends - width), near.ends, width), None
        if cmp_kv is not None:
            entries = self._entries(keys, cmp_kv, ratio)
            raw = keys.lengths if self.residuals is None else _raw_lengths(entries, ratio, self.residuals)
            far = Seen.causally(tokens, queries, entries, ratio, raw)
            if ratio == INDEXED_RATIO and indices is not None:
                chosen = far.among_all(indices)
            attended = listed(far.starts, far.ends, cmp_kv.shape[1]) if chosen is None else chosen
            lists = torch.cat([lists, shifted(attended, lists.new_full((), rows.shape[0]))], 1)
            rows = torch.cat([rows, flat_rows(op, "cmp_kv", cmp_kv)])
        scale = q.shape[-1] ** -0.5 if self.scale is None else self.scale
        if loss is None or chosen is None or not torch.is_grad_enabled():
            return sparse_mla(flat_heads(q), rows, lists, scale, q.shape[-1], self.sinks)[0].view(q.shape)
        out, _, probs = sparse_mla(flat_heads(q), rows, lists, scale, q.shape[-1], self.sinks, True)
        return loss.added_to(op, out, chosen, probs[:, width:]).view(q.shape)

    def tokens_first(
        self, q: Tensor, kv: Tensor, cmp_kv: Tensor | None, indices: Tensor | None, loss: _IndexerLoss | None = None
    ) -> Tensor:
        """q is `[S, B, H, D]`, and the keys `[S, B, D]`."""
        entries = None if cmp_kv is None else cmp_kv.transpose(0, 1)[:, :, None]
        out = self(q.transpose(0, 1), kv.transpose(0, 1)[:, :, None], entries, indices, loss)
        return flat_heads(out)[:, None] if self.layout == "TND" else out.transpose(0, 1).contiguous()


def _layout_of(op: str, layout_q: str, layout_kv: str, ori_table: Tensor | None, cmp_table: Tensor | None) -> str:
    tables = {"ori_block_table": ori_table, "cmp_block_table": cmp_table}
    check.unsupported(op, tables, dict.fromkeys(tables))
    check.one_of(op, "layout_kv", layout_kv, (layout_q,))
    return layout_q


def _share_of_the_tokens(tokens: int, offsets: Tensor) -> Tensor:
    """A packed loss is a mean over the real tokens of all the ranks that share the batch."""
    total, state = offsets[-1].to(torch.float32, copy=True), sys.modules.get("megatron.core.parallel_state")
    if state is not None and state.get_context_parallel_world_size() > 1:
        torch.distributed.all_reduce(total, group=state.get_context_parallel_group())
    return tokens / total


def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    topk: int,
    layout: str = "BSND",
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cmp_residual_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    sparse_mode: int = 3,
    cmp_ratio: int = 4,
) -> tuple[Tensor, Tensor]:
    op, (q, k, w) = "npu_lightning_indexer", (tensor.transpose(0, 1) for tensor in (query, key, weights))
    check.one_of(op, "sparse_mode", sparse_mode, (3,))
    if layout == "TND" and cmp_residual_k is None:
        raise ValueError(f"{op}: the layout TND needs cmp_residual_k")
    spans = spans_of(op, layout, q, k, *((cu_seqlens_q, cu_seqlens_k) if layout == "TND" else (None, None)))
    indices, scores = _choose(q, k, w, topk, spans, check.count(op, "cmp_ratio", cmp_ratio), cmp_residual_k)
    shape = (q.shape[0] * q.shape[1], 1, topk) if layout == "TND" else (*q.shape[:2], 1, topk)
    return indices.view(shape), scores.view(shape)


def npu_sparse_flash_mla(
    q: Tensor,
    ori_kv: Tensor,
    cmp_kv: Tensor | None,
    cmp_sparse_indices: Tensor | None,
    *,
    softmax_scale: float | None = None,
    cmp_ratio: int = 4,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = 127,
    ori_win_right: int = 0,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    sinks: Tensor | None = None,
    ori_block_table: Tensor | None = None,
    cmp_block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    cmp_residual_kv: Tensor | None = None,
) -> Tensor:
    op, modes, window = "npu_sparse_flash_mla", (ori_mask_mode, cmp_mask_mode), (ori_win_left, ori_win_right)
    layout = _layout_of(op, layout_q, layout_kv, ori_block_table, cmp_block_table)
    offsets = cu_seqlens_q, cu_seqlens_kv, None
    attention = _Attention(op, softmax_scale, cmp_ratio, modes, window, sinks, cmp_residual_kv, layout, offsets)
    return attention.tokens_first(q, ori_kv, cmp_kv, cmp_sparse_indices)


def npu_sparse_flash_mla_with_indexer_loss(
    q: Tensor,
    ori_kv: Tensor,
    cmp_kv: Tensor | None,
    cmp_sparse_indices: Tensor | None,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    *,
    softmax_scale: float | None = None,
    cmp_ratio: int = 4,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = 127,
    ori_win_right: int = 0,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    sinks: Tensor | None = None,
    ori_block_table: Tensor | None = None,
    cmp_block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    cu_seqlens_cmp_kv: Tensor | None = None,
    cmp_residual_kv: Tensor | None = None,
    loss_tracker: Tracker | None = None,
    loss_coeff: float = 1.0,
) -> Tensor:
    """The backward adds the gradients of the indexer's loss. `loss_coeff` scales only what the tracker gets."""
    op, modes = "npu_sparse_flash_mla_with_indexer_loss", (ori_mask_mode, cmp_mask_mode)
    layout = _layout_of(op, layout_q, layout_kv, ori_block_table, cmp_block_table)
    window, offsets = (ori_win_left, ori_win_right), (cu_seqlens_q, cu_seqlens_kv, cu_seqlens_cmp_kv)
    attention = _Attention(op, softmax_scale, cmp_ratio, modes, window, sinks, cmp_residual_kv, layout, offsets)
    share: Tensor | float = 1.0
    if layout == "TND" and cu_seqlens_q is not None and torch.is_grad_enabled():
        share = _share_of_the_tokens(q.shape[0] * q.shape[1], cu_seqlens_q.to(q.device))
    index_q, index_k, index_weights = (tensor.transpose(0, 1) for tensor in (query_index, key_index, weights))
    loss = _IndexerLoss(index_q, index_k, index_weights, share, loss_tracker, loss_coeff)
    return attention.tokens_first(q, ori_kv, cmp_kv, cmp_sparse_indices, loss)


def fsdp2_lightning_indexer(
    q: Tensor, compressed_kv: Tensor, weights: Tensor, top_k: int, *, compress_rate: int, mask_mode: int = 3
) -> tuple[Tensor, Tensor]:
    check.one_of("npu_lightning_indexer", "mask_mode", mask_mode, (3,))
    k, topk = compressed_kv[:, :, None], min(top_k, compressed_kv.shape[1])
    indices, scores = _choose(q, k, weights, topk, (Spans.of_rows(q), Spans.of_rows(k)), compress_rate or 1, None)
    return indices.view(*q.shape[:2], topk), scores.view(*q.shape[:2], topk)


def fsdp2_sparse_flash_mla(
    q: Tensor,
    ori_kv: Tensor,
    cmp_kv: Tensor | None,
    cmp_sparse_indices: Tensor | None,
    *,
    softmax_scale: float | None = None,
    cmp_ratio: int = 4,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = 127,
    ori_win_right: int = 0,
    sinks: Tensor | None = None,
    cmp_residual_kv: Tensor | None = None,
) -> Tensor:
    modes, window = (ori_mask_mode, cmp_mask_mode), (ori_win_left, ori_win_right)
    attention = _Attention("npu_sparse_flash_mla", softmax_scale, cmp_ratio, modes, window, sinks, cmp_residual_kv)
    return attention(q, ori_kv, cmp_kv, cmp_sparse_indices)


def fsdp2_sparse_flash_mla_with_indexer_loss(
    q: Tensor,
    ori_kv: Tensor,
    cmp_kv: Tensor,
    top_k_indices: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    *,
    sinks: Tensor | None = None,
    softmax_scale: float | None = None,
    cmp_ratio: int = 4,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = 127,
    ori_win_right: int = 0,
    indexer_loss_coeff: float = 1.0,
    loss_tracker: Tracker | None = None,
) -> Tensor:
    """Here the coefficient scales the loss's gradients too."""
    op, modes = "npu_sparse_flash_mla_with_indexer_loss", (ori_mask_mode, cmp_mask_mode)
    attention = _Attention(op, softmax_scale, cmp_ratio, modes, (ori_win_left, ori_win_right), sinks, None)
    loss = _IndexerLoss(query_index, key_index, weights, indexer_loss_coeff, loss_tracker, indexer_loss_coeff)
    return attention(q, ori_kv, cmp_kv, top_k_indices, loss)


def _instead(ours: Callable[..., Any]) -> Amendment:
    return lambda _: ours


_WRAPPERS = {
    "npu_lightning_indexer": (npu_lightning_indexer, fsdp2_lightning_indexer),
    "npu_sparse_flash_mla": (npu_sparse_flash_mla, fsdp2_sparse_flash_mla),
    "npu_sparse_flash_mla_with_indexer_loss": (
        npu_sparse_flash_mla_with_indexer_loss,
        fsdp2_sparse_flash_mla_with_indexer_loss,
    ),
}
_OF_TORCH_NPU: tuple[Callable[..., Any], ...] = (
    dsa_npu.npu_lightning_indexer,
    dsa_npu.npu_sparse_flash_attention,
    dsa_npu.npu_sparse_lightning_indexer_grad_kl_loss,
)
GROUP = Group(
    replaces={
        f"{package}.{name}": {name: function}
        for name, functions in _WRAPPERS.items()
        for package, function in zip(("mindspeed_llm.ops", "mindspeed_llm.fsdp2.ops"), functions, strict=True)
    },
    amends={"torch_npu": {function.__name__: _instead(function) for function in _OF_TORCH_NPU}},
)
