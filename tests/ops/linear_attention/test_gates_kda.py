import pytest
import torch
from decoding import BF16, FP32, kda_gate, on_device
from harness import assert_accurate, check, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import fused_kda_gate, reference

bounds = pytest.mark.parametrize("bound", [None, -5.0])


def call(*shape, dtype=BF16, bound=None):
    heads, channels = shape[-2:]
    g = (3 * randn(*shape)).to(dtype)
    return {"g": g, "A_log": randn(1, 1, heads, 1) / 2, "dt_bias": randn(heads * channels), "lower_bound": bound}


@st.composite
def calls(draw):
    heads, channels = draw(st.integers(3, 7)), draw(st.one_of(st.integers(4, 70), st.sampled_from([128, 513])))
    leading = draw(st.sampled_from([(), (7,), (2, 50), (2, 3, 5)]))
    arguments = call(*leading, heads, channels, dtype=draw(dtypes), bound=draw(st.sampled_from([None, -5])))
    for name in ("A_log", "dt_bias"):
        arguments[name] = arguments[name].to(draw(dtypes)) if draw(st.integers(0, 3)) else None
    return arguments | {"output_dtype": draw(st.one_of(dtypes, st.none()))}


@pytest.mark.parametrize(
    "function", [fused_kda_gate, pytest.param(reference.fused_kda_gate, marks=pytest.mark.builtins)]
)
@settings(max_examples=30)
@given(calls(), layouts)
def test_values_and_gradients(function, arguments, layout):
    (y,) = check(function, kda_gate, arguments, layout)
    assert y.dtype == (arguments["output_dtype"] or arguments["g"].dtype)


@bounds
@pytest.mark.parametrize("shape", [(1, 130, 32, 128), (1500, 3, 1), (9, 2, 1100), (0, 4, 8), (2, 0, 4, 8), (5, 0, 8)])
def test_model_shapes_full_tiles_and_empty_shapes(shape, bound):
    assert check(fused_kda_gate, kda_gate, call(*shape, bound=bound))[0].dtype == FP32


@bounds
def test_every_value_and_slope_is_accurate_relative_to_itself(bound):
    x = torch.linspace(-80, 80, 4001)
    g = lay_out(x[None]).requires_grad_()
    y = fused_kda_gate(g, lower_bound=bound)
    (slope,) = torch.autograd.grad(y, g, lay_out(torch.ones(1, 4001)))
    e = x.double().exp()
    expected = [-e.log1p(), -e / (1 + e)] if bound is None else [bound * e / (1 + e), bound * e / (1 + e) ** 2]
    for got, wanted in zip([y, slope], expected, strict=True):
        torch.testing.assert_close(got.detach().cpu().double()[0], wanted, rtol=5e-6, atol=0)


@pytest.mark.parametrize(("bound", "expected"), [(None, [0, 0, -200, -float("inf")]), (-5.0, [0, 0, -5, -5])])
def test_extreme_arguments(bound, expected):
    g = lay_out(torch.tensor([[-float("inf"), -200, 200, float("inf")]]))
    assert fused_kda_gate(g, lower_bound=bound).cpu()[0].tolist() == expected


def test_a_constant_gradient_sums_accurately_over_many_tokens():
    arguments = on_device(call(16384, 48, 1, dtype=FP32) | {"g": torch.zeros(16384, 48, 1)})
    leaves = [arguments[name].requires_grad_() for name in ("A_log", "dt_bias")]
    got = torch.autograd.grad(fused_kda_gate(**arguments), leaves, lay_out(torch.ones(16384, 48, 1)))
    exact = [leaf.detach().cpu().double().requires_grad_() for leaf in leaves]
    expected = torch.autograd.grad(16384 * kda_gate(torch.zeros(48, 1).double(), *exact).sum(), exact)
    for gradient, wanted in zip(got, expected, strict=True):
        assert_accurate(gradient, wanted)


@pytest.mark.parametrize("doubled", [False, True])
def test_the_sigmoid_of_beta(doubled):
    arguments = {"beta": randn(2, 70, 6, dtype=BF16), "allow_neg_eigval": doubled}

    def beta_sigmoid(beta, allow_neg_eigval):
        return fused_kda_gate(beta.unsqueeze(-2), lower_bound=1.0 + allow_neg_eigval).squeeze(-2)

    check(beta_sigmoid, lambda beta, allow_neg_eigval: (1 + allow_neg_eigval) / (1 + (-beta).exp()), arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"g": randn(8)}, ValueError, r"g must have shape \[...,H,K\], got \[8\]"),
        ({"g": randn(5, 32)}, ValueError, r"A_log must have 5 elements, one for each head of g \[5, 32\], got shape"),
        ({"dt_bias": randn(4)}, ValueError, "dt_bias must have 32 elements, one for each head and channel"),
        ({"lower_bound": "-5"}, TypeError, "lower_bound must be a number, got str"),
        ({"output_dtype": torch.int32}, ValueError, "output_dtype must be one of"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match="fused_kda_gate: " + message):
        fused_kda_gate(**on_device(call(5, 4, 8) | changes))
