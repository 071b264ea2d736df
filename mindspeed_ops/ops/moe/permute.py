"""Sorting the tokens of a mixture of experts by expert, and back. A slot is one of a token's K choices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.indices import blocks_at, refuse, within
from ..._core.operators import operator
from ..._core.precision import beside, wide
from ..._core.samples import Samples
from ..._core.tensors import Tensors, floats, indices

PERMUTE = Tensors(
    {"tokens": floats("T,H"), "dpermuted": floats("rows,H"), "indices sources": indices("T,K")},
    kernels=("moe_permute_forward", "moe_permute_backward"),
)
UNPERMUTE = Tensors(
    {
        "permuted_tokens": floats("rows,H"),
        "sorted_indices": indices("T,K"),
        "probs": floats("T,K"),
        "dy": floats("T,H"),
    },
    kernels=("moe_unpermute_forward", "moe_unpermute_backward"),
)
# Callers pass the slots as one list.
LISTED = Tensors(UNPERMUTE.rules | {"sorted_indices": indices("slots")})


# Ids lie below this, as they must for CANN's operator.
ID_END = 2**24 - 1


def _kept_rows(slots: int, num_out_tokens: int | None) -> int:
    if num_out_tokens is None or num_out_tokens == 0:
        return slots
    return min(num_out_tokens, slots) if num_out_tokens > 0 else max(slots + num_out_tokens, 0)


def moe_permute_forward(
    tokens: Tensor, indices: Tensor, kept_rows: int, num_experts: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if num_experts is None:
        refuse(indices >= ID_END, indices, f"npu_moe_token_permute: indices must be below {ID_END}")
    ids, experts = indices.flatten().long(), ID_END if num_experts is None else num_experts
    keys = torch.where(within(ids, experts), ids, experts)
    sorted_keys, order = keys.sort(stable=True)
    token_of_row = torch.where(sorted_keys < experts, order // max(indices.shape[1], 1), -1)
    # The tokens are widened, so that the backward adds a token's rows in float32.
    permuted, rows = blocks_at(wide(tokens), token_of_row[:kept_rows]).to(tokens.dtype), order.argsort().int()
    counts = rows[:0] if num_experts is None else rows.new_zeros(experts + 1).index_add(0, keys, torch.ones_like(rows))
    return permuted, rows, torch.where(keys < experts, rows, -1 - rows), counts[:-1]


def moe_unpermute_forward(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    count = permuted_tokens.shape[0]
    if sorted_indices.is_cpu and not torch.compiler.is_compiling():
        end = max(count, sorted_indices.numel())
        expectation = f"npu_moe_token_unpermute: sorted_indices must be rows below {end}"
        refuse(~within(sorted_indices, end), sorted_indices, expectation)
    if probs is None:
        return blocks_at(permuted_tokens, sorted_indices[:, 0])
    weights = torch.where(within(sorted_indices, count), wide(probs), 0)
    return (blocks_at(permuted_tokens, sorted_indices) * weights[..., None]).sum(1).to(permuted_tokens.dtype)


def _permute_call(op: str, tokens: Tensor, ids: Tensor, num_experts: int) -> tuple[Call, Tensor]:
    """Also returns the ids as `[T, K]`."""
    ids = ids[:, None] if check.rank(op, "indices", ids, ("T,K", "T")) == 1 else ids
    call = Call(op, PERMUTE, tokens=tokens, indices=ids)
    call.sizes["num_experts"] = num_experts
    return call, ids


def _permute_sample(s: Samples) -> dict[str, Any]:
    return {"tokens": s.floats(40, 900), "indices": s.indices(*[[t % 7, t * t % 5 - 1, 8] for t in range(40)])}


@operator(PERMUTE.kernels, lambda s: _permute_sample(s) | {"num_out_tokens": 115})
def npu_moe_token_permute(
    tokens: Tensor, indices: Tensor, num_out_tokens: int | None = None, padded_mode: bool = False
) -> tuple[Tensor, Tensor]:
    """Copies each token once for each of its experts, and sorts the copies by expert. The sort is stable.

    Args:
        tokens: `[T, H]`.
        indices: Each token's experts, `[T, K]` or `[T]`. A negative id sorts last, and gives a row of zeros that passes
            no gradient.
        num_out_tokens: How many rows to keep. 0 or `None` keeps all, and `-n` drops the last `n`.
        padded_mode: Must be false, as in CANN.

    Returns:
        The rows, and `sorted_indices`. That is int32 `[T * K]`, and its entry `t * K + k` is the row of token `t`'s
        choice `k`. It keeps its length when rows are dropped.
    """
    op = "npu_moe_token_permute"
    call, ids = _permute_call(op, tokens, indices, 0)
    check.unsupported(op, {"padded_mode": padded_mode}, {"padded_mode": False})
    wanted = None if num_out_tokens is None else check.integer(op, "num_out_tokens", num_out_tokens)
    permuted, rows, _, _ = call.choose(moe_permute_forward)(tokens, ids, _kept_rows(ids.numel(), wanted), None)
    return permuted, rows.flatten()


@operator(PERMUTE.kernels, lambda s: _permute_sample(s) | {"num_experts": 6})
def moe_permute(tokens: Tensor, indices: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Does what `npu_moe_token_permute` does, and also counts the rows of each expert.

    Args:
        tokens: `[T, H]`.
        indices: Each token's experts, `[T, K]` or `[T]`. An id outside `[0, num_experts)`, such as that of another
            rank's expert, sorts last, gives a row of zeros and is not counted.
        num_experts: The number of local experts.

    Returns:
        `(rows, sorted_indices, counts)`. `counts` is int32 `[num_experts]`, as `grouped_matmul` and `npu_gmm_v2` take
        it.
    """
    op = "moe_permute"
    experts = check.count(op, "num_experts", num_experts)
    call, ids = _permute_call(op, tokens, indices, experts)
    permuted, rows, _, counts = call.choose(moe_permute_forward)(tokens, ids, ids.numel(), experts)
    return permuted, rows.flatten(), counts


def _check_restore_shape(op: str, shape: object, tokens: int, width: int) -> None:
    if not isinstance(shape, (list, tuple)):
        raise TypeError(f"{op}: restore_shape must be a sequence of sizes, got {type(shape).__name__}")
    sizes = [check.integer(op, "each of restore_shape", size) for size in shape]
    if any(size < 0 for size in sizes) or math.prod(sizes) != tokens * width:
        raise ValueError(f"{op}: restore_shape must hold a result of {[tokens, width]}, got {sizes}")


def _unpermute_sample(s: Samples) -> dict[str, Any]:
    rows = s.indices(*[slot * 7 % 120 for slot in range(120)])
    return {"permuted_tokens": s.floats(115, 900), "sorted_indices": rows, "probs": s.floats(40, 3)}


@operator(UNPERMUTE.kernels, _unpermute_sample)
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """Returns the experts' outputs to their tokens, and sums them with the router's weights.

    Args:
        permuted_tokens: The experts' outputs, `[rows, H]`.
        sorted_indices: The permute's result, `[T * K]`. A choice whose row was dropped adds nothing, whatever its
            weight.
        probs: The weights, `[T, K]`. Without them, `K` is 1.
        padded_mode: Must be false, as in CANN.
        restore_shape: A shape in which to view the result.

    Returns:
        `sum(probs[t, k] * permuted_tokens[sorted_indices[t * K + k]] for k)`, as `[T, H]`.
    """
    op = "npu_moe_token_unpermute"
    call = Call(op, LISTED, permuted_tokens=permuted_tokens, sorted_indices=sorted_indices, probs=probs)
    check.unsupported(op, {"padded_mode": padded_mode}, {"padded_mode": False})
    slots, width = call.sizes["slots"], call.sizes["H"]
    tokens, k = (slots, 1) if probs is None else probs.shape
    if tokens * k != slots:
        raise ValueError(f"{op}: probs must have an entry for each of the {slots} sorted_indices, got {[tokens, k]}")
    if restore_shape is not None:
        _check_restore_shape(op, restore_shape, tokens, width)
    weights = None if probs is None else beside(permuted_tokens, probs)[0]
    y = call.choose(moe_unpermute_forward)(permuted_tokens, sorted_indices.view(tokens, k), weights)
    return y if restore_shape is None else y.view(restore_shape)
