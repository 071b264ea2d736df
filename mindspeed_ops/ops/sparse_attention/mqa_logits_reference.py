"""The MQA logits in plain PyTorch, a head at a time."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.indices import readable, refuse
from ..._core.precision import no_autocast, wide
from ..gemm.fp8_cast_reference import decode, extend

PAGE = 64


def _logits(q: Tensor, keys: Tensor, scales: Tensor, weights: Tensor) -> Tensor:
    """For q `[..., S, H, D]`, keys `[..., T, D]`, scales `[..., T]` and weights `[..., S, H]`."""
    q, keys = decode(q), decode(keys).mT
    total = wide(weights).new_zeros(*q.shape[:-2], keys.shape[-1])
    with no_autocast(q):
        for head in range(q.shape[-2]):
            total = total + weights[..., head, None] * (q[..., head, :] @ keys).relu()
    return (total * scales[..., None, :]).float()


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    logits, count = _logits(q, *kv, weights), len(kv[0])
    starts, ends = cu_seq_len_k_start[:, None].clamp(0, count), cu_seq_len_k_end[:, None].clamp(0, count)
    keys = torch.arange(max_seqlen_k or count, device=q.device)
    if max_seqlen_k:
        expectation = f"fp8_mqa_logits: max_seqlen_k must cover the keys that each query sees, and is {max_seqlen_k}"
        refuse(ends - starts > max_seqlen_k, ends - starts, expectation)
        keys = keys + starts
        logits = extend(logits, 1, max_seqlen_k).gather(1, keys)
    return logits.masked_fill((keys < starts) | (keys >= ends), -torch.inf)


def _check_pages(lengths: Tensor, block_table: Tensor, pages: int, width: int) -> None:
    op, room = "fp8_paged_mqa_logits", block_table.shape[1] * PAGE
    for ends, ids in zip(lengths.tolist(), block_table.tolist(), strict=True):
        for end in ends:
            if not 0 <= end <= room:
                raise ValueError(
                    f"{op}: context_lens must be 0 to the {room} keys that block_table has room for, got {end}"
                )
            if end > width:
                raise ValueError(f"{op}: max_context_len must cover each of context_lens, got {width} for {end}")
            if wrong := [page for page in ids[: -(-end // PAGE)] if not 0 <= page < pages]:
                raise ValueError(f"{op}: block_table must name blocks below {pages}, got {wrong[0]}")


def fp8_paged_mqa_logits(
    q: Tensor,
    fused_kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
) -> Tensor:
    (batch, queries, heads, dim), pages = q.shape, len(fused_kv_cache)
    lengths = context_lens if context_lens.dim() == 2 else context_lens[:, None]
    if readable(lengths):
        _check_pages(lengths, block_table, pages, max_context_len)
    used = min(block_table.shape[1] if pages else 0, -(-max_context_len // PAGE))
    stored = fused_kv_cache.view(torch.uint8)[block_table[:, :used].clamp(0, pages - 1)].flatten(2)
    keys = stored[..., : PAGE * dim].reshape(batch, used * PAGE, dim)
    scales = stored[..., PAGE * dim :].reshape(batch, used * PAGE, 4).contiguous().view(torch.float32)[..., 0]
    logits = _logits(q, keys, scales, weights.reshape(batch, queries, heads))
    later = torch.arange(queries - 1, -1, -1, device=q.device) if lengths.shape[1] == 1 else 0
    unseen = torch.arange(used * PAGE, device=q.device) >= (lengths - later)[..., None]
    logits = logits.masked_fill(unseen, -torch.inf).flatten(0, 1)
    return extend(logits[:, :max_context_len], 1, max(max_context_len - used * PAGE, 0), -torch.inf)
