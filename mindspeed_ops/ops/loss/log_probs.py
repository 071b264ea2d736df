"""Each token's log-probability and entropy, of given logits or of an LM head."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import as_autocast_would
from ..._core.samples import Samples
from ..._core.tensors import CUBE_TYPES, Rule, Tensors, factors, floats, indices
from ..gemm.gemm import GEMM
from . import head
from .cross_entropy import sample_head, sample_labels
from .softmax_reference import linear_log_probs_forward, log_probs_forward
from .vocabulary import share_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

FLOAT32 = (torch.float32,)
# What the forward keeps of each token's softmax.
STATS = floats("...,8", FLOAT32)
HEAD = {
    "hidden": factors("...,H"),
    "weight": floats("V,H", like="hidden", or_float32=True, above_zero=("V",)),
    "bias": floats("V"),
}


def _tables(inputs: dict[str, Rule], kernels: Sequence[str]) -> tuple[Tensors, Tensors]:
    """For one label a token, and for K of them, which is how the kernels take them."""
    several = {
        "labels": replace(indices("...,K"), above_zero=("K",)),
        "stats": STATS,
        "dlog_probs": floats("...,K", FLOAT32),
        "dentropy": floats("...", FLOAT32),
    }
    return Tensors(inputs | {"labels": indices("...")}), Tensors(inputs | several, kernels, rows=[])


ONE_OF_LOGITS, OF_LOGITS = _tables(
    {"logits": floats("...,V", above_zero=("V",))}, ("log_probs_forward", "log_probs_backward")
)
ONE_OF_HEAD, OF_HEAD = _tables(HEAD, ("linear_log_probs_forward", "linear_log_probs_backward"))


def _has_several(labels: Tensor, rows: Tensor) -> bool:
    return isinstance(labels, Tensor) and isinstance(rows, Tensor) and labels.dim() == rows.dim()


def _public(results: tuple[Tensor, ...], has_several: bool, return_statistics: bool) -> tuple[Tensor, ...]:
    log_probs = results[0] if has_several else results[0].squeeze(-1)
    return (log_probs, *results[1 : 5 if return_statistics else 2])


def _logits_sample(s: Samples) -> dict[str, Any]:
    return {"logits": s.floats(2, 5, 1001), "labels": sample_labels(s), "temperature": 0.75}


@operator(OF_LOGITS.kernels, _logits_sample, results="Any")
def fused_log_probs(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    process_group: str | None | ProcessGroup = None,  # noqa: RUF036
    *,
    temperature: float = 1.0,
    return_statistics: bool = False,
) -> tuple[Tensor, ...]:
    """Computes each token's log-probability and entropy from logits, without copying or changing them.

    Args:
        logits: `[..., V]`, with the classes last.
        labels: `[...]`, or `[..., K]` for up to 256 labels a token, which may repeat. They are int32 or int64.
        ignore_index: Such a label gets 0. If all of a token's labels are ignored, all its results and gradients are 0.
        process_group: A group, or its name, whose ranks each hold an equal, consecutive share of the classes.
        temperature: The softmax `p` is that of `z = logits / temperature`. It is finite and above zero.
        return_statistics: Whether to add three results of shape `[...]` that have no gradient: the mean of `z`,
            `log(sum(p ** 2))`, and the lowest class at the maximum, in int64.

    Returns:
        `(log_probs, entropy)` in float32, both with gradients. `log_probs` has the shape of `labels`, and `entropy` is
        `[...]`. The statistics follow if they were asked for.
    """
    op, has_several = "fused_log_probs", _has_several(labels, logits)
    call = Call(op, OF_LOGITS if has_several else ONE_OF_LOGITS, logits=logits, labels=labels)
    share = share_of(op, process_group, logits)
    call.sizes["V"] *= share.ranks
    results = call.choose(log_probs_forward)(
        logits,
        labels if has_several else labels.unsqueeze(-1),
        check.integer(op, "ignore_index", ignore_index),
        head.factor(op, "temperature", temperature),
        bool(return_statistics),
        *share,
    )
    return _public(results, has_several, return_statistics)


@operator(
    OF_HEAD.kernels + GEMM,
    lambda s: sample_head(s) | {"temperature": 0.75},
    CUBE_TYPES,
    results="Any",
)
def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int = -100,
    chunk_size: int = 1024,
    process_group: str | None | ProcessGroup = None,  # noqa: RUF036
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float = 0.0,
    temperature: float = 1.0,
    return_statistics: bool = False,
) -> tuple[Tensor, ...]:
    """Computes each token's log-probability and entropy from an LM head, without holding all its logits.

    A token's results have the same bits in any batch, at any `chunk_size`, and with or without gradients.

    Args:
        hidden: `[..., H]`, bfloat16 or float16.
        weight: `[V, H]`, in the type of `hidden`, or in float32, which is first rounded as autocast would round it.
        labels: `[...]`, or `[..., K]` for up to 256 labels a token, which may repeat. They are int32 or int64.
        ignore_index: Such a label gets 0. If all of a token's labels are ignored, all its results and gradients are 0.
        chunk_size: The number of tokens whose logits exist at one time.
        process_group: A group, or its name, whose ranks each hold an equal, consecutive share of the classes.
        bias: `[V]`, which is added to `hidden @ weight.T` in float32, before the scale.
        logit_scale: A factor of the logits, finite and above zero.
        softcap: If above zero, the scaled logits `u` become `softcap * tanh(u / softcap)`.
        temperature: It divides the logits last, and is finite and above zero.
        return_statistics: Whether to add the three statistics of `fused_log_probs`.

    Returns:
        `(log_probs, entropy)` in float32, both with gradients. `log_probs` has the shape of `labels`, and `entropy` is
        `[...]`. The statistics follow if they were asked for.
    """
    op, has_several = "linear_log_probs", _has_several(labels, hidden)
    hidden, weight = as_autocast_would(hidden, weight)
    call = Call(op, OF_HEAD if has_several else ONE_OF_HEAD, hidden=hidden, weight=weight, bias=bias, labels=labels)
    share = share_of(op, process_group, weight)
    call.sizes["V"] *= share.ranks
    results = call.choose(linear_log_probs_forward)(
        hidden,
        weight,
        bias,
        labels if has_several else labels.unsqueeze(-1),
        check.integer(op, "ignore_index", ignore_index),
        check.count(op, "chunk_size", chunk_size),
        head.factor(op, "logit_scale", logit_scale),
        head.cap(op, "softcap", softcap),
        head.factor(op, "temperature", temperature),
        bool(return_statistics),
        *share,
    )
    return _public(results, has_several, return_statistics)
