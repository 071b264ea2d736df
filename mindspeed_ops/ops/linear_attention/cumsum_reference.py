from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.opaque import opaque
from ..._core.precision import wide
from ..._core.sequences import spans_of


def chunk_local_cumsum(
    g: Tensor,
    chunk_size: int,
    reverse: bool = False,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
    output_dtype: torch.dtype | None = torch.float,
    chunk_indices: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    return _cumsum(g, chunk_size, reverse, scale, cu_seqlens, head_first, output_dtype or g.dtype)


@opaque(lambda g, dtype, **_: g.new_empty(g.shape, dtype=dtype))
def _cumsum(
    g: Tensor,
    chunk_size: int,
    reverse: bool,
    scale: float | None,
    cu_seqlens: Tensor | None,
    head_first: bool,
    dtype: torch.dtype,
) -> Tensor:
    time = 2 if head_first else 1
    values = wide(g).movedim(time, 0)
    parts = [values[:0]]
    for begin, end in spans_of("chunk_local_cumsum", cu_seqlens, values.shape[0]):
        size = max(1, min(chunk_size, end - begin))
        padding = values.new_zeros(-(end - begin) % size, *values.shape[1:])
        padded = torch.cat([values[begin:end], padding])
        chunks = padded.unflatten(0, (padded.shape[0] // size, size))
        sums = chunks.flip(1).cumsum(1).flip(1) if reverse else chunks.cumsum(1)
        parts.append(sums.flatten(0, 1)[: end - begin])
    sums = torch.cat(parts).movedim(0, time)
    return (sums if scale is None else sums * scale).to(dtype).contiguous()
