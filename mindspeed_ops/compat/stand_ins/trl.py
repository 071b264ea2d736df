"""TRL's log-probabilities, entropy and divergence. A call that no kernel serves goes on to TRL's own code."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from ..._core.dispatch import NoKernelError
from ...ops.loss.divergence import linear_divergence
from ...ops.loss.log_probs import fused_log_probs, linear_log_probs
from ..post_training import entropy_of, factors_of
from ._group import Amendment, Group
from .npu import or_original

_STATISTICS = ("log_sum_sq_probs", "mean_logits", "is_top1")


def _head(hidden: Tensor, weight: Tensor, bias: Tensor | None, classes: int | None) -> tuple[Tensor, Tensor, Any]:
    # ZeRO-3 marks its parameters so. TRL gathers such a weight again for the backward, and we cannot.
    if hasattr(weight, "ds_id"):
        raise NoKernelError
    if classes is not None and classes != weight.shape[0]:
        weight, bias = weight[:classes], None if bias is None else bias[:classes]
    return *factors_of(hidden, weight), bias


def chunked_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: Collection[str] = ("entropy", *_STATISTICS),
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """`chunk_size` counts classes, and changes no result. Our chunks are of tokens."""
    if support_ids is not None or score_ids is not None:
        raise NoKernelError
    hidden, weight, bias = _head(hidden, weight, bias, vocab_size)
    log_probs, entropy, *statistics = linear_log_probs(
        hidden,
        weight,
        targets,
        bias=bias,
        logit_scale=logit_scale,
        softcap=final_logit_softcapping or 0.0,
        temperature=temperature,
        return_statistics=any(name in outputs for name in _STATISTICS),
    )
    return (
        log_probs,
        entropy if "entropy" in outputs else None,
        statistics[1] if "log_sum_sq_probs" in outputs else None,
        statistics[0] if "mean_logits" in outputs else None,
        statistics[2] == targets if "is_top1" in outputs else None,
        None,
    )


def chunked_divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_final_logit_softcapping: float | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    hidden, weight, bias = _head(student_hidden, student_weight, student_bias, vocab_size)
    teacher_hidden, teacher_weight, teacher_bias = _head(teacher_hidden, teacher_weight, teacher_bias, vocab_size)
    return linear_divergence(
        hidden,
        weight,
        teacher_hidden,
        teacher_weight,
        beta=beta,
        bias=bias,
        logit_scale=student_logit_scale,
        softcap=student_final_logit_softcapping or 0.0,
        teacher_bias=teacher_bias,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping or 0.0,
        temperature=temperature,
    )


def selective_log_softmax(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    labels = index if row_mask is None else index.masked_fill(row_mask == 0, -100)
    return fused_log_probs(logits, labels, temperature=temperature)[0]


def entropy_from_logits(logits: Tensor, chunk_size: int = 128) -> Tensor:
    return entropy_of(logits)


def _as_apply(ours: Callable[..., Any]) -> Amendment:
    return lambda original: staticmethod(or_original(ours)(original))  # type: ignore[arg-type]


GROUP = Group(
    amends={
        "trl.trainer.utils": {
            "_ChunkedLogProbFunction.apply": _as_apply(chunked_log_probs),
            "selective_log_softmax": or_original(selective_log_softmax),
            "entropy_from_logits": or_original(entropy_from_logits),
        },
        "trl.trainer.distillation_trainer": {"ChunkedDivergenceFunction.apply": _as_apply(chunked_divergence)},
    }
)
