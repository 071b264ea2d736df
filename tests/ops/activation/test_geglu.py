import math

import pytest
import torch
from harness import DTYPES, check, lay_out, randn

from mindspeed_ops import geglu, reference


def oracle(gate, up):
    return gate * up * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) / 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("function", "shape", "layout"),
    [
        (geglu, (2, 5, 67), "transposed"),
        (geglu, (2, 20001), "contiguous"),
        (geglu, (700, 3), "padded"),
        (geglu, (0, 8), "contiguous"),
        pytest.param(reference.geglu, (5, 67), "contiguous", marks=pytest.mark.builtins),
    ],
)
def test_against_the_oracle(function, shape, layout, dtype):
    check(function, oracle, {name: (3 * randn(*shape)).to(dtype) for name in ("gate", "up")}, layout)


def test_huge_gates_saturate_and_nan_shows():
    gate = lay_out(torch.tensor([-1e30, -50, 50, 1e30, math.nan])).requires_grad_()
    y = geglu(gate, lay_out(torch.full((5,), 2.0)))
    (gradient,) = torch.autograd.grad(y, gate, lay_out(torch.ones(5)))
    assert y.cpu().tolist() == pytest.approx([0, 0, 100, 2e30, math.nan], nan_ok=True)
    assert gradient.cpu().tolist() == pytest.approx([0, 0, 2, 2, math.nan], nan_ok=True)


def test_gate_and_up_have_one_shape():
    with pytest.raises(ValueError, match=r"geglu: up must have shape \[3, 8\], got \[1, 8\]"):
        geglu(lay_out(randn(3, 8)), lay_out(randn(1, 8)))
