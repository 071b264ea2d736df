"""Our operators as DeepGEMM offers them: under its other names, and obeying its compile mode."""

from __future__ import annotations

import functools
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._core.dispatch import Function
from ...ops.gemm import einsum as _einsum
from ...ops.gemm import fp8_gemm, gemm
from ...ops.sparse_attention import mqa_logits
from .settings import get_compile_mode


def _obeying_compile_mode(function: Function) -> Function:
    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if get_compile_mode() == 0:
            return function(*args, **kwargs)
        # On meta tensors an operator checks its arguments and launches nothing.
        meta_args, meta_kwargs = tree_map_only(Tensor, lambda x: torch.empty_like(x, device="meta"), (args, kwargs))
        if (logits := function(*meta_args, **meta_kwargs)) is None:
            return None
        first = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        return torch.empty_like(logits, device=first.device)

    run.__module__ = __name__
    return cast(Function, run)


bf16_gemm_nn = _obeying_compile_mode(gemm.bf16_gemm_nn)
bf16_gemm_nt = _obeying_compile_mode(gemm.bf16_gemm_nt)
bf16_gemm_tn = _obeying_compile_mode(gemm.bf16_gemm_tn)
bf16_gemm_tt = _obeying_compile_mode(gemm.bf16_gemm_tt)
m_grouped_bf16_gemm_nt_contiguous = _obeying_compile_mode(gemm.m_grouped_bf16_gemm_nt_contiguous)
m_grouped_bf16_gemm_nt_masked = _obeying_compile_mode(gemm.m_grouped_bf16_gemm_nt_masked)
fp8_gemm_nn = _obeying_compile_mode(fp8_gemm.fp8_gemm_nn)
fp8_gemm_nt = _obeying_compile_mode(fp8_gemm.fp8_gemm_nt)
fp8_gemm_nt_skip_head_mid = _obeying_compile_mode(fp8_gemm.fp8_gemm_nt_skip_head_mid)
fp8_gemm_tn = _obeying_compile_mode(fp8_gemm.fp8_gemm_tn)
fp8_gemm_tt = _obeying_compile_mode(fp8_gemm.fp8_gemm_tt)
k_grouped_fp8_gemm_nt_contiguous = _obeying_compile_mode(fp8_gemm.k_grouped_fp8_gemm_nt_contiguous)
k_grouped_fp8_gemm_tn_contiguous = _obeying_compile_mode(fp8_gemm.k_grouped_fp8_gemm_tn_contiguous)
m_grouped_fp8_gemm_nn_contiguous = _obeying_compile_mode(fp8_gemm.m_grouped_fp8_gemm_nn_contiguous)
m_grouped_fp8_gemm_nt_contiguous = _obeying_compile_mode(fp8_gemm.m_grouped_fp8_gemm_nt_contiguous)
m_grouped_fp8_gemm_nt_masked = _obeying_compile_mode(fp8_gemm.m_grouped_fp8_gemm_nt_masked)
einsum = _obeying_compile_mode(_einsum.einsum)
fp8_mqa_logits = _obeying_compile_mode(mqa_logits.fp8_mqa_logits)
cublaslt_gemm_nt, cublaslt_gemm_nn = bf16_gemm_nt, bf16_gemm_nn
cublaslt_gemm_tn, cublaslt_gemm_tt = bf16_gemm_tn, bf16_gemm_tt
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked


@_obeying_compile_mode
@functools.wraps(mqa_logits.fp8_paged_mqa_logits)
def fp8_paged_mqa_logits(*args: Any, **kwargs: Any) -> Tensor:
    # DeepSeek's own DeepGEMM has another name for the cache than SGLang's.
    if "kv_cache" in kwargs and "fused_kv_cache" not in kwargs:
        kwargs["fused_kv_cache"] = kwargs.pop("kv_cache")
    return mqa_logits.fp8_paged_mqa_logits(*args, **kwargs)
