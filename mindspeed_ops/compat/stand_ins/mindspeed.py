"""The Triton modules that MindSpeed-LLM and -MM keep inside themselves.

Each is a function of its own, because MindSpeed's patcher rebinds a name in every module that holds the same object.
"""

from __future__ import annotations

from torch import Tensor

from ...ops.linear_attention import convolution, delta_rule
from . import kda
from ._group import Group, Names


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


_REPLACED: dict[str, Names] = {
    "mindspeed_llm.tasks.models.transformer.chunk_gated_delta_rule": {
        "chunk_gated_delta_rule": llm_chunk_gated_delta_rule
    },
    "mindspeed_mm.fsdp.ops.gdn.chunk_gated_delta_rule": {"chunk_gated_delta_rule": mm_chunk_gated_delta_rule},
    "mindspeed_mm.fsdp.models.qwen3_5.causal_conv1d": {"causal_conv1d": mm_causal_conv1d},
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
    has_chosen=_has_chosen,
)
