import math

import pytest
import torch
from harness import DTYPES, assert_same, check, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import clipped_swiglu, reference, swiglu


def oracle(gate_up, swiglu_alpha=1.702, swiglu_limit=7.0, up_bias=1.0):
    half = gate_up.shape[-1] // 2
    gate, up = gate_up[..., :half], gate_up[..., half:]
    gate = torch.where(gate > swiglu_limit, swiglu_limit, gate)
    up = torch.where(up.abs() > swiglu_limit, up.sign() * swiglu_limit, up)
    return (up + up_bias) * gate * (1 + (swiglu_alpha * gate / 2).tanh()) / 2


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(clipped_swiglu, id="kernel"),
        pytest.param(reference.clipped_swiglu, id="reference", marks=pytest.mark.builtins),
    ],
)
@settings(max_examples=30)
@given(
    leading=st.lists(st.integers(1, 9), max_size=2),
    half=st.one_of(st.integers(8, 130), st.sampled_from([512, 2049])),
    constants=st.sampled_from([(1.702, 7.0, 1.0), (1.0, 10.0, 0.0), (0.5, 0.75, -2), (1, math.inf, 0)]),
    dtype=dtypes,
    layout=layouts,
)
def test_against_the_oracle(function, leading, half, constants, dtype, layout):
    options = dict(zip(("swiglu_alpha", "swiglu_limit", "up_bias"), constants, strict=True))
    check(function, oracle, {"gate_up": (5 * randn(*leading, 2 * half)).to(dtype), **options}, layout)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 2 * 20001), (13000, 2), (200, 2 * 1500), (0, 8), (4, 0)])
def test_long_rows_many_rows_and_none(shape, dtype):
    check(clipped_swiglu, oracle, {"gate_up": (5 * randn(*shape)).to(dtype)})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "layout", "options"),
    [
        ((2, 5, 67), "transposed", {}),
        ((2, 20001), "contiguous", {}),
        ((70, 130), "padded", {"swiglu_alpha": 0.5, "swiglu_limit": 3.0, "up_bias": 1.0}),
        ((0, 8), "contiguous", {}),
    ],
)
def test_gate_and_up_apart(shape, layout, options, dtype):
    def apart(gate, up, swiglu_alpha=1, swiglu_limit=math.inf, up_bias=0):
        return oracle(torch.cat([gate, up], -1), swiglu_alpha, swiglu_limit, up_bias)

    check(swiglu, apart, {name: (5 * randn(*shape)).to(dtype) for name in ("gate", "up")} | options, layout)


def test_gate_and_up_have_one_shape_and_a_wider_type_wins():
    gate, up = lay_out(randn(3, 8, dtype=torch.bfloat16)), lay_out(randn(3, 8))
    assert_same([swiglu(gate, up)], [swiglu(gate.float(), up)])
    with pytest.raises(ValueError, match=r"swiglu: up must have shape \[3, 8\], got \[1, 8\]"):
        swiglu(gate, up[:1])
    with pytest.raises(TypeError, match="no kernel takes these types together"):
        torch.ops.mindspeed_ops.swiglu_forward(gate, up, 1, 1, 1)


def test_the_gradient_passes_at_the_limit_and_stops_past_it():
    gate_up = lay_out(torch.tensor([7, 7.5, -8, 1, 1, 1, 7, -7, -7.5, math.inf])).requires_grad_()
    y = clipped_swiglu(gate_up)
    (gradient,) = torch.autograd.grad(y, gate_up, lay_out(torch.ones(5)))
    assert gradient.cpu().ne(0).int().view(2, 5).tolist() == [[1, 0, 1, 1, 1], [1, 1, 1, 0, 0]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_extreme_inputs_stay_finite_and_nan_shows(dtype):
    gate_up = torch.tensor([-6e4, 6e4, math.inf, -100, 6e4, -6e4, -math.inf, 1]).to(dtype)
    check(clipped_swiglu, oracle, {"gate_up": gate_up})
    y = clipped_swiglu(lay_out(torch.tensor([math.nan, 1, 1, 1, math.nan, 1]).to(dtype)))
    assert y.cpu().isnan().tolist() == [True, True, False]


def test_an_expanded_gradient():
    gate_up = lay_out(randn(5, 40)).requires_grad_()
    upstream = [lay_out(torch.ones(1, 1)).expand(5, 20), lay_out(torch.ones(5, 20))]
    assert_same(*(torch.autograd.grad(clipped_swiglu(gate_up), gate_up, dy) for dy in upstream))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2, 5),), ValueError, r"gate_up must have shape \[...,2\*I\], got \[2, 5\]"),
        ((torch.ones(()),), ValueError, "gate_up must have shape"),
        ((torch.ones(4).int(),), TypeError, "gate_up must be bfloat16 or .*, got int32"),
        ((torch.ones(4), "1"), TypeError, "swiglu_alpha must be a number, got str"),
        ((torch.ones(4), 1.0, -1.0), ValueError, "swiglu_limit must be zero or more, got -1.0"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"clipped_swiglu: {message}"):
        clipped_swiglu(lay_out(arguments[0]), *arguments[1:])


def test_direct_callers_are_checked():
    with pytest.raises(ValueError, match=r"gate_up must have shape \[2\*I\], got \[5\]"):
        torch.ops.mindspeed_ops.clipped_swiglu_forward(lay_out(randn(5)), 1, 1, 1)
    with pytest.raises(ValueError, match=r"dy must have shape \[3\], got \[2\]"):
        torch.ops.mindspeed_ops.clipped_swiglu_backward(lay_out(randn(2)), lay_out(randn(6)), 1, 1, 1)


@pytest.mark.parametrize(
    "function", [clipped_swiglu, pytest.param(reference.clipped_swiglu, marks=pytest.mark.builtins)]
)
def test_the_gradient_passes_at_the_limit_whatever_clamp_does(function):
    gate_up = lay_out(torch.tensor([1.5, 1.5])).requires_grad_()
    (gradient,) = torch.autograd.grad(function(gate_up, swiglu_limit=1.5), gate_up, lay_out(torch.ones(1)))
    assert gradient.cpu().tolist() == pytest.approx([2.747, 1.392], abs=1e-3)
