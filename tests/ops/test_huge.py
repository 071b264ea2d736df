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
