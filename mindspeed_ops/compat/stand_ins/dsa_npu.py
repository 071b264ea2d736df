"""torch_npu's operators for the sparse attention of DeepSeek-V3.2 and GLM-5.

Mode 3 is causal, with the queries at the end of the keys. It reads neither pre_tokens nor next_tokens.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.indices import readable
from ...ops.sparse_attention.dsa import indexer_kl_loss, sparse_mla
from .dsa_places import Lengths, Seen, flat_heads, flat_rows, spans_of

UNBOUNDED = 2**63 - 1


def _seen(op: str, layouts: tuple[str, str], q: Tensor, k: Tensor, lengths: tuple[Lengths, Lengths], mode: int) -> Seen:
    check.one_of(op, "sparse_mode", mode, (3,))
    check.one_of(op, "the layout of the keys", layouts[1], layouts[:1])
    check.rank(op, "query", q, ["T,N,D" if layouts[0] == "TND" else "B,S,N,D"])
    return Seen.causally(flat_heads(q).shape[0], *spans_of(op, layouts[0], q, k, *lengths))


def _with_rope(op: str, q: Tensor, k: Tensor, q_rope: Tensor | None, k_rope: Tensor | None) -> tuple[Tensor, Tensor]:
    if q_rope is not None and k_rope is not None:
        q, k = torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1)
    elif q_rope is not None or k_rope is not None:
        raise ValueError(f"{op}: query_rope and key_rope must both be given, or neither")
    return flat_heads(q), flat_rows(op, "key", k)


def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    op, lengths = "npu_lightning_indexer", (actual_seq_lengths_query, actual_seq_lengths_key)
    check.unsupported(op, {"block_table": block_table}, {"block_table": None})
    seen = _seen(op, (layout_query, layout_key), query, key, lengths, sparse_mode)
    indices, scores = seen.best(flat_heads(query), flat_rows(op, "key", key), weights.flatten(0, -2), sparse_count)
    shape = (*query.shape[:-2], 1, sparse_count)
    return indices.view(shape), scores.view(shape).to(query.dtype) if return_value else query.new_empty(0)


def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The value must equal the key, which gets the gradients of both. The statistics are lse and ones."""
    op, lengths = "npu_sparse_flash_attention", (actual_seq_lengths_query, actual_seq_lengths_kv)
    check.unsupported(op, {"block_table": block_table}, {"block_table": None})
    check.one_of(op, "sparse_block_size", sparse_block_size, (1,))
    check.one_of(op, "attention_mode", attention_mode, (0, 2))
    if value.shape != key.shape or (readable(key) and not torch.allclose(value, key, 0, 0, equal_nan=True)):
        raise ValueError(f"{op}: value must equal key, as it does in absorbed MLA")
    lists = _seen(op, (layout_query, layout_kv), query, key, lengths, sparse_mode).among_all(sparse_indices)
    out, lse = sparse_mla(*_with_rope(op, query, key, query_rope, key_rope), lists, scale_value, key.shape[-1], sinks)
    lse = lse.view(query.shape[:-1]).unsqueeze(-3) if return_softmax_lse else lse.new_empty(0)
    return out.view(query.shape), lse, torch.ones_like(lse)


def npu_sparse_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_klen: Sequence[int] | None = None,
    layout: str | None = "BSND",
    sparse_mode: int | None = 3,
    pre_tokens: int | None = UNBOUNDED,
    next_tokens: int | None = UNBOUNDED,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients and the loss, summed over the tokens. The attention's statistics are computed again."""
    op, layout = "npu_sparse_lightning_indexer_grad_kl_loss", layout or "BSND"
    mode = 3 if sparse_mode is None else sparse_mode
    lists = _seen(op, (layout, layout), query, key, (actual_seq_qlen, actual_seq_klen), mode).among_all(sparse_indices)
    with torch.no_grad():
        # Only the probabilities count, so the values have one channel.
        probs = sparse_mla(*_with_rope(op, query, key, query_rope, key_rope), lists, scale_value, 1, sinks, True)[2]
    with torch.enable_grad():
        q, k, w = (tensor.detach().requires_grad_() for tensor in (query_index, key_index, weights))
        mean = indexer_kl_loss(flat_heads(q), flat_rows(op, "key_index", k), w.flatten(0, -2), lists, probs)
        loss = mean * lists.shape[0]
        dq, dk, dw = torch.autograd.grad(loss, (q, k, w))
    return dq, dk, dw, loss.detach()[None]
