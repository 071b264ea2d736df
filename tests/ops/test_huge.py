"""Tensors past 2**31 elements and 4 GiB give, in their tail, what a compact copy of that tail gives."""

import pytest
import torch
from harness import DEVICE, assert_same, randn

import mindspeed_ops as ops

pytestmark = pytest.mark.slow
WIDTH, TAIL = 4096, 16
ROWS = 2**31 // WIDTH + 4 * TAIL


def tail_results(function, x, first_compared):
    y = function(x.requires_grad_())
    # y doubles as its own gradient, to spare 4 GiB.
    (dx,) = torch.autograd.grad(y, x, y.detach())
    return [result.detach()[0, first_compared:].clone() for result in (y, dx)]


@pytest.mark.parametrize("name", ["rms_norm", "causal_conv1d"])
def test_the_tail_of_a_huge_tensor(name):
    weight = randn(4, WIDTH).to(DEVICE)
    function = {
        "rms_norm": lambda x: ops.rms_norm(x, weight[0]),
        "causal_conv1d": lambda x: ops.causal_conv1d(x, weight, activation="silu")[0],
    }[name]
    compact = randn(1, 2 * TAIL, WIDTH, dtype=torch.bfloat16).to(DEVICE)
    huge = torch.ones(1, ROWS, WIDTH, dtype=torch.bfloat16, device=DEVICE)
    huge[:, -2 * TAIL :] = compact
    assert_same(tail_results(function, huge, -TAIL), tail_results(function, compact, -TAIL))


def test_the_tail_of_a_huge_product():
    a, b = randn(ROWS, 16, dtype=torch.bfloat16).to(DEVICE), randn(WIDTH, 16, dtype=torch.bfloat16).to(DEVICE)
    huge, compact, back, compact_back = (a.new_empty(rows, cols) for cols in (WIDTH, 16) for rows in (ROWS, TAIL))
    for left, d, again in ((a, huge, back), (a[-TAIL:], compact, compact_back)):
        ops.bf16_gemm_nt(left, b, d)
        ops.bf16_gemm_nn(d, b, again)
    assert compact_back.cpu().abs().min() > 0
    assert_same([huge[-TAIL:], back[-TAIL:]], [compact, compact_back])


def test_the_last_sequence_of_a_huge_delta_rule():
    """v, o and the residuals pass 2**31 elements."""
    batch, shapes = 2**31 // (64 * 8 * 256) + 1, [(64, 1, 1), (64, 1, 1), (64, 8, 256), (64, 8), (64, 8)]
    last = [(randn(1, *shape) / 4).bfloat16().to(DEVICE) for shape in shapes]
    huge = [x.new_zeros(batch, *x.shape[1:]) for x in last]
    for whole, part in zip(huge, last, strict=True):
        whole[-1:] = part
    expected = ops.chunk_gated_delta_rule(*last)[0]
    assert expected.cpu().abs().mean() > 0
    assert_same([ops.chunk_gated_delta_rule(*huge)[0][-1:]], [expected])
