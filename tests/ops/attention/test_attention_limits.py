"""Attention's smallest soft caps, and the memory that its backward and its reference take."""

import pytest
import torch
from attention_oracle import assert_near, offsets_of
from harness import DEVICE, lay_out, randn
from measure import peak_bytes

from mindspeed_ops import flash_attn_func, flash_attn_varlen_func, reference

BF16 = torch.bfloat16
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it asks the CPU's allocator")


def test_a_soft_cap_is_right_down_to_its_limit_and_refused_past_it():
    q, (k, v) = lay_out(torch.zeros(1, 3, 1, 16, dtype=BF16)), (lay_out(randn(1, 9, 1, 16, dtype=BF16)) for _ in "kv")
    assert_near(flash_attn_func(q, k, v, softcap=1e-30), v.cpu().double().mean(1, keepdim=True).expand(q.shape))
    for options in ({"softcap": 1e-40}, {"softcap": 1e39}, {"softcap": 1e-30, "softmax_scale": 1e10}):
        with pytest.raises(ValueError, match="softcap must be zero, or from"):
            flash_attn_func(q, k, v, **options)
    with pytest.raises(ValueError, match="softcap must be zero, or from"):
        torch.ops.mindspeed_ops.flash_attn_forward(q, k, v, None, 1.0, -1, -1, 1e-40)


@on_cpu
@pytest.mark.parametrize(("dtype", "dropout"), [(torch.float32, 0.0), (BF16, 0.1)])
def test_the_references_memory_is_linear_in_the_length(dtype, dropout):
    def peak(tokens):
        q = randn(1, tokens, 1, 16, dtype=dtype).requires_grad_()
        return peak_bytes(lambda: reference.flash_attn_func(q, q, q, dropout, causal=True).sum().backward(), "cpu")

    assert peak(4096) < 4.5 * peak(1024)


@on_cpu
def test_the_references_backward_drops_the_weights_that_its_forward_did():
    q, v = randn(1, 600, 1, 8), randn(1, 600, 1, 8).requires_grad_()
    out, upstream = reference.flash_attn_func(q, q, v, 0.5), randn(1, 600, 1, 8)
    # The result is linear in v, so both sides are the same sum.
    torch.testing.assert_close(
        (torch.autograd.grad(out, v, upstream)[0] * v).sum(), (out * upstream).sum(), rtol=1e-4, atol=0
    )


@on_cpu
@pytest.mark.parametrize(("lengths", "heads", "dim"), [([1024], 6, 16), ([16] * 64, 8, 16), ([128] * 8, 1, 32)])
def test_the_backwards_workspace_is_in_proportion_to_small_inputs(lengths, heads, dim):
    q, offsets = randn(sum(lengths), heads, dim, dtype=BF16).requires_grad_(), offsets_of(lengths)
    out = flash_attn_varlen_func(q, q, q, offsets, offsets, 0, 0)
    assert peak_bytes(lambda: out.backward(out.detach()), "cpu") < 50 * 3 * q.nbytes + 6 * 2**20


@on_cpu
@pytest.mark.slow
def test_the_backwards_workspace_stays_within_a_gibibyte():
    """Each core's sums for all the keys would fill it six times over."""
    q = torch.zeros(128, 2048, 2, 128, dtype=BF16, requires_grad=True)
    packed, offsets = q.flatten(0, 1), offsets_of([2048] * 128)
    out = flash_attn_varlen_func(packed, packed, packed, offsets, offsets, 0, 0, causal=True)
    assert peak_bytes(lambda: torch.autograd.grad(out, packed, out.detach()), "cpu") - 3 * q.nbytes <= 2**30
