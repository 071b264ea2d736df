"""DeepSeek's sparse attention in plain PyTorch. Each function has the name and the signature of its kernel."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.indices import blocks_at, refuse, within
from ..._core.opaque import opaque
from ..._core.precision import no_autocast, wide

# The listed rows of a chunk of queries have about this many elements.
CHUNK_ELEMENTS = 2**25


def _chunks(q: Tensor, indices: Tensor, *others: Tensor) -> list[tuple[Tensor, ...]]:
    size = max(CHUNK_ELEMENTS // max(indices.shape[1] * (q.shape[1] + q.shape[2]), 1), 1)
    if q.shape[0] <= size:
        return [(q, indices, *others)]
    return list(zip(*(tensor.split(size) for tensor in (q, indices, *others)), strict=True))


def _empty_results(q: Tensor, indices: Tensor, v_dim: int, **_: object) -> tuple[Tensor, Tensor, Tensor]:
    lse, probs = (q.new_empty(shape, dtype=torch.float32) for shape in (q.shape[:2], indices.shape))
    return q.new_empty(*q.shape[:2], v_dim), lse, probs


def _listed_attention(
    q: Tensor, indices: Tensor, kv: Tensor, sinks: Tensor | None, scale: float, v_dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    rows = blocks_at(kv, indices.long())
    logits = (scale * wide(q) @ rows.mT).masked_fill(~within(indices, len(kv))[:, None], -torch.inf)
    sink = logits.new_full((), -torch.inf) if sinks is None else sinks.to(logits.dtype)[:, None]
    logits = torch.cat([logits, sink.expand(*q.shape[:2], 1)], 2)
    is_empty = (logits == -torch.inf).all(2, keepdim=True)
    probs = logits.masked_fill(is_empty, 0).softmax(2).masked_fill(is_empty, 0)[..., :-1]
    return (probs @ rows[..., :v_dim]).to(q.dtype), logits.detach().logsumexp(2).float(), probs.detach().sum(1).float()


def _listed_scores(q: Tensor, indices: Tensor, weights: Tensor, k: Tensor) -> Tensor:
    return (weights.to(k.dtype)[..., None] * (wide(q) @ blocks_at(k, indices.long()).mT).relu()).sum(1)


def _empty_scores(k: Tensor, indices: Tensor, **_: object) -> Tensor:
    return k.new_empty(indices.shape)


# One chunk keeps its rows for the backward, and several gather them again.
_attend, _attend_again = (opaque(_empty_results, always)(_listed_attention) for always in (False, True))
_score, _score_again = (opaque(_empty_scores, always)(_listed_scores) for always in (False, True))


def sparse_mla_forward(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sinks: Tensor | None,
    scale: float,
    v_dim: int,
    return_probs: bool,
    keeps_residual: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    keys, chunks = wide(kv), _chunks(q, indices)
    attend = _attend if len(chunks) == 1 else _attend_again
    parts = [attend(chunk[0], chunk[1], keys, sinks, scale, v_dim) for chunk in chunks]
    out, lse, probs = (torch.cat([part[index] for part in parts]) for index in range(3))
    return out, lse.detach(), probs.detach(), q.new_empty(0)


def lightning_indexer_kernel(
    q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, topk: int
) -> tuple[Tensor, Tensor]:
    keys, places = wide(k).mT, torch.arange(len(k), device=q.device)
    scores = keys.new_zeros(len(q), len(k))
    with no_autocast(q):
        for head in range(q.shape[1]):
            scores = scores + weights[:, head, None] * (wide(q[:, head]) @ keys).relu()
    scores = scores.masked_fill((places < starts[:, None]) | (places >= ends[:, None]) | scores.isnan(), -torch.inf)
    best, indices = F.pad(scores, (0, max(topk - len(k), 0)), value=-torch.inf).sort(descending=True, stable=True)
    best, indices = best[:, :topk], indices[:, :topk]
    return indices.masked_fill(best == -torch.inf, -1).int(), best.float().contiguous()


def indexer_kl_loss_forward(
    q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, target: Tensor
) -> tuple[Tensor, Tensor]:
    padded, keys, chunks = ~within(indices, len(k)), wide(k), _chunks(q, indices, weights)
    score = _score if len(chunks) == 1 else _score_again
    scores = torch.cat([score(chunk[0], chunk[1], chunk[2], keys) for chunk in chunks])
    wanted = target.detach().to(scores.dtype).masked_fill(padded, 0)
    mass = wanted.sum(1, keepdim=True)
    wanted = wanted / mass.masked_fill(mass == 0, 1)
    log_probs = scores.masked_fill(padded, -torch.inf).masked_fill(mass == 0, 0).log_softmax(1).masked_fill(padded, 0)
    loss = (torch.xlogy(wanted, wanted) - wanted * log_probs).sum() / max(len(q), 1)
    return loss.float(), q.new_empty(0)


def compress_kv_forward(
    kv: Tensor, gate: Tensor, position_bias: Tensor, cu_seqlens: Tensor, overlap: bool
) -> tuple[Tensor, Tensor]:
    tokens, (ratio, channels) = len(kv), position_bias.shape
    lengths = torch.diff(cu_seqlens, prepend=cu_seqlens.new_zeros(1))
    is_first = torch.arange(len(cu_seqlens), device=kv.device) == 0
    refuse(
        (lengths < 0) | (cu_seqlens > tokens) | (is_first & (cu_seqlens != 0)),
        cu_seqlens,
        f"compress_kv: cu_seqlens must rise from 0 to at most the {tokens} tokens",
    )
    offsets = (lengths // ratio).cumsum(0)
    rows = torch.arange(tokens // ratio, device=kv.device)[:, None]
    sequence = torch.searchsorted(offsets, rows, right=True) - 1
    members = torch.arange(-ratio if overlap else 0, ratio, device=kv.device)
    places, is_used = (rows - offsets[sequence]) * ratio + members, rows < offsets[-1]
    sources = torch.where(is_used & (places >= 0), cu_seqlens[sequence] + places, -1)
    values = blocks_at(wide(kv), sources)
    logits = blocks_at(wide(gate), sources) + position_bias[members % ratio]
    if overlap:
        half = channels // 2
        values, logits = (torch.cat([x[:, :ratio, :half], x[:, ratio:, half:]], 1) for x in (values, logits))
    shares = logits.masked_fill((places < 0)[..., None], -torch.inf).softmax(1)
    return (shares * values).sum(1).to(kv.dtype), offsets.to(cu_seqlens.dtype)
