"""torch_npu's fused operators, and MindSpeed's wrappers of CANN's. A call that no kernel serves goes to theirs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call, NoKernelError, with_kernels
from ..._core.precision import parameters_for
from ..._core.sharding import is_sharded
from ...ops.activation import swiglu
from ...ops.gemm import gmm
from ...ops.moe import permute
from ...ops.norm import norms
from ...ops.rotary import rotary
from . import npu_attention
from ._group import Amendment, Group


def _has_shards(arguments: Sequence[object]) -> bool:
    return any(
        _has_shards(each[:1]) if isinstance(each, (list, tuple)) else isinstance(each, Tensor) and is_sharded(each)
        for each in arguments
    )


def or_original(ours: Callable[..., Any]) -> Amendment:
    """The original also gets DTensors, for which it has rules, and mistakes, which it names in its own terms."""

    def amend(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(ours)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            try:
                if not _has_shards((*args, *kwargs.values())):
                    return with_kernels(ours, *args, **kwargs)
            except (NoKernelError, TypeError, ValueError):
                pass
            return original(*args, **kwargs)

        return stand_in

    return amend


def npu_rms_norm(self: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    op = "rms_norm"
    check.rank(op, "gamma", gamma, ["D"])
    forward = Call(op, norms.TENSORS, x=self, weight=gamma).choose(norms.norm_forward)
    y, rstd, _ = forward(self, None, None, *parameters_for(self, gamma, None), check.not_negative(op, "eps", epsilon))
    return y, rstd.unsqueeze(-1)


def npu_swiglu(self: Tensor, dim: int = -1) -> Tensor:
    if not isinstance(self, Tensor) or dim not in (-1, self.dim() - 1):
        raise NoKernelError
    return swiglu.clipped_swiglu(self, 1.0, math.inf, 0.0)


def npu_rotary_mul(
    self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    """The tables have size 1 along the heads, which are the third axis or the second."""
    if all(isinstance(tensor, Tensor) and tensor.dim() == 3 for tensor in (self, r1, r2)):
        # The vision towers have no batch.
        return npu_rotary_mul(self[None], r1[None], r2[None], rotary_mode, rotate).squeeze(0)
    for name, tensor in (("self", self), ("r1", r1), ("r2", r2)):
        check.rank("npu_rotary_mul", name, tensor, ["B,S,N,D"])
    heads = 2 if r1.shape[2] == 1 else 1
    fits = r1.shape == r2.shape and r1.shape[heads] == 1 and r1.shape[3] == self.shape[3]
    if not fits or rotate is not None or rotary_mode not in ("half", "interleave"):
        raise NoKernelError
    interleaved = rotary_mode == "interleave"
    if r1.shape[:3] == (len(self), 1, 1):
        # Megatron's tokens come first. Its batch counts as more heads, so that a tile holds many tokens.
        cos, sin = r1[None, :, 0, 0], r2[None, :, 0, 0]
        return rotary.apply_rotary(self.flatten(1, 2)[None], cos, sin, interleaved).view(self.shape)
    y = rotary.apply_rotary(self.transpose(heads, 2), r1.squeeze(heads), r2.squeeze(heads), interleaved)
    return y.transpose(heads, 2).contiguous()


def npu_rotary_position_embedding(x: Tensor, cos: Tensor, sin: Tensor, mode: int = 0) -> Tensor:
    check.one_of("npu_rotary_position_embedding", "mode", mode, (0, 1))
    return npu_rotary_mul(x, cos, sin, "interleave" if mode else "half")


def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """CANN reads restore_shape in padded mode only, and MindSpeed-MM passes one that is not the result's."""
    return permute.npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs, padded_mode)


def _only(tensors: Sequence[Tensor]) -> Tensor:
    if not isinstance(tensors, (list, tuple)) or len(tensors) != 1:
        raise NoKernelError
    return tensors[0]


def _stacked(matrices: Sequence[Tensor]) -> Tensor:
    """One `[G, K, N]`, or that tensor again if MindSpeed has cut it into a view for each expert."""
    if not isinstance(matrices, (list, tuple)) or len(matrices) < 2 or torch.compiler.is_compiling():
        return _only(matrices)
    first: Tensor = matrices[0]
    if not all(isinstance(each, Tensor) and each.dim() == 2 for each in matrices) or first._base is None:
        raise NoKernelError
    start = first.storage_offset()
    step = matrices[1].storage_offset() - start
    is_cut_evenly = step > 0 and all(
        each._base is first._base
        and (each.shape, each.stride(), each.storage_offset()) == (first.shape, first.stride(), start + group * step)
        for group, each in enumerate(matrices)
    )
    # Autograd would not follow a view that reaches past the first matrix.
    if not is_cut_evenly or (torch.is_grad_enabled() and first.requires_grad):
        raise NoKernelError
    return first.as_strided((len(matrices), *first.shape), (step, *first.stride()))


def _weight_gradients(columns: Tensor, dy: Tensor, group_list: Tensor, totals: bool) -> Tensor:
    """`[K, M]` by `[M, N]`, with the groups along M."""
    op = "npu_gmm" if totals else "npu_gmm_v2"
    check.rank(op, "x", columns, ["K,M"])
    call = Call(op, gmm.TENSORS, x=columns.t(), dy=dy, group_list=group_list)
    if not call.has_kernel():
        raise NoKernelError
    # Only its shape and its type are read.
    weight = dy.new_empty(()).expand([call.sizes[name] for name in "GKN"])
    backward = torch.ops.mindspeed_ops.npu_gmm_backward.default
    gradients: Tensor = backward(dy, columns.t(), weight, None, group_list, totals, False, True)[1]
    return gradients


def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    group_list: Tensor | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    output_dtype: torch.dtype | None = None,
    **quantisation: object,
) -> list[Tensor]:
    is_plain = not act_type and all(name in _QUANTISATION and value is None for name, value in quantisation.items())
    if not (is_plain and split_item in (2, 3) and group_list_type in (0, 1) and isinstance(group_list, Tensor)):
        raise NoKernelError
    rows, factor, totals = _only(x), _stacked(weight), group_list_type == 0
    if not (isinstance(rows, Tensor) and isinstance(factor, Tensor)):
        raise NoKernelError
    if factor.dtype != rows.dtype or output_dtype not in (None, rows.dtype):
        raise NoKernelError
    if group_type == 0:
        product = gmm.npu_gmm if totals else gmm.npu_gmm_v2
        return [product(rows, factor, bias=None if bias is None else _only(bias), group_list=group_list)]
    if group_type != 2 or bias is not None:
        raise NoKernelError
    return [_weight_gradients(rows, factor, group_list, totals)]


_QUANTISATION = ("scale", "offset", "antiquant_scale", "antiquant_offset", "per_token_scale")
_PERMUTES = (permute.npu_moe_token_permute, npu_moe_token_unpermute)
_ATTENTION = (npu_attention.npu_fusion_attention, npu_attention.npu_fusion_attention_grad)


def _amendments(*functions: Callable[..., Any]) -> dict[str, Amendment]:
    return {function.__name__: or_original(function) for function in functions}


GROUP = Group(
    amends={
        "torch_npu": _amendments(npu_rms_norm, npu_swiglu, npu_rotary_mul, npu_grouped_matmul, *_PERMUTES, *_ATTENTION),
        "mindspeed.ops.gmm": _amendments(gmm.npu_gmm, gmm.npu_gmm_v2),
        **{f"mindspeed.ops.{each.__name__}": _amendments(each) for each in (npu_rotary_position_embedding, *_PERMUTES)},
    }
)
