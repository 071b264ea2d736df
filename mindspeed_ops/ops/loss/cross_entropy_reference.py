"""The cross entropies in plain PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.indices import readable
from ..._core.precision import wide
from ...distributed.vocabulary import Share, check_equal_shares, gather, share_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def _counts(op: str, labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    """Which tokens have a loss. A label that is no class raises where that needs no wait for a device."""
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


def _reduce(losses: Tensor, counts: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / counts.sum().clamp(min=1) if reduction == "mean" else losses.sum()


def fused_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    process_group: str | None | ProcessGroup = None,  # noqa: RUF036
) -> Tensor:
    op, classes = "fused_cross_entropy", logits.shape[-1]
    share = share_of(op, process_group, logits)
    check_equal_shares(op, classes, labels, share)
    counts = _counts(op, labels, classes * share.ranks, ignore_index)
    if share.ranks == 1 or classes == 0:
        return _reduce(_losses(logits, labels, counts), counts, reduction)
    statistics = _share_statistics(logits, labels.long() - share.rank * classes, counts)
    return _reduce(_merged_losses(statistics, counts, share), counts, reduction)


def fused_cross_entropy_loss(logits: Tensor, loss_weight: Tensor, labels: Tensor) -> Tensor:
    counts = _counts("fused_cross_entropy_loss", labels, logits.shape[-1], -100)
    return (_losses(logits, labels, counts) * loss_weight).sum()


def __getattr__(name: str) -> object:
    """`linear_cross_entropy` can be imported from here too. Its own module imports this one."""
    if name != "linear_cross_entropy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .lm_head_reference import linear_cross_entropy

    return linear_cross_entropy
