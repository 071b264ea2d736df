import math

import pytest
import torch
from harness import check, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import reference, situ_glu

REFERENCE = pytest.param(reference.situ_glu, id="reference", marks=pytest.mark.builtins)
both = pytest.mark.parametrize("function", [pytest.param(situ_glu, id="kernel"), REFERENCE])


def oracle(gate_up, beta=1.0, linear_beta=None):
    def cap(x, bound):
        return x if bound is None else bound * (x / bound).sinh() / (x / bound).cosh()

    width = gate_up.shape[-1] // 2
    gate, up = gate_up[..., :width], gate_up[..., width:]
    return cap(gate, beta) * cap(up, linear_beta) / (1 + (-gate).exp())


@both
@settings(max_examples=30)
@given(
    leading=st.lists(st.integers(0, 9), max_size=2),
    width=st.sampled_from([0, 5, 16, 65, 700]),
    beta=st.sampled_from([1.0, 4.0, 1000.0]),
    linear_beta=st.sampled_from([None, 1.0, 25.0]),
    dtype=dtypes,
    layout=layouts,
)
def test_against_the_oracle(function, leading, width, beta, linear_beta, dtype, layout):
    arguments = {"gate_up": (2 * randn(*leading, 2 * width)).to(dtype), "beta": beta, "linear_beta": linear_beta}
    check(function, oracle, arguments, layout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("rows", "width"), [(3, 9001), (70, 3072), (2000, 8)])
def test_many_tiles(rows, width, dtype):
    check(situ_glu, oracle, {"gate_up": randn(rows, 2 * width, dtype=dtype), "beta": 4.0, "linear_beta": 25.0})


@pytest.mark.parametrize("size", [1e-8, 1e-3, 0.04, 0.05, 0.06, 8])
def test_nothing_cancels_near_zero_or_near_the_bound(size):
    gate_up = size * (1 + 0.1 * randn(8, 200)) * randn(8, 200).sign()
    check(situ_glu, oracle, {"gate_up": gate_up, "linear_beta": 1.0})


@both
def test_infinities_are_capped_and_nan_passes(function):
    gate_up = lay_out(torch.tensor([[math.inf, -math.inf], [-math.inf, 1], [1e30, 1e30], [math.nan, 1], [1, math.nan]]))
    y = function(gate_up.requires_grad_(), 4.0, 25.0)
    torch.testing.assert_close(
        y.detach().cpu(), torch.tensor([[-100], [0], [100], [math.nan], [math.nan]]), equal_nan=True
    )
    (gradient,) = torch.autograd.grad(y, gate_up, lay_out(torch.ones(5, 1)))
    torch.testing.assert_close(gradient.cpu()[:3], torch.zeros(3, 2))


@pytest.mark.parametrize(
    ("width", "options", "error", "message"),
    [
        (5, {}, ValueError, "gate_up must have shape"),
        (4, {"beta": 0}, ValueError, "beta must be above zero, .* got 0"),
        (4, {"beta": math.inf}, ValueError, "beta must be above zero, .* got inf"),
        (4, {"beta": None}, TypeError, "beta must be a number, got NoneType"),
        (4, {"linear_beta": math.nan}, ValueError, "linear_beta must be above zero, .* got nan"),
    ],
)
def test_bad_arguments(width, options, error, message):
    with pytest.raises(error, match=f"situ_glu: {message}"):
        situ_glu(lay_out(randn(2, width)), **options)


@pytest.mark.parametrize("bounds", [(0.0, None), (1.0, 0.0)])
def test_direct_callers_are_checked_too(bounds):
    with pytest.raises(ValueError, match="beta and linear_beta must be above zero, got 0"):
        torch.ops.mindspeed_ops.situ_glu_forward(lay_out(randn(2, 4)), *bounds)
