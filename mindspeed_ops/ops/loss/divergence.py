"""The divergence of a student's LM head from a teacher's, for distillation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import as_autocast_would
from ..._core.samples import Samples
from ..._core.tensors import CUBE_TYPES, Tensors, factors, floats, indices
from ..gemm.gemm import GEMM
from . import head
from .cross_entropy import sample_head
from .log_probs import FLOAT32, HEAD, STATS
from .softmax_reference import linear_divergence_forward
from .vocabulary import share_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

TENSORS = Tensors(
    {
        **HEAD,
        "teacher_hidden": factors("...,Ht"),
        "teacher_weight": floats("V,Ht", like="teacher_hidden", or_float32=True),
        "teacher_bias": floats("V"),
        "labels": indices("..."),
        "stats teacher_stats": STATS,
        "sums": floats("...,2", FLOAT32),
        "upstream": floats("...", FLOAT32),
    },
    kernels=("linear_divergence_forward", "linear_divergence_backward"),
    rows=[],
)


def _constant(tensor: Any) -> Any:
    return tensor.detach() if isinstance(tensor, Tensor) and tensor.requires_grad else tensor


def _sample(s: Samples) -> dict[str, Any]:
    teacher_weight = s.floats(1001, 24, grad=False, through=lambda values: values / 4)
    return sample_head(s) | {"teacher_hidden": s.floats(2, 5, 24, grad=False), "teacher_weight": teacher_weight}


@operator(TENSORS.kernels + GEMM, _sample, CUBE_TYPES)
def linear_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
    chunk_size: int = 1024,
    process_group: str | None | ProcessGroup = None,  # noqa: RUF036
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float = 0.0,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float = 0.0,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Computes each token's divergence of a student's LM head from a teacher's, without holding all their logits.

    The teacher's tensors count as constants, even if they require a gradient.

    Args:
        hidden: `[..., H]`, bfloat16 or float16.
        weight: `[V, H]`, in the type of `hidden`, or in float32, which is first rounded as autocast would round it.
        teacher_hidden: `[..., Ht]`. The teacher has its own width and type.
        teacher_weight: `[V, Ht]`.
        labels: `[...]`, int32 or int64. They only mask tokens, so they need not be classes.
        beta: From 0 to 1. For the student's `p` and the teacher's `q`, 0 gives `KL(q || p)` and 1 gives `KL(p || q)`.
            Between them it is `beta * KL(q || m) + (1 - beta) * KL(p || m)`, with `m = (1 - beta) * p + beta * q`.
        ignore_index: A token with this label gets zeros, and no gradient.
        chunk_size: The number of tokens whose logits exist at one time.
        process_group: A group, or its name, whose ranks each hold an equal, consecutive share of the classes.
        bias: `[V]`, which is added to `hidden @ weight.T` in float32, before the scale.
        logit_scale: A factor of the logits, finite and above zero.
        softcap: If above zero, the scaled logits `u` become `softcap * tanh(u / softcap)`.
        teacher_bias: The teacher's `bias`.
        teacher_logit_scale: The teacher's `logit_scale`.
        teacher_softcap: The teacher's `softcap`.
        temperature: It divides both models' logits last. The result is not multiplied by its square.

    Returns:
        `(divergence, entropy)`, each `[...]` in float32. The entropy is the student's, and has no gradient.
    """
    op = "linear_divergence"
    hidden, weight = as_autocast_would(hidden, weight)
    teacher_hidden, teacher_weight = as_autocast_would(_constant(teacher_hidden), _constant(teacher_weight))
    tensors = {
        "hidden": hidden,
        "weight": weight,
        "bias": bias,
        "teacher_hidden": teacher_hidden,
        "teacher_weight": teacher_weight,
        "teacher_bias": _constant(teacher_bias),
        "labels": labels,
    }
    call = Call(op, TENSORS, **tensors)
    if not 0 <= (beta := check.number(op, "beta", beta)) <= 1:
        raise ValueError(f"{op}: beta must be from 0 to 1, got {beta}")
    share = share_of(op, process_group, weight)
    call.sizes["V"] *= share.ranks
    results = call.choose(linear_divergence_forward)(
        hidden,
        weight,
        bias,
        teacher_hidden,
        teacher_weight,
        tensors["teacher_bias"],
        labels,
        beta,
        check.integer(op, "ignore_index", ignore_index),
        check.count(op, "chunk_size", chunk_size),
        head.factor(op, "logit_scale", logit_scale),
        head.cap(op, "softcap", softcap),
        head.factor(op, "teacher_logit_scale", teacher_logit_scale),
        head.cap(op, "teacher_softcap", teacher_softcap),
        head.factor(op, "temperature", temperature),
        *share,
    )
    return results[0], results[1]
