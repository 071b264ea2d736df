"""The running sum inside each chunk, which turns the delta rule's gates into decays."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _checks as check
from .._dispatch import has_kernel, operator
from ..reference import cumsum as reference
from ._decode_checks import count, optional_scale


@operator(
    reference.chunk_local_cumsum,
    ("chunk_local_cumsum",),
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
    """The running sum over T inside each chunk, from its end with `reverse`, times `scale`. It has no gradient.

    g is `[B, T, H]` or `[B, T, H, D]`, with T and H swapped under `head_first`. An output_dtype of None is that of g.
    chunk_indices and extra keywords are ignored.
    """
    op = "chunk_local_cumsum"
    check.tensor(op, "g", g)
    if g.dim() not in (3, 4):
        layout = "B,H,T" if head_first else "B,T,H"
        raise ValueError(f"{op}: g must have shape [{layout}] or [{layout},D], got {list(g.shape)}")
    count(op, "chunk_size", chunk_size)
    optional_scale(op, scale)
    check.one_of(op, "output_dtype", output_dtype, (None, *check.FLOAT_TYPES))
    by_token = g.transpose(1, 2) if head_first else g
    check.sequence_count(op, by_token, cu_seqlens)

    limit = None
    if by_token.shape[2] * (g.shape[3] if g.dim() == 4 else 1) >= 2**30:
        limit = "the kernel takes fewer than 2**30 elements a token"
    elif output_dtype == torch.float64:
        limit = "the kernel writes bfloat16, float16 and float32, and this call asks for float64"
    if not has_kernel(op, g, limit=limit):
        return reference.chunk_local_cumsum(g, chunk_size, reverse, scale, cu_seqlens, head_first, output_dtype)
    sums: Tensor = torch.ops.mindspeed_ops.chunk_local_cumsum(
        g, chunk_size, cu_seqlens, reverse, 1.0 if scale is None else scale, head_first, output_dtype
    )
    return sums
