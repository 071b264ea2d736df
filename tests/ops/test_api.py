"""The import paths, signatures and helpers that callers rely on."""

import importlib
import inspect

import pytest
import torch
from harness import DEVICE, lay_out, randn

import mindspeed_ops

SIGNATURES = {
    "aclnn.npu_add_rms_norm_bias": "x1, x2, gamma, beta=None, epsilon=1e-06",
    "triton.rmsnormgated.rms_norm_gated": "x, g, weight, bias=None, activation='swish', residual=None, prenorm=False, "
    "residual_in_fp32=False, eps=1e-06",
    "triton.l2norm.l2norm": "x, eps=1e-06, output_dtype=None",
    "triton.l2norm.l2norm_fwd": "x, eps=1e-06, output_dtype=None",
    "triton.l2norm.l2norm_bwd": "y, rstd, dy, eps=1e-06",
    "triton.convolution.causal_conv1d": "x, weight, bias=None, residual=None, initial_state=None, activation=None, "
    "cu_seqlens=None, output_final_state=False, seq_idx=None, cp_context=None, **kwargs",
    "atb.npu_matmul_add.npu_matmul_add_fp32": "total_input, grad_output, grad",
    "atb.npu_matmul_add.npu_matmul_add_fp16": "total_input, grad_output, grad",
    "triton.chunk_gated_delta_rule.chunk_gated_delta_rule": "q, k, v, g, beta, scale=None, initial_state=None, "
    "output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens=None, chunk_size=64, head_first=False, "
    "skip_recompute=False, cu_seqlens_cpu=None, chunk_indices=None, cp_context=None",
    "triton.cumsum.chunk_local_cumsum": "g, chunk_size, reverse=False, scale=None, cu_seqlens=None, head_first=False, "
    "output_dtype=torch.float32, chunk_indices=None, **kwargs",
    "triton.chunk_scaled_dot_kkt.chunk_scaled_dot_kkt_fwd": "k, g=None, gk=None, beta=None, cu_seqlens=None, "
    "chunk_size=64, output_dtype=torch.float32",
    "triton.solve_tril.solve_tril": "A, cu_seqlens=None, output_dtype=torch.float32",
    "triton.inplace_rope.inplace_rope": "x, cos_half, sin_half",
    "triton.utils.input_guard": "fn",
    "triton.utils.autocast_custom_fwd": "fn",
    "triton.utils.autocast_custom_bwd": "fn",
    "triton.utils.get_available_device": "",
    "triton.utils.get_aicore_num": "",
    "triton.utils.get_vector_num": "",
    "triton.utils.prepare_chunk_indices": "cu_seqlens, chunk_size",
}


@pytest.mark.parametrize("path", SIGNATURES)
def test_import_paths_and_signatures(path):
    module, _, name = path.rpartition(".")
    function = getattr(importlib.import_module(f"mindspeed_ops.api.{module}"), name)
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    assert function is getattr(mindspeed_ops, name)
    assert ", ".join(map(str, parameters)) == SIGNATURES[path]


def test_upstreams_install_check():
    from mindspeed_ops.api.triton.add import add

    assert add(lay_out(torch.ones(3)), lay_out(torch.arange(3.0))).cpu().tolist() == [1, 2, 3]


def test_device_helpers():
    assert mindspeed_ops.get_available_device() == DEVICE
    assert mindspeed_ops.get_vector_num() == 2 * mindspeed_ops.get_aicore_num()
    assert mindspeed_ops.get_aicore_num() in (20, 24)
    assert mindspeed_ops.utils.is_arch35() is False


def test_input_guard():
    @mindspeed_ops.input_guard
    def describe(first, count, *, second):
        return first.is_contiguous(), count, second.is_contiguous()

    transposed = lay_out(randn(3, 4), "transposed")
    assert describe(transposed, 5, second=transposed) == (True, 5, True)
    assert describe.__name__ == "describe"


def test_the_backward_runs_under_the_autocast_of_the_forward():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        @mindspeed_ops.autocast_custom_fwd
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        @mindspeed_ops.autocast_custom_bwd
        def backward(ctx, gradient):
            seen.append(torch.is_autocast_enabled(DEVICE))
            return gradient

    x = lay_out(randn(3)).requires_grad_()
    for enabled in (True, False):
        with torch.autocast(DEVICE, dtype=torch.bfloat16, enabled=enabled):
            y = Probe.apply(x)
        torch.autograd.grad(y, x, y.detach())
    assert seen == [True, False]


def test_prepare_chunk_indices():
    offsets = lay_out(torch.tensor([0, 5, 5, 9, 10], dtype=torch.int32))
    indices = mindspeed_ops.prepare_chunk_indices(offsets, 4)
    assert (indices.cpu().tolist(), indices.dtype) == ([[0, 0], [0, 1], [2, 0], [3, 0]], torch.int32)
    assert mindspeed_ops.prepare_chunk_indices(offsets[:1], 4).shape == (0, 2)
    with pytest.raises(ValueError, match="chunk_size must be above zero, got 0"):
        mindspeed_ops.prepare_chunk_indices(offsets, 0)
    with pytest.raises(ValueError, match=r"cu_seqlens must not decrease, got \[0, 5, 3\]"):
        mindspeed_ops.prepare_chunk_indices(torch.tensor([0, 5, 3]), 4)


def test_a_double_backward_raises():
    x = lay_out(randn(3, 8)).requires_grad_()
    (dx,) = torch.autograd.grad(mindspeed_ops.rms_norm(x), x, x.detach(), create_graph=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(dx, x, x.detach())
