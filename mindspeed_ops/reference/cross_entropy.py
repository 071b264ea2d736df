"""The cross entropies in plain PyTorch."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from ._ids import readable
from ._precision import wide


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


def _reduce(losses: Tensor, counts: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / counts.sum().clamp(min=1) if reduction == "mean" else losses.sum()


def fused_cross_entropy(logits: Tensor, labels: Tensor, ignore_index: int = -100, reduction: str = "mean") -> Tensor:
    counts = _counts("fused_cross_entropy", labels, logits.shape[-1], ignore_index)
    return _reduce(_losses(logits, labels, counts), counts, reduction)


def fused_cross_entropy_loss(logits: Tensor, loss_weight: Tensor, labels: Tensor) -> Tensor:
    counts = _counts("fused_cross_entropy_loss", labels, logits.shape[-1], -100)
    return (_losses(logits, labels, counts) * loss_weight).sum()


def __getattr__(name: str) -> object:
    """`linear_cross_entropy` can be imported from here too. Its own module imports this one."""
    if name != "linear_cross_entropy":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .lm_head import linear_cross_entropy

    return linear_cross_entropy
