from __future__ import annotations

import functools
import importlib.util
from pathlib import Path

import torch
from case import Case, Estimate, Function, Work, floats, ones
from torch import Tensor

from loss.bench_cross_entropy import VOCABULARY, labels
from loss.bench_lm_head import head_logits
from mindspeed_ops import fused_log_probs, linear_divergence, linear_log_probs

# The host's cases have Llama 2's vocabulary, so that eager's logits fit in memory at ten times the tokens.
HOST_CLASSES, HOST_WIDTH = 32000, 256
TOKENS, WIDTH = 1024, 2048


def eager_log_probs(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    log_p = logits.float().log_softmax(-1)
    return log_p.gather(-1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def eager_head(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    return eager_log_probs(head_logits(hidden, weight), labels)


def trl_head(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    """As TRL's trainers call it."""
    utils = importlib.import_module("trl.trainer.utils")
    chunk_size = utils._CHUNKED_LOGPROB_CHUNK_SIZE
    return tuple(
        utils._ChunkedLogProbFunction.apply(hidden, weight, None, labels, 1.0, chunk_size, None, 1.0, ("entropy",))[:2]
    )


def divergence(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor) -> tuple[Tensor, ...]:
    return linear_divergence(hidden, weight, teacher_hidden, teacher_weight)[:1]


def eager_divergence(*heads: Tensor) -> tuple[Tensor, ...]:
    log_p, log_q = (head_logits(*head).log_softmax(-1) for head in (heads[:2], heads[2:]))
    p, q = log_p.exp(), log_q.exp()
    log_m = ((p + q) / 2).log()
    return ((p * (log_p - log_m) + q * (log_q - log_m)).sum(-1) / 2,)


def trl_divergence(*heads: Tensor) -> tuple[Tensor, ...]:
    function = importlib.import_module("trl.kernels.chunked_divergence").ChunkedDivergenceFunction
    return (function.apply(*heads[:2], None, *heads[2:], None, 0.5)[0],)


def random_head(rows: int, grad: bool = True) -> list[Tensor]:
    weight = (torch.randn(HOST_CLASSES, HOST_WIDTH) / HOST_WIDTH**0.5).bfloat16().requires_grad_(grad)
    return [*floats((rows, HOST_WIDTH), grad=grad), weight]


def head_cases(suffix: str, of_labels: Function, of_teacher: Function) -> list[Case]:
    def labelled(rows: int) -> list[Tensor]:
        return [*random_head(rows), labels(rows, HOST_CLASSES)]

    def taught(rows: int) -> list[Tensor]:
        return [*random_head(rows), *random_head(rows, grad=False)]

    case = functools.partial(Case, rows=TOKENS, compiles=False, grows=not suffix, most_rounds=3)
    return [
        case(f"linear log-probs{suffix}", linear_log_probs, of_labels, labelled),
        case(f"linear divergence{suffix}", divergence, of_teacher, taught),
    ]


def has_chunked_trl() -> bool:
    """It looks without importing, which takes seconds."""
    spec = importlib.util.find_spec("trl")
    return spec is not None and (Path(spec.origin or "").parent / "kernels/chunked_divergence.py").exists()


HEAD_BYTES, PRODUCT = 2 * (TOKENS + VOCABULARY) * WIDTH, 2 * TOKENS * WIDTH * VOCABULARY
HEAD_SHAPES = (TOKENS, WIDTH), (VOCABULARY, WIDTH)
LOGITS_BYTES = 2 * TOKENS * VOCABULARY

CASES = [
    Case("log-probs", fused_log_probs, eager_log_probs, lambda rows: [*floats((rows, VOCABULARY)), labels(rows)], 96),
    *head_cases("", eager_head, eager_divergence),
    *(head_cases(", against TRL's", trl_head, trl_divergence) if has_chunked_trl() else []),
]
# With a head, the logits and their gradient pass through memory, as extra traffic.
ESTIMATES = [
    Estimate(
        "log-probs",
        f"{TOKENS}x{VOCABULARY}",
        fused_log_probs,
        lambda: [*ones((TOKENS, VOCABULARY)), labels(TOKENS)],
        Work(LOGITS_BYTES, 0.52),
        Work(2 * LOGITS_BYTES, 0.95),
    ),
    Estimate(
        "linear log-probs",
        f"{TOKENS}x{WIDTH}x{VOCABULARY}",
        linear_log_probs,
        lambda: [*ones(*HEAD_SHAPES), labels(TOKENS)],
        Work(HEAD_BYTES, 0.6, flops=PRODUCT, most_traffic=3.2),
        Work(2 * HEAD_BYTES, 0.7, flops=3 * PRODUCT, most_traffic=4.0),
        slow=True,
    ),
    Estimate(
        "linear divergence",
        f"{TOKENS}x{WIDTH}x{VOCABULARY}",
        divergence,
        lambda: [*ones(*HEAD_SHAPES), *ones(*HEAD_SHAPES, grad=False)],
        Work(2 * HEAD_BYTES, 0.5, flops=2 * PRODUCT, most_traffic=4.2),
        Work(3 * HEAD_BYTES, 0.68, flops=4 * PRODUCT, most_traffic=3.8),
        slow=True,
    ),
]
