"""Casts to and from FP8 in plain PyTorch. They work on the bits, since an A2 has no cast for that type."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

BLOCK = 128


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y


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
    codes = values.view(torch.uint8).to(torch.int16)
    sizes = codes & 0x7F
    numbers = ((codes & 0x80) << 8 | sizes << 7).view(torch.float16).float() * 256
    return numbers.masked_fill(sizes == 0x7F, torch.nan)


def _encode(x: Tensor) -> Tensor:
    magnitude = x.abs()
    # As float32 stores it. The subnormals have the spacing of the least normal exponent.
    exponent = (magnitude.view(torch.int32) >> 23).clamp(min=121)
    steps = (magnitude * ((257 - exponent) << 23).view(torch.float32)).round().int()
    return ((exponent - 121) * 8 + steps + 128 * x.signbit()).to(torch.uint8)


def cast(x: Tensor, tile_rows: int, tile_cols: int, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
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


def _as_fp8(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return values.view(torch.float8_e4m3fn), scales


def per_token_cast_to_fp8(x: Tensor, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    return _as_fp8(*cast(x, 1, BLOCK, use_ue8m0))


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    return _as_fp8(*cast(x, BLOCK, BLOCK, use_ue8m0))


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    return _as_fp8(*cast(x, BLOCK, 1, use_ue8m0))


def cast_as_rows(
    x: Tensor, dims: Sequence[int], use_ue8m0: bool, cast: Callable[..., tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Has `cast` take each index of `dims` as a row."""
    # Under torch.compile, `in` finds no symbolic integer.
    kept = [dim for dim in range(x.dim()) if any(dim == given % x.dim() for given in dims)]
    order = [*kept, *(dim for dim in range(x.dim()) if dim not in kept)]
    moved = x.permute(order)
    leading, rest = moved.shape[: len(kept)], moved.shape[len(kept) :]
    values, scales = cast(moved.reshape(math.prod(leading), math.prod(rest)), 1, 0, use_ue8m0)
    values = values.view(moved.shape).permute([order.index(dim) for dim in range(x.dim())]).contiguous()
    return _as_fp8(values, scales.view(leading).squeeze())


def per_custom_dims_cast_to_fp8(x: Tensor, dims: Sequence[int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    return cast_as_rows(x, dims, use_ue8m0, cast)


def _unpack(words: Tensor) -> Tensor:
    exponents = torch.stack([words >> shift & 0xFF for shift in (0, 8, 16, 24)], -1).flatten(-2)
    return (exponents << 23).clamp(min=2**22).view(torch.float32)


def dequantize_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    rows, cols = values.shape[-2:]
    scales = _unpack(scales) if scales.dtype == torch.int32 else scales
    if scales.shape[-2] != rows:
        scales = scales.repeat_interleave(BLOCK, -2)[..., :rows, :]
    wide = torch.promote_types(dtype, torch.float32)
    return (decode(values).to(wide) * scales.repeat_interleave(BLOCK, -1)[..., :cols]).to(dtype).contiguous()
