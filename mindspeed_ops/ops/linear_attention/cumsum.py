"""The running sum inside each chunk, which turns the delta rule's gates into decays."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.tensors import CU_SEQLENS, Tensors, floats
from . import cumsum_reference as reference

TENSORS = Tensors({"g": floats("B,T,H,D"), "cu_seqlens": CU_SEQLENS}, kernels=["chunk_local_cumsum.kernel"])


def _default_overload(
    g: Tensor,
    chunk_size: int,
    cu_seqlens: Tensor | None = None,
    reverse: bool = False,
    scale: float = 1.0,
    head_first: bool = False,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    return chunk_local_cumsum(g, chunk_size, reverse, scale, cu_seqlens, head_first, output_dtype)


@operator(
    reference.chunk_local_cumsum,
    TENSORS.kernels,
    lambda s: {"g": s.floats(1, 300, 24, grad=False), "chunk_size": 64, "cu_seqlens": s.indices(0, 2, 2, 175, 300)},
    default_overload=(
        _default_overload,
        "(Tensor g, int chunk_size, Tensor? cu_seqlens=None, bool reverse=False, float scale=1.0, "
        "bool head_first=False, ScalarType? output_dtype=None) -> Tensor",
    ),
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
    chunk_indices is not needed.
    """
    op = "chunk_local_cumsum"
    layout = "B,H,T" if head_first else "B,T,H"
    has_channels = check.rank(op, "g", g, [layout, f"{layout},D"]) == 4
    by_token = g if has_channels else g.unsqueeze(3)
    by_token = by_token.transpose(1, 2) if head_first else by_token
    call = Call(op, TENSORS, g=by_token, cu_seqlens=cu_seqlens)
    chunk_size, scale = check.count(op, "chunk_size", chunk_size), check.optional_number(op, "scale", scale)
    check.keywords(op, kwargs, {"cp_context": None}, ["cu_seqlens_cpu"])
    if not call.has_kernel(check.output_limit(op, output_dtype)):
        return reference.chunk_local_cumsum(g, chunk_size, reverse, scale, cu_seqlens, head_first, output_dtype)
    sums: Tensor = torch.ops.mindspeed_ops.chunk_local_cumsum.kernel(
        by_token, chunk_size, cu_seqlens, reverse, 1.0 if scale is None else scale, head_first, output_dtype or g.dtype
    )
    return sums if has_channels else sums.squeeze(3)
