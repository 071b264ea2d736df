"""A family's table of tensors: the one place that states their shapes and types.

The Python functions check a call against it, in the caller's terms. The binding gets the same table at import, and
checks the kernels' arguments, which may come straight from `torch.ops`.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .layouts import Layout, Sizes

CUBE_TYPES = (torch.bfloat16, torch.float16)
VECTOR_TYPES = (*CUBE_TYPES, torch.float32)
FLOAT_TYPES = (*VECTOR_TYPES, torch.float64)
INDEX_TYPES = (torch.int32, torch.int64)


def type_names(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dict.fromkeys(dtypes))


@dataclass(frozen=True)
class Rule:
    layout: Layout
    # What a caller may pass, and of those what the kernels take. The others run the reference. Empty means any.
    types: tuple[torch.dtype, ...]
    kernel_types: tuple[torch.dtype, ...]
    # An earlier tensor whose type this one must have, or else float32 if that is allowed.
    like: str | None = None
    or_float32: bool = False
    # The same, where a mismatch only runs the reference.
    kernel_like: str | None = None
    # The named sizes that may not be zero.
    above_zero: tuple[str, ...] = ()
    packs: bool = False


def floats(layout: str, types: tuple[torch.dtype, ...] = FLOAT_TYPES, **options: Any) -> Rule:
    return Rule(Layout(layout), types, tuple(dtype for dtype in types if dtype in VECTOR_TYPES), **options)


def factors(layout: str, **options: Any) -> Rule:
    """Floats that the cube multiplies."""
    return Rule(Layout(layout), FLOAT_TYPES, CUBE_TYPES, **options)


def indices(layout: str) -> Rule:
    return Rule(Layout(layout), INDEX_TYPES, INDEX_TYPES)


def any_type(layout: str, **options: Any) -> Rule:
    """For a kernel that only moves bytes."""
    return Rule(Layout(layout), (), (), **options)


# It gives the N sequences that it packs into B = 1 row of T tokens. Without it, N is B.
CU_SEQLENS = Rule(Layout("N+1"), INDEX_TYPES, INDEX_TYPES, packs=True)


class Tensors:
    def __init__(self, rules: dict[str, Rule], kernels: Sequence[str] = (), rows: Sequence[str] | None = None) -> None:
        """A key of `rules` names one tensor, or several with spaces between. Sizes are taken in their order.

        `kernels` are the binding's, which the table governs. They take DTensors if `rows` is given, and work on the
        shards of those sizes without communication.
        """
        self.rules = {name: rule for names, rule in rules.items() for name in names.split()}
        self.kernels = tuple(kernels)
        self.rows = rows
        TABLES.update(dict.fromkeys(kernels, self))

    def check(self, op: str, tensors: dict[str, Any], optional: Collection[str]) -> tuple[Sizes, str | None]:
        """Returns the named sizes, and why no kernel takes these types, if none does."""
        sizes: Sizes = {}
        limit = device = None
        for name, value in tensors.items():
            rule = self.rules[name]
            if value is None and name in optional:
                if rule.packs:
                    sizes["N"] = sizes["B"]
                continue
            if not isinstance(value, Tensor):
                raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")
            if value.dtype not in rule.kernel_types or rule.like or rule.kernel_like:
                limit = _check_type(op, name, rule, tensors) or limit
            if device is None:
                device = value.device
            elif value.device != device:
                raise ValueError(f"{op}: {name} must be on {device} like the first argument, got {value.device}")
            _check_shape(op, name, rule, value.shape, sizes)
        return sizes, limit


# By kernel.
TABLES: dict[str, Tensors] = {}


def _check_type(op: str, name: str, rule: Rule, tensors: dict[str, Any]) -> str | None:
    dtype = tensors[name].dtype
    allowed = (tensors[rule.like].dtype, *[torch.float32] * rule.or_float32) if rule.like else rule.types
    if allowed and dtype not in allowed:
        raise TypeError(f"{op}: {name} must be {type_names(allowed)}, got {type_names([dtype])}")
    if dtype == torch.float64:
        return "the kernels take bfloat16, float16 and float32, and this call has float64"
    if rule.kernel_types and dtype not in rule.kernel_types:
        return "the kernels on the cube take bfloat16 and float16, and this call has float32"
    if rule.kernel_like and dtype != tensors[rule.kernel_like].dtype:
        return f"the kernels take {name} in the type of {rule.kernel_like}"
    return None


def _is_traced(size: int) -> bool:
    return torch.compiler.is_compiling() or isinstance(size, torch.SymInt)


def _check_shape(op: str, name: str, rule: Rule, shape: Sequence[int], sizes: Sizes) -> None:
    if rule.packs:
        return _count_sequences(op, shape, sizes)
    # A graph may make offsets from a tensor's contents, and cannot branch on their length. The binding has it asserted.
    if rule.layout.text == "N+1" and len(shape) == 1 and _is_traced(shape[0]):
        sizes.setdefault("N", shape[0] - 1)
        return
    known = len(sizes)
    if not rule.layout.match(shape, sizes):
        earlier = dict(list(sizes.items())[:known])
        is_transposed = len(shape) == 2 and rule.layout.match(shape[::-1], dict(earlier))
        hint = "; transpose it" if is_transposed else ""
        raise ValueError(f"{op}: {name} must have shape {rule.layout.describe(earlier)}, got {list(shape)}{hint}")
    for size in rule.above_zero:
        if sizes[size] < 1:
            raise ValueError(f"{op}: {name} must have {' and '.join(rule.above_zero)} above zero, got {list(shape)}")


def _count_sequences(op: str, shape: Sequence[int], sizes: Sizes) -> None:
    """What cu_seqlens holds is checked later, and only where that needs no wait for a device."""
    if len(shape) != 1:
        raise ValueError(f"{op}: cu_seqlens must have shape [N+1], got {list(shape)}")
    if sizes["B"] != 1:
        raise ValueError(f"{op}: with cu_seqlens, the batch must be 1, got {sizes['B']}")
    # A graph may make cu_seqlens from a tensor's contents, and then cannot branch on its length. So N stays unknown
    # here, and the binding has the graph assert it.
    if _is_traced(shape[0]):
        return
    if shape[0] < (2 if sizes["T"] > 0 else 1):
        raise ValueError(f"{op}: cu_seqlens must run from 0 to the token count, got {shape[0]} entries")
    sizes["N"] = shape[0] - 1
