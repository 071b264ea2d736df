from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor
from torch.nn import functional

from mindspeed_ops import moe_exact_reduce, moe_w2_reduce, moe_w13, moe_weight_gather


@dataclass(frozen=True)
class Model:
    hidden: int
    width: int
    top: int


QWEN, DEEPSEEK = Model(2048, 512, 10), Model(7168, 2048, 8)


def ids_for(model: Model, tokens: int) -> Tensor:
    """Among hundreds of experts a few tokens seldom share one. Only those that are used exist here."""
    return torch.randperm(tokens * model.top).view(tokens, model.top).int()


def w13_shapes(model: Model, tokens: int) -> list[tuple[int, ...]]:
    return [(tokens, model.hidden), (tokens * model.top, 2 * model.width, model.hidden)]


def w2_shapes(model: Model, tokens: int) -> list[tuple[int, ...]]:
    return [(tokens, model.top, model.width), (tokens * model.top, model.hidden, model.width), (tokens, model.top)]


def gather_shapes(model: Model, tokens: int) -> list[tuple[int, ...]]:
    return [w13_shapes(model, tokens)[1], w2_shapes(model, tokens)[1]]


def reduce_shapes(model: Model, tokens: int) -> list[tuple[int, ...]]:
    return [(tokens, model.top, model.hidden), (tokens, model.top)]


def w13(hidden: Tensor, matrices: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    return (moe_w13(hidden, matrices, ids),)


def batched(x: Tensor, matrices: Tensor, ids: Tensor) -> Tensor:
    """As transformers' `batched_mm` experts compute it: a gather and a batched product, with no wait for a device."""
    return torch.bmm(matrices[ids.flatten()], x.flatten(0, 1)[..., None]).view(*ids.shape, -1)


def looped(x: Tensor, matrices: Tensor, ids: Tensor) -> Tensor:
    """The quickest way on a CPU. On a device it would wait for the ids, and launch once for each."""
    rows = [functional.linear(row, matrices[e]) for row, e in zip(x.flatten(0, 1), ids.flatten().tolist(), strict=True)]
    return torch.stack(rows).view(*ids.shape, -1)


def w2_reduce(act: Tensor, matrices: Tensor, weights: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    return (moe_w2_reduce(act, matrices, ids, weights),)


def eager_gather(first: Tensor, second: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
    return tuple(matrices.index_select(0, ids.flatten()).unflatten(0, ids.shape) for matrices in (first, second))


def exact_reduce(expert_out: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    return (moe_exact_reduce(expert_out, weights),)


def eager_reduce(expert_out: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    return ((expert_out * weights.float()[..., None]).sum(1).to(expert_out.dtype),)


def estimates(model: Model, tokens: int, goal: float) -> list[Estimate]:
    pairs, expert = tokens * model.top, model.hidden * model.width
    label = f"{tokens}x{model.top}x{model.width}x{model.hidden}"
    return [
        Estimate(
            "moe w13",
            label,
            w13,
            lambda: [*ones(*w13_shapes(model, tokens), grad=False), ids_for(model, tokens)],
            Work(2 * (pairs * 2 * (expert + model.width) + tokens * model.hidden), goal),
        ),
        Estimate(
            "moe w2 reduce",
            label,
            w2_reduce,
            lambda: [*ones(*w2_shapes(model, tokens), grad=False), ids_for(model, tokens)],
            Work(2 * (pairs * (expert + model.width) + tokens * model.hidden), goal),
        ),
    ]


def reduce_estimate(model: Model, tokens: int) -> Estimate:
    shapes = reduce_shapes(model, tokens)
    work = Work(2 * tokens * (model.top + 1) * model.hidden, 0.85)
    return Estimate(
        "moe exact reduce", "x".join(map(str, shapes[0])), exact_reduce, lambda: ones(*shapes, grad=False), work
    )


def product_cases(product: Callable[[Tensor, Tensor, Tensor], Tensor], suffix: str = "") -> list[Case]:
    def eager_w13(hidden: Tensor, matrices: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        return (product(hidden[:, None].expand(*ids.shape, -1), matrices, ids),)

    def eager_w2_reduce(act: Tensor, matrices: Tensor, weights: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        return eager_reduce(product(act, matrices, ids), weights)

    compiles = product is batched
    return [
        Case(f"moe w13{suffix}", w13, eager_w13, inputs_of(w13_shapes), 2, compiles, grows=compiles),
        Case(f"moe w2 reduce{suffix}", w2_reduce, eager_w2_reduce, inputs_of(w2_shapes), 2, compiles, grows=compiles),
    ]


def inputs_of(shapes: Callable[[Model, int], list[tuple[int, ...]]]) -> Callable[[int], list[Tensor]]:
    return lambda tokens: [*floats(*shapes(QWEN, tokens), grad=False), ids_for(QWEN, tokens)]


CASES = [
    *product_cases(batched),
    *product_cases(looped, ", against a loop"),
    Case("moe weight gather", moe_weight_gather, eager_gather, inputs_of(gather_shapes), rows=1),
    Case(
        "moe exact reduce", exact_reduce, eager_reduce, lambda rows: floats(*reduce_shapes(QWEN, rows), grad=False), 256
    ),
]
ESTIMATES = [
    *estimates(QWEN, 1, 0.66),
    *estimates(QWEN, 4, 0.85),
    *estimates(DEEPSEEK, 1, 0.90),
    Estimate(
        "moe weight gather",
        "1x10x512x2048",
        moe_weight_gather,
        lambda: [*ones(*gather_shapes(QWEN, 1), grad=False), ids_for(QWEN, 1)],
        Work(2 * 2 * QWEN.top * 3 * QWEN.hidden * QWEN.width, 0.85),
    ),
    reduce_estimate(QWEN, 4096),
    reduce_estimate(DEEPSEEK, 1024),
]
