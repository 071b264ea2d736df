import pytest
import torch
from decoding import BF16, FP16, FP32, beside, gates, on_device
from harness import assert_accurate, check, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import gdn_beta_decay, reference


def call(*shape, dtype=BF16):
    tokens = {name: (3 * randn(*shape)).to(dtype) for name in ("b", "a")}
    return tokens | {"A_log": randn(shape[-1]), "dt_bias": randn(shape[-1], dtype=dtype)}


@st.composite
def calls(draw):
    dtype, heads = draw(dtypes), draw(st.one_of(st.integers(3, 70), st.sampled_from([512, 513, 1100])))
    leading = draw(st.sampled_from([(), (7,), (2, 150), (2, 3, 11)]))
    parameters = {name: randn(heads, dtype=draw(beside(dtype))) for name in ("A_log", "dt_bias")}
    return call(*leading, heads, dtype=dtype) | parameters


@pytest.mark.parametrize(
    "function", [gdn_beta_decay, pytest.param(reference.gdn_beta_decay, marks=pytest.mark.builtins)]
)
@settings(max_examples=40)
@given(calls(), layouts)
def test_values_and_gradients(function, arguments, layout):
    assert [output.dtype for output in check(function, gates, arguments, layout)] == [arguments["b"].dtype, FP32]


@pytest.mark.parametrize("shape", [(1, 16384, 32), (900, 512), (300, 1), (0, 32), (2, 0, 32), (5, 0)])
def test_model_shapes_full_tiles_and_empty_shapes(shape):
    check(gdn_beta_decay, gates, call(*shape))


@pytest.mark.parametrize("heads", [8, 16, 32, 64])
@pytest.mark.parametrize("tokens", [8, 1001, 1002, 1004, 1008])
def test_few_heads_whose_tokens_share_a_row(tokens, heads):
    check(gdn_beta_decay, gates, call(tokens, heads))


def test_mixed_types_are_widened():
    arguments = call(50, 8) | {"a": randn(50, 8, dtype=FP16), "A_log": randn(8, dtype=FP16)}
    assert [output.dtype for output in check(gdn_beta_decay, gates, arguments)] == [BF16, FP32]


def plain(values):
    """Gates with no parameters in the way: g is minus the softplus."""
    zero = torch.zeros(1, dtype=values.dtype)
    return {"b": values[:, None].clone(), "a": values[:, None].clone(), "A_log": zero, "dt_bias": zero}


@pytest.mark.parametrize(("value", "dtype"), [(12, FP16), (60000, FP16), (100, FP32), (2.0**100, FP32)])
def test_a_large_softplus_is_its_argument(value, dtype):
    _, g = gdn_beta_decay(**on_device(plain(torch.tensor([value], dtype=dtype))))
    assert -g.cpu().item() == pytest.approx(value, rel=1e-6)


def test_every_value_and_slope_is_accurate_relative_to_itself():
    x = torch.linspace(-80, 80, 4001)
    arguments = on_device(plain(x))
    leaves = [arguments[name].requires_grad_() for name in ("b", "a")]
    outputs = gdn_beta_decay(**arguments)
    slopes = torch.autograd.grad(outputs, leaves, [lay_out(torch.ones(4001, 1))] * 2)
    e = x.double().exp()
    expected = [e / (1 + e), -e.log1p(), e / (1 + e) ** 2, -e / (1 + e)]
    for got, wanted in zip([*outputs, *slopes], expected, strict=True):
        torch.testing.assert_close(got.detach().cpu().double()[:, 0], wanted, rtol=5e-6, atol=0)


def test_infinities_and_nan():
    inf, nan = float("inf"), float("nan")
    arguments = on_device(plain(torch.tensor([-inf, -200, 200, inf, nan])))
    leaves = [arguments[name].requires_grad_() for name in ("b", "a")]
    outputs = gdn_beta_decay(**arguments)
    slopes = torch.autograd.grad(outputs, leaves, [lay_out(torch.ones(5, 1))] * 2)
    expected = [[0, 0, 1, 1, nan], [0, 0, -200, -inf, nan], [0, 0, 0, 0, nan], [0, 0, -1, -1, nan]]
    for got, wanted in zip([*outputs, *slopes], expected, strict=True):
        torch.testing.assert_close(got.detach().cpu()[:, 0], torch.tensor(wanted), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("used", [0, 1])
def test_the_expanded_gradient_of_one_output_alone(used):
    arguments = call(40, 8, dtype=FP32)
    ours = [lay_out(value).requires_grad_() for value in arguments.values()]
    exact = [value.double().requires_grad_() for value in arguments.values()]
    gradients = torch.autograd.grad(gdn_beta_decay(*ours)[used], ours, lay_out(torch.ones(())).expand(40, 8))
    expected = torch.autograd.grad(gates(*exact)[used].sum(), exact, materialize_grads=True)
    for got, wanted in zip(gradients, expected, strict=True):
        assert_accurate(got, wanted)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": torch.tensor(1.0)}, ValueError, r"b must have shape \[...,H\], got \[\]"),
        ({"a": randn(5, 4)}, ValueError, r"a must have shape \[5, 8\], got \[5, 4\]"),
        ({"A_log": randn(1, 8)}, ValueError, r"A_log must have shape \[8\], got \[1, 8\]"),
        ({"dt_bias": None}, TypeError, "dt_bias must be a tensor, got NoneType"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match="gdn_beta_decay: " + message):
        gdn_beta_decay(**on_device(call(5, 8) | changes))
