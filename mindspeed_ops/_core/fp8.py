"""What the FP8 operators share: the format, their operands' types, and the shapes of the scales."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .indices import ceil_div
from .layouts import Layout
from .samples import Samples
from .tensors import Rule, type_names

BLOCK = 128
FP8 = torch.float8_e4m3fn
SCALE_TYPES = (torch.float32, torch.int32)


def extend(x: Tensor, dim: int, count: int, value: float = 0) -> Tensor:
    """`F.pad` at the end of one dimension. In torch 2.7 that refuses to add nothing to an empty tensor."""
    shape = list(x.shape)
    shape[dim] = count
    return torch.cat([x, x.new_full(shape, value)], dim)


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """The least power of two that is no smaller than `abs(x)`, in float32."""
    magnitude = x.abs().float()
    return torch.maximum(((magnitude.view(torch.int32) + (2**23 - 1)) >> 23 << 23).view(torch.float32), magnitude)


def decode(values: Tensor) -> Tensor:
    """It works on the bits, since an A2 has no cast for this type."""
    codes = values.view(torch.uint8).to(torch.int16)
    sizes = codes & 0x7F
    numbers = ((codes & 0x80) << 8 | sizes << 7).view(torch.float16).float() * 256
    return numbers.masked_fill(sizes == 0x7F, torch.nan)


def fp8_bytes(layout: str) -> Rule:
    return Rule(Layout(layout), (torch.uint8,), (torch.uint8,))


def fp8_scales(layout: str) -> Rule:
    """A table cannot round up, so `check_scales` has the last word on the shape."""
    return Rule(Layout(layout), SCALE_TYPES, SCALE_TYPES)


def as_bytes(op: str, name: str, values: Any) -> Tensor:
    """On an A2, torch_npu can do little with an FP8 tensor but view it."""
    if not isinstance(values, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, got {type(values).__name__}")
    if values.dtype not in (FP8, torch.uint8):
        raise TypeError(f"{op}: {name} must be float8_e4m3fn or uint8, got {type_names([values.dtype])}")
    return values.view(torch.uint8) if values.dtype == FP8 else values


def unpair(op: str, name: str, pair: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"{op}: {name} must be a pair of FP8 values and their scales, got {type(pair).__name__}")
    return as_bytes(op, name, pair[0]), pair[1]


def depth_per_word(scales: Tensor) -> int:
    return 4 * BLOCK if scales.dtype == torch.int32 else BLOCK


def rows_per_scale(op: str, recipe: Sequence[int] | None, sfb: Tensor) -> int:
    """Those of b. Each row of a has its own."""
    if recipe is None:
        return 1 if sfb.dtype == torch.int32 else BLOCK
    if not isinstance(recipe, (tuple, list)) or not any(list(recipe) == [1, rows, BLOCK] for rows in (BLOCK, 1)):
        raise ValueError(f"{op}: recipe must be (1, 128, 128) or (1, 1, 128), got {recipe!r}")
    if sfb.dtype == torch.int32 and recipe[1] != 1:
        raise ValueError(f"{op}: int32 scales are one for each row, so recipe must be (1, 1, 128), got {recipe!r}")
    return 1 if recipe[1] == 1 else BLOCK


def check_scales(op: str, name: str, scales: Tensor, rows: int, words: int, transposed: bool = False) -> None:
    expected = [*scales.shape[:-2], *([words, rows] if transposed else [rows, words])]
    if list(scales.shape) != expected:
        raise ValueError(f"{op}: {name} must have shape {expected} for this recipe, got {list(scales.shape)}")


def sample_values(s: Samples, *shape: int) -> Tensor:
    return s.floats(*shape, dtype=torch.uint8, grad=False, through=lambda x: x.to(FP8).view(torch.uint8))


def sample_scales(s: Samples, *shape: int) -> Tensor:
    return s.floats(*shape, dtype=torch.float32, grad=False, through=lambda x: x.abs() + 0.5)


def sample_pair(s: Samples, *shape: int, tile: tuple[int, int] = (1, BLOCK)) -> tuple[Tensor, Tensor]:
    return sample_values(s, *shape), sample_scales(s, *shape[:-2], *map(ceil_div, shape[-2:], tile))
