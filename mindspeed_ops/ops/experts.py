"""The experts of a few tokens, for decoding. None has a gradient: a backward through its result raises."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator
from .._samples import Samples
from ..reference import experts as reference
from ._any_type import ANY_TYPE


def _sample(s: Samples, *names: str) -> dict[str, Any]:
    """Two tokens of width 300, each with three of five experts of width 36."""
    shapes = {
        "hidden": (2, 300),
        "w13": (5, 72, 300),
        "act": (2, 3, 36),
        "w2": (5, 300, 36),
        "expert_out": (2, 3, 300),
        "weights": (2, 3),
    }
    return {
        name: s.indices([4, 0, 2], [1, -1, 4]) if name == "expert_ids" else s.floats(*shapes[name], grad=False)
        for name in names
    }


def _limit(width: int) -> str | None:
    return None if width < 2**30 else "the kernels take rows of fewer than 2**30 elements"


def _beside(x: Tensor, matrices: Tensor) -> Tensor:
    """x in a type that the kernel takes beside these matrices, which are too large to convert."""
    return x if matrices.dtype in (x.dtype, torch.float32) else x.float()


def _routing(x: Tensor, weights: Tensor) -> Tensor:
    return weights if weights.dtype == x.dtype else weights.float()


@operator(reference.moe_w13, ("moe_w13",), lambda s: _sample(s, "hidden", "w13", "expert_ids"))
def moe_w13(hidden: Tensor, w13: Tensor, expert_ids: Tensor) -> Tensor:
    """Returns `w13[expert_ids[t, k]] @ hidden[t]` as `[T, K, 2I]`, in the type of hidden. An id of -1 gives zeros."""
    op = "moe_w13"
    check.tensor(op, "hidden", hidden, dims="T,H")
    check.tensor(op, "w13", w13, beside=hidden, dims="E,2I,H")
    check.tensor(op, "expert_ids", expert_ids, beside=hidden, dims="T,K", dtypes=check.INDEX_TYPES)
    check.tensor(op, "hidden", hidden, shape=[expert_ids.shape[0], w13.shape[2]])
    if not has_kernel(op, hidden, w13, limit=_limit(w13.shape[2])):
        return reference.moe_w13(hidden, w13, expert_ids)
    y: Tensor = torch.ops.mindspeed_ops.moe_w13(_beside(hidden, w13), w13, expert_ids)
    return y.to(hidden.dtype)


@operator(reference.moe_w2_reduce, ("moe_w2_reduce",), lambda s: _sample(s, "act", "w2", "expert_ids", "weights"))
def moe_w2_reduce(act: Tensor, w2: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """Returns the sum over k of `weights[t, k] * w2[expert_ids[t, k]] @ act[t, k]` as `[T, H]`, in the type of act.

    An id of -1 adds nothing, whatever its weight and its row of act hold.
    """
    op = "moe_w2_reduce"
    check.tensor(op, "act", act, dims="T,K,I")
    check.tensor(op, "w2", w2, beside=act, dims="E,H,I")
    check.tensor(op, "act", act, shape=[*act.shape[:2], w2.shape[2]])
    check.tensor(op, "expert_ids", expert_ids, beside=act, shape=act.shape[:2], dtypes=check.INDEX_TYPES)
    check.tensor(op, "weights", weights, beside=act, shape=act.shape[:2])
    if not has_kernel(op, act, w2, weights, limit=_limit(w2.shape[2])):
        return reference.moe_w2_reduce(act, w2, expert_ids, weights)
    x = _beside(act, w2)
    y: Tensor = torch.ops.mindspeed_ops.moe_w2_reduce(x, w2, expert_ids, _routing(x, weights))
    return y.to(act.dtype)


@operator(reference.moe_weight_gather, ("moe_weight_gather",), lambda s: _sample(s, "w13", "w2", "expert_ids"))
def moe_weight_gather(w13: Tensor, w2: Tensor, expert_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `(w13[expert_ids], w2[expert_ids])`, for any types and any shape of ids. An id of -1 gives zeros."""
    op = "moe_weight_gather"
    check.tensor(op, "w13", w13, dims="E,2I,H", dtypes=ANY_TYPE)
    check.tensor(op, "w2", w2, beside=w13, dims="E,H,I", dtypes=ANY_TYPE)
    check.tensor(op, "w2", w2, shape=[w13.shape[0], *w2.shape[1:]], dtypes=ANY_TYPE)
    check.tensor(op, "expert_ids", expert_ids, beside=w13, dtypes=check.INDEX_TYPES)
    if not has_kernel(op, w13, w2):
        return reference.moe_weight_gather(w13, w2, expert_ids)
    first, second = torch.ops.mindspeed_ops.moe_weight_gather(w13, w2, expert_ids)
    return first, second


@operator(reference.moe_exact_reduce, ("moe_exact_reduce",), lambda s: _sample(s, "expert_out", "weights"))
def moe_exact_reduce(expert_out: Tensor, weights: Tensor) -> Tensor:
    """Returns the sum over k of `weights[t, k] * expert_out[t, k]` as `[T, H]`, in the type of expert_out.

    The products are rounded to float32 and added in the order of k, and the sum is rounded once.
    """
    op = "moe_exact_reduce"
    check.tensor(op, "expert_out", expert_out, dims="T,K,H")
    check.tensor(op, "weights", weights, beside=expert_out, shape=expert_out.shape[:2])
    if not has_kernel(op, expert_out, weights, limit=_limit(expert_out.shape[2])):
        return reference.moe_exact_reduce(expert_out, weights)
    y: Tensor = torch.ops.mindspeed_ops.moe_exact_reduce(expert_out, _routing(expert_out, weights))
    return y
