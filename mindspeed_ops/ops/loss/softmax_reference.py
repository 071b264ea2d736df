"""Log-probabilities and divergences in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._core.opaque import opaque
from ..._core.precision import wide, widen
from .head import logits_of
from .reference import counted
from .vocabulary import Share, check_equal_shares, gather, replicated


def _total(own: Tensor, share: Share) -> Tensor:
    return own if share.ranks == 1 else gather(own, share).sum(0)


def _for_each_class(whole: Tensor, share: Share) -> Tensor:
    return (whole if share.ranks == 1 else replicated(whole, share)).unsqueeze(-1)


def _log_softmax(z: Tensor, share: Share) -> tuple[Tensor, Tensor]:
    """With the lowest class at the maximum. That one is left out of the sum, where its 1 would swallow small terms."""
    first = share.rank * z.shape[-1]
    maximum, top = z.max(-1)
    if share.ranks > 1:
        maximum, owner = gather(maximum, share).max(0)
        top = gather(top + first, share).gather(0, owner[None])[0]
    is_top = torch.arange(first, first + z.shape[-1], device=z.device) == top.unsqueeze(-1)
    shifted = (z - _for_each_class(maximum, share)).masked_fill(is_top, 0)
    rest = _total(shifted.exp().masked_fill(is_top, 0).sum(-1), share)
    return shifted - _for_each_class(rest.where(maximum.isfinite(), torch.nan).log1p(), share), top


def _expectation(log_p: Tensor, values: Tensor, share: Share) -> Tensor:
    """A class of no probability adds nothing, whatever its value."""
    p = log_p.exp()
    return _total((p * values.where(p > 0, 0)).sum(-1), share)


def _log_probs(z: Tensor, labels: Tensor, counts: Tensor, share: Share) -> tuple[Tensor, ...]:
    classes, row_counts = z.shape[-1], counts.any(-1)
    z = z.where(row_counts.unsqueeze(-1), 0)
    log_p, top = _log_softmax(z, share)
    columns = labels.long() - share.rank * classes
    is_here = counts & (columns >= 0) & (columns < classes)
    log_probs = _total(log_p.gather(-1, columns * is_here).where(is_here, 0), share)
    mean = _total(z.detach().sum(-1), share) / (classes * share.ranks)
    log_squares = _total((2 * log_p.detach()).exp().sum(-1), share).log()
    entropy = -_expectation(log_p, log_p, share)
    return log_probs, *(result.where(row_counts, 0) for result in (entropy, mean, log_squares, top))


def log_probs_forward(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    temperature: float,
    statistics: bool,
    group: str | None,
    rank: int,
    ranks: int,
) -> tuple[Tensor, ...]:
    op, share, classes = "fused_log_probs", Share(group, rank, ranks), logits.shape[-1]
    check_equal_shares(op, classes, labels, share)
    return _log_probs(wide(logits) / temperature, labels, counted(op, labels, classes * ranks, ignore_index), share)


def _by_chunks(
    function: Callable[..., Sequence[Tensor]], chunk_size: int, leading: torch.Size, *tensors: Tensor
) -> list[Tensor]:
    """Each tensor is `[*leading, n]`. The function's results are joined, and get those leading dimensions back."""
    rows = [tensor.reshape(math.prod(leading), tensor.shape[-1]).split(chunk_size) for tensor in tensors]
    results = [function(*chunk) for chunk in zip(*rows, strict=True)]
    return [torch.cat(parts).view((*leading, *parts[0].shape[1:])) for parts in zip(*results, strict=True)]


def _widened(hidden: Tensor, weight: Tensor, share: Share) -> tuple[Tensor, Tensor]:
    return hidden if share.ranks == 1 else replicated(wide(hidden), share), wide(weight.to(hidden.dtype))


def _fake_log_probs(weight: Tensor, labels: Tensor, **_: object) -> tuple[Tensor, ...]:
    each = [weight.new_empty(labels.shape[0], dtype=dtype) for dtype in (*[weight.dtype] * 3, torch.int64)]
    return weight.new_empty(labels.shape), *each


# Each chunk's logits are dropped until the backward needs them.
@opaque(_fake_log_probs, always=True)
def _head_log_probs(
    hidden: Tensor,
    labels: Tensor,
    counts: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float,
    temperature: float,
    group: str | None,
    rank: int,
    ranks: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    z = logits_of(hidden, weight, bias, logit_scale, softcap) / temperature
    return _log_probs(z, labels, counts, Share(group, rank, ranks))  # type: ignore[return-value]


def linear_log_probs_forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignore_index: int,
    chunk_size: int,
    logit_scale: float,
    softcap: float,
    temperature: float,
    statistics: bool,
    group: str | None,
    rank: int,
    ranks: int,
) -> tuple[Tensor, ...]:
    op, share, classes = "linear_log_probs", Share(group, rank, ranks), weight.shape[0]
    check_equal_shares(op, classes, labels, share)
    counts = counted(op, labels, classes * ranks, ignore_index)
    (hidden, weight), bias = _widened(hidden, weight, share), widen(bias)

    def of_chunk(rows: Tensor, picks: Tensor, own: Tensor) -> Sequence[Tensor]:
        return _head_log_probs(rows, picks, own, weight, bias, logit_scale, softcap, temperature, *share)

    log_probs, entropy, *rest = _by_chunks(of_chunk, chunk_size, hidden.shape[:-1], hidden, labels, counts)
    return log_probs, entropy, *(result.detach() for result in rest)


def _divergence(log_p: Tensor, log_q: Tensor, beta: float, share: Share) -> Tensor:
    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return _expectation(log_a, log_a - log_b, share)

    if beta in (0, 1):
        return kl(log_p, log_q) if beta else kl(log_q, log_p)
    log_m = ((1 - beta) * log_p.exp() + beta * log_q.exp()).clamp(min=torch.finfo(log_p.dtype).tiny).log()
    return beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)


@opaque(lambda weight, counts, **_: tuple(weight.new_empty(counts.shape[0]) for _ in range(2)), always=True)
def _head_divergence(
    hidden: Tensor,
    teacher_hidden: Tensor,
    counts: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    logit_scale: float,
    softcap: float,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    teacher_logit_scale: float,
    teacher_softcap: float,
    temperature: float,
    beta: float,
    group: str | None,
    rank: int,
    ranks: int,
) -> tuple[Tensor, Tensor]:
    share = Share(group, rank, ranks)
    z = logits_of(hidden, weight, bias, logit_scale, softcap)
    teacher_z = logits_of(teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_softcap)
    log_p, log_q = (_log_softmax(each.where(counts, 0) / temperature, share)[0] for each in (z, teacher_z.to(z.dtype)))
    entropy = -_expectation(log_p.detach(), log_p.detach(), share)
    return _divergence(log_p, log_q, beta, share).where(counts[:, 0], 0), entropy.where(counts[:, 0], 0)


def linear_divergence_forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    labels: Tensor | None,
    beta: float,
    ignore_index: int,
    chunk_size: int,
    logit_scale: float,
    softcap: float,
    teacher_logit_scale: float,
    teacher_softcap: float,
    temperature: float,
    group: str | None,
    rank: int,
    ranks: int,
) -> tuple[Tensor, ...]:
    share, leading = Share(group, rank, ranks), hidden.shape[:-1]
    counts = hidden.new_ones(leading, dtype=torch.bool) if labels is None else labels.long() != ignore_index
    check_equal_shares("linear_divergence", weight.shape[0], counts, share, "tokens")
    hidden, weight = _widened(hidden, weight, share)
    student = weight, widen(bias), logit_scale, softcap
    teacher = wide(teacher_weight.to(teacher_hidden.dtype)), teacher_bias, teacher_logit_scale, teacher_softcap

    def of_chunk(rows: Tensor, teacher_rows: Tensor, own: Tensor) -> Sequence[Tensor]:
        return _head_divergence(rows, teacher_rows, own, *student, *teacher, temperature, beta, *share)

    divergence, entropy = _by_chunks(of_chunk, chunk_size, leading, hidden, teacher_hidden, counts.unsqueeze(-1))
    return divergence, entropy.detach()
