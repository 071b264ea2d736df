"""Hands each family's table to the binding, and takes the kernels' limits back."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.utils.checkpoint import SAC_IGNORED_OPS

from .._bootstrap import runtime
from .layouts import Formula
from .tensors import TABLES, Tensors

Limit = tuple[Formula, int, int]


def _for_the_binding(table: Tensors) -> tuple[list[str], list[tuple[object, ...]]]:
    """The named sizes, and a row of csrc/rules.h for each tensor."""
    layouts = ",".join(rule.layout.text for rule in table.rules.values())
    names = list(dict.fromkeys(re.findall(r"[A-Za-z]\w*", layouts)))

    def encode(dims: list[Formula]) -> list[list[list[int]]]:
        return [[[f if isinstance(f, int) else ~names.index(f) for f in term] for term in dim.terms] for dim in dims]

    return names, [
        (
            name,
            rule.layout.text,
            encode(rule.layout.head),
            encode(rule.layout.tail) if rule.layout.is_free else None,
            [str(dtype).removeprefix("torch.") for dtype in rule.kernel_types],
            rule.like or rule.kernel_like,
            rule.or_float32,
            rule.packs,
        )
        for name, rule in table.rules.items()
    ]


def overload_of(kernel: str) -> Any:
    return getattr(torch.ops.mindspeed_ops, kernel).default


def declare(kernel: str) -> list[Limit]:
    """Puts a kernel into `torch.ops`. Returns its limits, or none if this wheel does not have it."""
    if runtime.extension is None or kernel not in runtime.operators:
        return []
    limits = runtime.extension.declare(kernel, *_for_the_binding(TABLES[kernel]))
    if (overload := overload_of(kernel))._schema.is_mutable:
        # Selective checkpointing would replay the result that it saved, and skip the write.
        SAC_IGNORED_OPS.add(overload)
    return [(Formula(size), least, most) for size, least, most in limits]
