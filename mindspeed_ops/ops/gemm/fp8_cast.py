"""Casts to FP8 with a scale for each tile, and back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.fp8 import FP8, as_bytes, depth_per_word, fp8_bytes, fp8_scales, sample_pair
from ..._core.operators import operator
from ..._core.samples import Samples
from ..._core.tensors import FLOAT_TYPES, Tensors, floats
from . import fp8_cast_reference as reference
from .fp8_cast_reference import BLOCK, ceil_div

CAST = Tensors({"x": floats("M,K")}, kernels=["fp8_cast"])
DEQUANTIZE = Tensors(
    {"values": fp8_bytes("...,M,K"), "scales": fp8_scales("...,Ms,Ks")}, kernels=["dequantize_fp8.kernel"]
)


def _cast(op: str, x: Tensor, tile_rows: int, tile_cols: int, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    cast = torch.ops.mindspeed_ops.fp8_cast if Call(op, CAST, x=x).has_kernel() else reference.cast
    values, scales = cast(x, tile_rows, tile_cols, bool(use_ue8m0))
    return values.view(FP8), scales


def _cast_sample(rows: int, use_ue8m0: bool) -> Callable[[Samples], dict[str, Any]]:
    return lambda s: {"x": s.floats(rows, 150, grad=False), "use_ue8m0": use_ue8m0}


@operator(reference.per_token_cast_to_fp8, CAST.kernels, _cast_sample(21, False))
def per_token_cast_to_fp8(x: Tensor, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """The FP8 values of x `[M, K]`, and a float32 scale for each 1x128. With `use_ue8m0` those are powers of two."""
    return _cast("per_token_cast_to_fp8", x, 1, BLOCK, use_ue8m0)


@operator(reference.per_block_cast_to_fp8, CAST.kernels, _cast_sample(140, True))
def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """As `per_token_cast_to_fp8`, with a scale for each 128x128."""
    return _cast("per_block_cast_to_fp8", x, BLOCK, BLOCK, use_ue8m0)


@operator(reference.per_channel_cast_to_fp8, CAST.kernels, _cast_sample(128, False))
def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """As `per_token_cast_to_fp8`, with a scale for each 128x1."""
    return _cast("per_channel_cast_to_fp8", x, BLOCK, 1, use_ue8m0)


@operator(
    reference.per_custom_dims_cast_to_fp8,
    CAST.kernels,
    lambda s: {"x": s.floats(3, 5, 60, grad=False), "dims": (1,), "use_ue8m0": False},
)
def per_custom_dims_cast_to_fp8(x: Tensor, dims: Sequence[int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """For x of any shape, with a scale for each index of `dims`. The scales are squeezed."""
    op = "per_custom_dims_cast_to_fp8"
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: x must be a tensor, got {type(x).__name__}")
    if not isinstance(dims, (tuple, list)):
        raise TypeError(f"{op}: dims must be a tuple of integers, got {type(dims).__name__}")
    if not all(-x.dim() <= check.integer(op, "each of dims", dim) < x.dim() for dim in dims):
        raise ValueError(f"{op}: dims must be among the {x.dim()} dimensions of x, got {dims}")

    def cast(rows: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        if rows.shape[1] == 0 and rows.shape[0] > 0:
            raise ValueError(f"{op}: each index of dims must have an element to scale, and x has shape {list(x.shape)}")
        run = torch.ops.mindspeed_ops.fp8_cast if Call(op, CAST, x=rows).has_kernel() else reference.cast
        values, scales = run(rows, *options)
        return values, scales

    return reference.cast_as_rows(x, dims, bool(use_ue8m0), cast)


def _dequantize_sample(s: Samples) -> dict[str, Any]:
    values, scales = sample_pair(s, 140, 150, tile=(BLOCK, BLOCK))
    return {"values": values, "scales": scales, "dtype": s.floats(0).dtype}


@operator(reference.dequantize_fp8, DEQUANTIZE.kernels, _dequantize_sample)
def dequantize_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """FP8 values `[..., M, K]` times their scales, which are one for each 128x128 or for each 1x128."""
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
    if not call.has_kernel(check.output_limit(op, dtype)):
        return reference.dequantize_fp8(values, scales, dtype)
    result: Tensor = torch.ops.mindspeed_ops.dequantize_fp8.kernel(values, scales, dtype)
    return result
