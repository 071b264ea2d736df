"""The LM head and its cross entropy in plain PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..._core.opaque import opaque
from ..._core.precision import wide
from ...distributed.vocabulary import check_equal_shares, replicated, share_of
from .cross_entropy_reference import _counts, _losses, _merged_losses, _reduce, _share_statistics

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


# Each chunk's logits are dropped until the backward needs them.
@opaque(lambda weight, labels, **_: weight.new_empty(labels.shape), always=True)
def _head_losses(hidden: Tensor, weight: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    return _losses(wide(hidden) @ weight.t(), labels, counts)


@opaque(lambda weight, labels, **_: weight.new_empty(3, *labels.shape), always=True)
def _head_statistics(hidden: Tensor, weight: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    return _share_statistics(hidden @ weight.t(), labels, counts)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    reduction: str = "mean",
    chunk_size: int = 1024,
    process_group: str | None | ProcessGroup = None,  # noqa: RUF036
) -> Tensor:
    op, classes = "linear_cross_entropy", weight.shape[0]
    share = share_of(op, process_group, weight)
    check_equal_shares(op, classes, labels, share)
    counts = _counts(op, labels, classes * share.ranks, ignore_index)
    rows, matrix = hidden.reshape(labels.numel(), hidden.shape[-1]), wide(weight.to(hidden.dtype))
    is_sharded = share.ranks > 1 and classes > 0
    if is_sharded:
        rows, labels = replicated(wide(rows), share), labels.long() - share.rank * classes
    chunks = zip(*(tensor.split(chunk_size) for tensor in (rows, labels.flatten(), counts.flatten())), strict=True)
    results = torch.cat(
        [(_head_statistics if is_sharded else _head_losses)(x, matrix, *rest) for x, *rest in chunks], -1
    )
    losses = _merged_losses(results, counts.flatten(), share) if is_sharded else results
    return _reduce(losses.view(labels.shape), counts, reduction)
