# ruff: noqa: F401
"""DeepGEMM's interface: `from mindspeed_ops.api import deep_gemm`."""

from ..._core.preload import preload_kernels
from ...compat.deep_gemm.layouts import get_paged_mqa_logits_metadata, transform_sf_into_required_layout
from ...compat.deep_gemm.operators import (
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    cublaslt_gemm_nn,
    cublaslt_gemm_nt,
    cublaslt_gemm_tn,
    cublaslt_gemm_tt,
    einsum,
    fp8_gemm_nn,
    fp8_gemm_nt,
    fp8_gemm_nt_skip_head_mid,
    fp8_gemm_tn,
    fp8_gemm_tt,
    fp8_m_grouped_gemm_nt_masked,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    k_grouped_fp8_gemm_nt_contiguous,
    k_grouped_fp8_gemm_tn_contiguous,
    m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked,
    m_grouped_fp8_gemm_nn_contiguous,
    m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked,
)
from ...compat.deep_gemm.settings import (
    get_compile_mode,
    get_num_sms,
    get_tc_util,
    set_compile_mode,
    set_num_sms,
    set_tc_util,
)
from ...ops.gemm.fp8_cast import dequantize_fp8
from . import testing, utils
from .utils import *  # noqa: F403
