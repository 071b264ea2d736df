"""The Triton and AscendC modules that MindSpeed-LLM and -MM keep inside themselves.

Each is a function of its own, because MindSpeed's patcher rebinds a name in every module that holds the same object.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.precision import wide
from ...ops.activation import situ, swiglu
from ...ops.linear_attention import convolution, delta_rule
from ...ops.mhc import attn_res
from . import fla, kda
from ._group import Group, Names, alias


def llm_chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    return delta_rule.chunk_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
        chunk_size,
        head_first,
    )


def mm_chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    head_first: bool = False,
    skip_recompute: bool = False,
) -> tuple[Tensor, Tensor | None]:
    return delta_rule.chunk_gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        cu_seqlens,
        chunk_size,
        head_first,
        skip_recompute,
    )


def mm_causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    return convolution.causal_conv1d(
        x, weight, bias, residual, initial_state, activation, cu_seqlens, output_final_state
    )


def mm_flash_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_list: object = None,
    chunk_indices: object = None,
    chunk_indices_list: object = None,
    chunk_size: int = 64,
    head_first: bool = False,
    skip_recompute: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """q, k and v are `[B, H, T, D]`, whatever head_first says. g, beta and the result have their tokens first."""
    op = "flash_gated_delta_rule"
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check.rank(op, name, tensor, ["B,H,T,D"])
    check.rank(op, "g", g, ["B,T,H"])
    if g.shape[1:] != (v.shape[2], v.shape[1]):
        raise ValueError(f"{op}: v must be [B, H, T, V] and g [B, T, H], got {list(v.shape)} and {list(g.shape)}")
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    options = scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, chunk_size
    return delta_rule.chunk_gated_delta_rule(q, k, v, g, beta, *options, skip_recompute=skip_recompute)


def causal_conv1d_triton(
    x: Tensor,
    weight: Tensor,
    H: int,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """x is `[B, T, D]` and weight `[D, W]`. The result is a view, `[B, H, T, D / H]`."""
    op = "causal_conv1d"
    check.rank(op, "x", x, ["B,T,D"])
    if x.shape[2] % check.count(op, "H", H):
        raise ValueError(f"{op}: H must divide the {x.shape[2]} channels of x, got {H}")
    y, state = fla.causal_conv1d(
        x, weight, bias, residual, initial_state, output_final_state, activation, cu_seqlens=cu_seqlens
    )
    return y.unflatten(2, (H, x.shape[2] // H)).transpose(1, 2), state


def causal_conv1d_ascendc(
    x: Tensor,
    weight: Tensor,
    H: int,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """As the Triton one, but the residual is added before the activation."""
    check.one_of("causal_conv1d", "activation", activation or None, convolution.ACTIVATIONS)
    rest = cu_seqlens, output_final_state
    if residual is None or not activation:
        return causal_conv1d_triton(x, weight, H, bias, residual, initial_state, activation or None, *rest)
    y, state = causal_conv1d_triton(wide(x), weight, H, bias, residual, initial_state, None, *rest)
    return torch.nn.functional.silu(y).to(x.dtype), None if state is None else state.to(x.dtype)


def triton_swiglu_with_limit(x: Tensor, limit: float) -> Tensor:
    if not float(limit) > 0:
        raise ValueError(f"triton_swiglu_with_limit: limit must be above zero, got {limit}")
    return swiglu.clipped_swiglu(x, 1.0, float(limit), 0.0)


def _apply_attn_res(prefix_sum: Tensor, block_residual: Tensor, proj: Any, norm: Any) -> Tensor:
    return attn_res.attn_res(prefix_sum, block_residual, proj.weight, norm.weight, norm.variance_epsilon)


def _situ_and_mul(self: Any, x: Tensor) -> Tensor:
    return situ.situ_glu(x, self.beta, self.linear_beta)


def _instead(function: Callable[..., Any]) -> Callable[[object], object]:
    return lambda _: function


_MM, _LLM = "mindspeed_mm.fsdp", "mindspeed_llm"
_REPLACED: dict[str, Names] = {
    f"{_LLM}.tasks.models.transformer.chunk_gated_delta_rule": {"chunk_gated_delta_rule": llm_chunk_gated_delta_rule},
    f"{_LLM}.tasks.models.transformer.flash_gated_delta_rule": {
        "flash_gated_delta_rule": alias(llm_chunk_gated_delta_rule)
    },
    f"{_LLM}.ops.triton.triton_swiglu_with_limit": {"triton_swiglu_with_limit": triton_swiglu_with_limit},
    f"{_MM}.ops.gdn.chunk_gated_delta_rule": {"chunk_gated_delta_rule": mm_chunk_gated_delta_rule},
    f"{_MM}.ops.gdn.flash_chunk_gated_delta_rule": {"chunk_gated_delta_rule": alias(mm_chunk_gated_delta_rule)},
    f"{_MM}.ops.gdn.flash_gated_delta_rule": {"flash_gated_delta_rule": mm_flash_gated_delta_rule},
    f"{_MM}.ops.gdn.causal_conv1d_ascendc": {"causal_conv1d_ascendc": causal_conv1d_ascendc},
    f"{_MM}.ops.gdn.triton_core.causal_conv1d": {"causal_conv1d_triton": causal_conv1d_triton},
    f"{_MM}.models.qwen3_5.causal_conv1d": {"causal_conv1d": mm_causal_conv1d},
    "triton_ascend_kernels.attention.fla.kda.chunk": {"chunk_kda": kda.mm_chunk_kda},
}


def _has_chosen(_: str, names: Names) -> bool:
    return any(
        getattr(names.get(name), "__module__", None) == path for path, ours in _REPLACED.items() for name in ours
    )


GROUP = Group(
    # Unlike MindSpeed itself, this package need not be installed.
    supplies={
        "triton_ascend_kernels": {},
        "triton_ascend_kernels.attention": {},
        "triton_ascend_kernels.attention.fla": {},
        "triton_ascend_kernels.attention.fla.kda": {},
    },
    replaces=_REPLACED,
    # These hold other code too.
    amends={
        f"{_MM}.models.kimi_k3.modeling_kimi_linear": {
            "_apply_attn_res": _instead(_apply_attn_res),
            "SituAndMul.forward": _instead(_situ_and_mul),
        },
        f"{_LLM}.fsdp2.ops.triton_swiglu_with_limit": {
            "triton_swiglu_with_limit": _instead(alias(triton_swiglu_with_limit))
        },
    },
    has_chosen=_has_chosen,
)
