"""The cross entropies in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.indices import readable
from ..._core.opaque import opaque
from ..._core.precision import wide
from .head import logits_of
from .vocabulary import Share, check_equal_shares, gather, replicated


def counted(op: str, labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Which labels count. A label that is no class raises where that needs no wait for a device."""
    kept, is_class = labels.long() != ignore_index, (labels >= 0) & (labels < classes)
    if readable(labels) and len(bad := labels[kept & ~is_class]):
        raise ValueError(
            f"{op}: labels must be from 0 to {classes - 1} or the ignore_index {ignore_index}, got {int(bad[0])}"
        )
    return kept & is_class


def _losses(logits: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    rows = wide(logits).where(counts[..., None], 0).reshape(labels.numel(), logits.shape[-1])
    return functional.cross_entropy(rows, labels.long().where(counts, -100).flatten(), reduction="none").view(
        labels.shape
    )


def _share_statistics(logits: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    """`[3, ...]`: each row's maximum, its sum of exponentials below that, and its label's logit, or zero.

    Labels count from this share's first class. The maximum is a constant, on which the loss does not depend.
    """
    rows = wide(logits).where(counts[..., None], 0)
    maxima = rows.detach().amax(-1).clamp(min=torch.finfo(rows.dtype).min)
    is_here = (labels >= 0) & (labels < rows.shape[-1])
    picked = rows.gather(-1, (labels * is_here)[..., None])[..., 0].where(is_here, 0)
    return torch.stack([maxima, (rows - maxima[..., None]).exp().sum(-1), picked])


def _merged_losses(statistics: Tensor, counts: Tensor, share: Share) -> Tensor:
    maxima, sums, picked = gather(statistics, share).unbind(1)
    maximum = maxima.detach().amax(0)
    total = (sums * (maxima.detach() - maximum).exp()).sum(0)
    return ((maximum - picked.sum(0)) + total.log()).where(counts, 0)


def _total(losses: Tensor, counts: Tensor, reduction: str) -> Tensor:
    return losses.sum() / counts.sum().clamp(min=1) if reduction == "mean" else losses.sum()


def cross_entropy_forward(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    ignore_index: int,
    reduction: str,
    group: str | None = None,
    rank: int = 0,
    ranks: int = 1,
) -> tuple[Tensor, Tensor]:
    op = "fused_cross_entropy" if weights is None else "fused_cross_entropy_loss"
    share, classes = Share(group, rank, ranks), logits.shape[-1]
    check_equal_shares(op, classes, labels, share)
    counts = counted(op, labels, classes * ranks, ignore_index)
    if ranks == 1 or classes == 0:
        losses = _losses(logits, labels, counts)
    else:
        losses = _merged_losses(_share_statistics(logits, labels.long() - rank * classes, counts), counts, share)
    return _total(losses if weights is None else losses * weights, counts, reduction), losses


# Each chunk's logits are dropped until the backward needs them.
@opaque(lambda weight, labels, **_: weight.new_empty(labels.shape), always=True)
def _head_losses(
    hidden: Tensor, weight: Tensor, labels: Tensor, counts: Tensor, scale: float, softcap: float
) -> Tensor:
    return _losses(logits_of(hidden, weight, None, scale, softcap), labels, counts)


@opaque(lambda weight, labels, **_: weight.new_empty(3, *labels.shape), always=True)
def _head_statistics(
    hidden: Tensor, weight: Tensor, labels: Tensor, counts: Tensor, scale: float, softcap: float
) -> Tensor:
    return _share_statistics(logits_of(hidden, weight, None, scale, softcap), labels, counts)


def linear_cross_entropy_forward(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int,
    reduction: str,
    chunk_size: int,
    for_hidden: bool,
    for_weight: bool,
    logit_scale: float,
    softcap: float,
    group: str | None,
    rank: int,
    ranks: int,
    defer: bool,
) -> tuple[Tensor, Tensor]:
    op, classes = "linear_cross_entropy", weight.shape[0]
    share = Share(group, rank, ranks)
    check_equal_shares(op, classes, labels, share)
    counts = counted(op, labels, classes * share.ranks, ignore_index)
    rows, matrix = hidden.reshape(labels.numel(), hidden.shape[-1]), wide(weight.to(hidden.dtype))
    is_sharded = share.ranks > 1 and classes > 0
    if is_sharded:
        rows, labels = replicated(wide(rows), share), labels.long() - share.rank * classes
    chunks = zip(*(tensor.split(chunk_size) for tensor in (rows, labels.flatten(), counts.flatten())), strict=True)
    of_chunk = _head_statistics if is_sharded else _head_losses
    results = torch.cat([of_chunk(x, matrix, picks, own, logit_scale, softcap) for x, picks, own in chunks], -1)
    losses = (_merged_losses(results, counts.flatten(), share) if is_sharded else results).view(labels.shape)
    return _total(losses, counts, reduction), losses
