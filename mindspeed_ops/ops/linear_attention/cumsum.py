"""The running sum inside each chunk, which turns the delta rule's gates into decays."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.indices import spans_of
from ..._core.opaque import opaque
from ..._core.operators import operator
from ..._core.precision import wide
from ..._core.tensors import CU_SEQLENS, Tensors, floats

TENSORS = Tensors({"g": floats("B,T,H,D"), "cu_seqlens": CU_SEQLENS}, kernels=["chunk_local_cumsum_kernel"])


@opaque(lambda g, head_first, dtype, **_: g.new_empty((g.transpose(1, 2) if head_first else g).shape, dtype=dtype))
def chunk_local_cumsum_kernel(
    g: Tensor,
    chunk_size: int,
    cu_seqlens: Tensor | None,
    reverse: bool,
    scale: float,
    head_first: bool,
    dtype: torch.dtype,
) -> Tensor:
    values = wide(g).movedim(1, 0)
    parts = [values[:0]]
    for begin, end in spans_of("chunk_local_cumsum", cu_seqlens, values.shape[0]):
        size = max(1, min(chunk_size, end - begin))
        padding = values.new_zeros(-(end - begin) % size, *values.shape[1:])
        padded = torch.cat([values[begin:end], padding])
        chunks = padded.unflatten(0, (padded.shape[0] // size, size))
        sums = chunks.flip(1).cumsum(1).flip(1) if reverse else chunks.cumsum(1)
        parts.append(sums.flatten(0, 1)[: end - begin])
    return (torch.cat(parts).movedim(0, 2 if head_first else 1) * scale).to(dtype).contiguous()


@operator(
    TENSORS.kernels,
    lambda s: {"g": s.floats(1, 300, 24, grad=False), "chunk_size": 64, "cu_seqlens": s.indices(0, 2, 2, 175, 300)},
)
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
    """Computes a cumulative sum over the tokens that restarts at each chunk. It has no gradient.

    Args:
        g: `[B, T, H]` or `[B, T, H, D]`.
        chunk_size: The number of tokens in a chunk. Chunks are counted from the start of each sequence.
        reverse: Whether to sum from the end of each chunk.
        scale: An optional factor of the sums.
        cu_seqlens: The offsets of packed sequences, `[N + 1]`.
        head_first: Whether `H` comes before `T` in `g` and in the result.
        output_dtype: The type of the result. `None` means the type of `g`.
        chunk_indices: Has no effect.
        **kwargs: Other libraries' hints, such as `cu_seqlens_cpu`, which have no effect.
    """
    op = "chunk_local_cumsum"
    layout = "B,H,T" if head_first else "B,T,H"
    has_channels = check.rank(op, "g", g, [layout, f"{layout},D"]) == 4
    by_token = g if has_channels else g.unsqueeze(3)
    by_token = by_token.transpose(1, 2) if head_first else by_token
    call = Call(op, TENSORS, g=by_token, cu_seqlens=cu_seqlens)
    chunk_size, scale = check.count(op, "chunk_size", chunk_size), check.optional_number(op, "scale", scale)
    check.keywords(op, kwargs, {"cp_context": None}, ["cu_seqlens_cpu"])
    sums = call.choose(chunk_local_cumsum_kernel, check.output_limit(op, output_dtype))(
        by_token, chunk_size, cu_seqlens, reverse, 1.0 if scale is None else scale, head_first, output_dtype or g.dtype
    )
    return sums if has_channels else sums.squeeze(3)
