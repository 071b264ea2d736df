"""Casts to FP8 with a scale for each tile, and back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.fp8 import (
    BLOCK,
    FP8,
    as_bytes,
    ceil_to_ue8m0,
    decode,
    depth_per_word,
    extend,
    fp8_bytes,
    fp8_scales,
    sample_pair,
)
from ..._core.indices import ceil_div
from ..._core.operators import operator
from ..._core.samples import Samples
from ..._core.tensors import FLOAT_TYPES, Tensors, floats

CAST = Tensors({"x": floats("M,K")}, kernels=["fp8_cast"])
DEQUANTIZE = Tensors(
    {"values": fp8_bytes("...,M,K"), "scales": fp8_scales("...,Ms,Ks")}, kernels=["dequantize_fp8_kernel"]
)


def _encode(x: Tensor) -> Tensor:
    magnitude = x.abs()
    # As float32 stores it. The subnormals have the spacing of the least normal exponent.
    exponent = (magnitude.view(torch.int32) >> 23).clamp(min=121)
    steps = (magnitude * ((257 - exponent) << 23).view(torch.float32)).round().int()
    return ((exponent - 121) * 8 + steps + 128 * x.signbit()).to(torch.uint8)


def fp8_cast(x: Tensor, tile_rows: int, tile_cols: int, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """Gives the values as bytes. A tile with no columns is a whole row."""
    (rows, cols), tile_cols = x.shape, tile_cols or max(x.shape[1], 1)
    down, across = ceil_div(rows, tile_rows), ceil_div(cols, tile_cols)
    padded = extend(extend(x.detach().float(), 0, down * tile_rows - rows), 1, across * tile_cols - cols)
    tiles = padded.reshape(down, tile_rows, across, tile_cols)
    largest = tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-4)
    # Some devices would multiply by the inverse of a Python number.
    scales = largest / torch.full_like(largest, 448)
    scales = ceil_to_ue8m0(scales) if use_ue8m0 else scales
    values = _encode(tiles * scales.reciprocal()).reshape(padded.shape)[:rows, :cols].contiguous()
    return values, scales.reshape(down, across)


def _unpack(words: Tensor) -> Tensor:
    exponents = torch.stack([words >> shift & 0xFF for shift in (0, 8, 16, 24)], -1).flatten(-2)
    return (exponents << 23).clamp(min=2**22).view(torch.float32)


def dequantize_fp8_kernel(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    rows, cols = values.shape[-2:]
    scales = _unpack(scales) if scales.dtype == torch.int32 else scales
    if scales.shape[-2] != rows:
        scales = scales.repeat_interleave(BLOCK, -2)[..., :rows, :]
    wider = torch.promote_types(dtype, torch.float32)
    return (decode(values).to(wider) * scales.repeat_interleave(BLOCK, -1)[..., :cols]).to(dtype).contiguous()


def _cast(op: str, x: Tensor, tile_rows: int, tile_cols: int, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    values, scales = Call(op, CAST, x=x).choose(fp8_cast)(x, tile_rows, tile_cols, bool(use_ue8m0))
    return values.view(FP8), scales


def _cast_sample(rows: int, use_ue8m0: bool) -> Callable[[Samples], dict[str, Any]]:
    return lambda s: {"x": s.floats(rows, 150, grad=False), "use_ue8m0": use_ue8m0}


@operator(CAST.kernels, _cast_sample(21, False))
def per_token_cast_to_fp8(x: Tensor, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """Quantises a matrix to FP8, with one scale for each 1x128 tile. The last tile may be partial.

    A tile's scale is `max(amax, 1e-4) / 448`, and its values are `x * (1 / scale)`, rounded to nearest even.

    Args:
        x: The matrix, `[M, K]`.
        use_ue8m0: Whether to round each scale up to a power of two.

    Returns:
        `(values, scales)`, in float8_e4m3fn and float32.
    """
    return _cast("per_token_cast_to_fp8", x, 1, BLOCK, use_ue8m0)


@operator(CAST.kernels, _cast_sample(140, True))
def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """Quantises as `per_token_cast_to_fp8` does, with one scale for each 128x128 tile."""
    return _cast("per_block_cast_to_fp8", x, BLOCK, BLOCK, use_ue8m0)


@operator(CAST.kernels, _cast_sample(128, False))
def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """Quantises as `per_token_cast_to_fp8` does, with one scale for each 128x1 tile."""
    return _cast("per_channel_cast_to_fp8", x, BLOCK, 1, use_ue8m0)


@operator(
    CAST.kernels,
    lambda s: {"x": s.floats(3, 5, 60, grad=False), "dims": (1,), "use_ue8m0": False},
)
def per_custom_dims_cast_to_fp8(x: Tensor, dims: Sequence[int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """Quantises a tensor of any shape as `per_token_cast_to_fp8` does, with one scale for each index of `dims`.

    The scales are squeezed. `x` is copied unless `dims` are its leading dimensions, and one core handles all the
    elements of a scale.
    """
    op = "per_custom_dims_cast_to_fp8"
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: x must be a tensor, got {type(x).__name__}")
    if not isinstance(dims, (tuple, list)):
        raise TypeError(f"{op}: dims must be a tuple of integers, got {type(dims).__name__}")
    if not all(-x.dim() <= check.integer(op, "each of dims", dim) < x.dim() for dim in dims):
        raise ValueError(f"{op}: dims must be among the {x.dim()} dimensions of x, got {dims}")

    # Each index of dims becomes a row. Under torch.compile, `in` finds no symbolic integer.
    kept = [dim for dim in range(x.dim()) if any(dim == given % x.dim() for given in dims)]
    order = [*kept, *(dim for dim in range(x.dim()) if dim not in kept)]
    moved = x.permute(order)
    leading, rest = moved.shape[: len(kept)], moved.shape[len(kept) :]
    rows = moved.reshape(math.prod(leading), math.prod(rest))
    if rows.shape[1] == 0 and rows.shape[0] > 0:
        raise ValueError(f"{op}: each index of dims must have an element to scale, and x has shape {list(x.shape)}")
    values, scales = Call(op, CAST, x=rows).choose(fp8_cast)(rows, 1, 0, bool(use_ue8m0))
    values = values.view(moved.shape).permute([order.index(dim) for dim in range(x.dim())]).contiguous()
    return values.view(FP8), scales.view(leading).squeeze()


def _dequantize_sample(s: Samples) -> dict[str, Any]:
    values, scales = sample_pair(s, 140, 150, tile=(BLOCK, BLOCK))
    return {"values": values, "scales": scales, "dtype": s.floats(0).dtype}


@operator(DEQUANTIZE.kernels, _dequantize_sample)
def dequantize_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Multiplies FP8 values by their scales in float32, and rounds the product once.

    Args:
        values: `[..., M, K]`.
        scales: One for each 128x128 tile, or one for each 1x128 tile.
        dtype: The type of the result.
    """
    op = "dequantize_fp8"
    values = as_bytes(op, "values", values)
    call = Call(op, DEQUANTIZE, values=values, scales=scales)
    check.one_of(op, "dtype", dtype, FLOAT_TYPES)
    rows, words = call.sizes["M"], ceil_div(call.sizes["K"], depth_per_word(scales))
    shapes = [[rows, words]] if scales.dtype == torch.int32 else [[rows, words], [ceil_div(rows, BLOCK), words]]
    if not any(list(scales.shape[-2:]) == shape for shape in shapes):
        raise ValueError(
            f"{op}: scales must end in the shape {' or '.join(map(str, shapes))}, got {list(scales.shape)}"
        )
    return call.choose(dequantize_fp8_kernel, check.output_limit(op, dtype))(values, scales, dtype)
