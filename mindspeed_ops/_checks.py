"""Argument checks in the caller's terms. They run before the choice between kernel and reference."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDEX_TYPES = (torch.int32, torch.int64)


def _names(dtypes: Sequence[torch.dtype]) -> str:
    return " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)


def tensor(
    op: str,
    name: str,
    value: object,
    *,
    beside: Tensor | None = None,
    shape: Sequence[int] | None = None,
    dims: str | None = None,
    dtypes: Sequence[torch.dtype] = FLOAT_TYPES,
) -> None:
    """`beside` is a tensor on the right device. `dims` is a layout such as "B,T,D", or "...,D" for any rank from 1."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{op}: {name} must be {_names(dtypes)}, got {_names([value.dtype])}")
    if beside is not None and value.device != beside.device:
        raise ValueError(f"{op}: {name} must be on {beside.device} like the first argument, got {value.device}")
    if shape is not None and tuple(value.shape) != tuple(shape):
        raise ValueError(f"{op}: {name} must have shape {list(shape)}, got {list(value.shape)}")
    if dims is not None and (value.dim() < 1 if dims.startswith("...") else value.dim() != dims.count(",") + 1):
        raise ValueError(f"{op}: {name} must have shape [{dims}], got {list(value.shape)}")


def optional(op: str, name: str, value: object, *, beside: Tensor, shape: Sequence[int]) -> None:
    if value is not None:
        tensor(op, name, value, beside=beside, shape=shape)


def one_of(op: str, name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{op}: {name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def epsilon(op: str, name: str, value: object) -> None:
    if not isinstance(value, int | float):
        raise TypeError(f"{op}: {name} must be a number, got {type(value).__name__}")
    if not value >= 0:
        raise ValueError(f"{op}: {name} must be zero or more, got {value}")


def sequence_count(op: str, x: Tensor, cu_seqlens: Tensor | None) -> int:
    """For x of [B, T, ...]. What cu_seqlens holds is checked later, and only where that needs no wait for a device."""
    if cu_seqlens is None:
        return x.shape[0]
    tensor(op, "cu_seqlens", cu_seqlens, beside=x, dims="N+1", dtypes=INDEX_TYPES)
    if x.shape[0] != 1:
        raise ValueError(f"{op}: with cu_seqlens, the batch must be 1, got shape {list(x.shape)}")
    if cu_seqlens.shape[0] < (2 if x.shape[1] > 0 else 1):
        raise ValueError(f"{op}: cu_seqlens must run from 0 to the token count, got {cu_seqlens.shape[0]} entries")
    return cu_seqlens.shape[0] - 1
