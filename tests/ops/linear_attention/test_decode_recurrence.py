import itertools

import pytest
import torch
from decoding import (
    BAD_OFFSETS,
    BF16,
    FP16,
    FP32,
    beside,
    check_values,
    clamped,
    delta_rule,
    index_types,
    on_device,
    recurrent_call,
    unit,
)
from harness import DEVICE, assert_accurate, assert_same, dtypes, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import fused_recurrent_gated_delta_rule as recurrent
from mindspeed_ops.reference import fused_recurrent_gated_delta_rule as reference

OP = "fused_recurrent_gated_delta_rule"


@st.composite
def calls(draw):
    dtype, key_heads, group = draw(dtypes), draw(st.integers(1, 2)), draw(st.integers(1, 3))
    sizes = st.one_of(st.integers(2, 70), st.sampled_from([128, 129, 200, 256]))
    key_dim, value_dim = draw(sizes), draw(sizes)
    lengths = draw(st.lists(st.integers(0, 20 if key_dim * value_dim < 3000 else 4), min_size=1, max_size=5))
    heads = (key_heads, key_heads * group, key_dim, value_dim)
    if draw(st.booleans()):
        call = recurrent_call(1, sum(lengths), *heads, [0, *itertools.accumulate(lengths)], dtype)
        call["cu_seqlens"] = call["cu_seqlens"].to(draw(index_types))
    else:
        call = recurrent_call(len(lengths), lengths[0], *heads, None, dtype)
    return call | {
        "g": call["g"].to(draw(beside(dtype))),
        "beta": call["beta"].to(draw(beside(dtype))),
        "scale": draw(st.sampled_from([None, 0.3, 1])),
        "initial_state": call["initial_state"] if draw(st.booleans()) else None,
        "output_final_state": draw(st.booleans()),
        "use_qk_l2norm_in_kernel": draw(st.booleans()),
    }


@pytest.mark.parametrize("function", [recurrent, pytest.param(reference, marks=pytest.mark.builtins)])
@settings(max_examples=40)
@given(calls(), layouts)
def test_it_matches_the_token_loop(function, arguments, layout):
    o, state = check_values(function, delta_rule, arguments, layout)
    assert o.dtype == arguments["v"].dtype
    assert state is None or state.dtype == FP32


@pytest.mark.parametrize(
    ("shape", "offsets", "dtype"),
    [
        ((1, 17, 16, 32, 128, 128), None, BF16),
        ((1, 20, 1, 1, 256, 256), None, FP32),
        ((1, 20, 5, 25, 128, 128), None, FP32),
        ((1, 300, 1, 2, 1, 1), None, FP32),
        ((1, 3, 1, 1, 16, 300), None, FP16),
        ((1, 400, 1, 2, 16, 16), [0, 17, 102, 276, 400], BF16),
        ((1, 100, 1, 2, 16, 16), [*range(80), 100, 100], BF16),
        ((1, 0, 1, 2, 8, 8), [0, 0, 0], BF16),
        ((1, 0, 1, 2, 8, 8), [0], BF16),
        ((3, 0, 1, 2, 8, 8), None, BF16),
        ((0, 5, 1, 2, 8, 8), None, BF16),
        ((2, 5, 1, 0, 8, 8), None, BF16),
        ((2, 5, 1, 2, 8, 0), None, BF16),
    ],
)
def test_model_shapes_full_tiles_and_empty_shapes(shape, offsets, dtype):
    check_values(recurrent, delta_rule, recurrent_call(*shape, offsets, dtype))


@pytest.mark.parametrize(("length", "g"), [(8, -20.0), (128, 0.0), (4, -float("inf"))])
def test_a_gate_that_forgets_all_or_nothing(length, g):
    arguments = recurrent_call(1, length, 1, 2, 32, 32, dtype=FP32) | {"g": torch.full((1, length, 2), g)}
    check_values(recurrent, delta_rule, arguments)


def test_one_unit_vector_as_every_key_returns_v():
    keys, v = unit(randn(128)).expand(1, 64, 1, 128), randn(1, 64, 1, 128)
    arguments = {"q": keys, "k": keys, "v": v, "g": torch.zeros(1, 64, 1), "beta": torch.ones(1, 64, 1), "scale": 1}
    assert_accurate(recurrent(**on_device(arguments))[0], v.double())


def test_an_empty_sequence_keeps_its_initial_state():
    arguments = recurrent_call(1, 5, 1, 2, 16, 24, [0, 3, 3, 5])
    _, states = check_values(recurrent, delta_rule, arguments)
    assert torch.equal(states.cpu()[1], arguments["initial_state"][1])


def test_a_prefill_and_then_single_tokens_equal_one_long_prefill():
    arguments = on_device(recurrent_call(2, 24, 2, 4, 40, 72))
    whole, final = recurrent(**arguments)
    state = arguments["initial_state"]
    for begin, end in itertools.pairwise([0, *range(17, 25)]):
        part = {name: arguments[name][:, begin:end] for name in ("q", "k", "v", "g", "beta")}
        o, state = recurrent(**arguments | part | {"initial_state": state})
        assert_same([o], [whole[:, begin:end]])
    assert_same([state], [final])


def test_a_nan_stays_in_its_sequence_and_head():
    arguments = recurrent_call(1, 100, 2, 2, 20, 20, [0, 38, 41, 100])
    arguments["k"][0, 39, 1, 3] = float("nan")
    o, states = recurrent(**on_device(arguments))
    assert o.cpu()[0].isnan().any(-1).nonzero().tolist() == [[39, 1], [40, 1]]
    assert states.cpu().flatten(2).isnan().any(-1).nonzero().tolist() == [[1, 1]]


def test_mixed_types_are_widened():
    arguments = recurrent_call(2, 5, 1, 2, 16, 24)
    arguments |= {"q": arguments["q"].half(), "initial_state": arguments["initial_state"].bfloat16()}
    assert [output.dtype for output in check_values(recurrent, delta_rule, arguments)] == [BF16, FP32]


@pytest.mark.parametrize("output", [0, 1])
def test_a_backward_raises(output):
    arguments = on_device(recurrent_call(1, 3, 1, 1, 8, 8))
    arguments["g"].requires_grad_()
    result = recurrent(**arguments)[output]
    with pytest.raises(RuntimeError, match=f"derivative for mindspeed_ops::{OP} is not implemented"):
        result.backward(result.detach())


@pytest.mark.builtins
def test_past_the_limit_the_reference_runs_and_says_why(monkeypatch):
    monkeypatch.setenv("MINDSPEED_OPS_STRICT", "0")
    with pytest.warns(RuntimeWarning, match=f"{OP} runs its PyTorch reference: the kernels take K from 1 to 256"):
        check_values(recurrent, delta_rule, recurrent_call(1, 3, 1, 1, 257, 8))


@pytest.mark.parametrize("heads", [(1, 1, 257, 8), (2, 3, 8, 8), (0, 1, 8, 8), (1, 1, 0, 8)])
def test_the_kernel_refuses_heads_that_do_not_fit(heads):
    q, k, v, g, beta, *_ = on_device(recurrent_call(1, 3, *heads)).values()
    with pytest.raises((RuntimeError, ValueError), match=r"tiling refused|v must have shape"):
        torch.ops.mindspeed_ops.fused_recurrent_gated_delta_rule_kernel(q, k, v, g, beta, None, None, 1.0, False, False)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": randn(5, 2, 8)}, ValueError, r"q must have shape \[B,T,Hk,K\], got \[5, 2, 8\]"),
        ({"k": randn(1, 5, 4, 8)}, ValueError, r"k must have shape \[1, 5, 2, 8\], got \[1, 5, 4, 8\]"),
        ({"q": randn(1, 5, 2, 0), "k": randn(1, 5, 2, 0)}, ValueError, "q must have Hk and K above zero"),
        ({"v": randn(1, 5, 3, 6)}, ValueError, r"v must have shape \[1, 5, G\*2, V\], got"),
        ({"v": randn(1, 4, 4, 6)}, ValueError, r"v must have shape \[1, 5, G\*2, V\]"),
        ({"g": randn(1, 5, 2)}, ValueError, r"g must have shape \[1, 5, 4\], got \[1, 5, 2\]"),
        ({"beta": None}, TypeError, "beta must be a tensor, got NoneType"),
        ({"scale": "1"}, TypeError, "scale must be a number, got str"),
        ({"initial_state": randn(1, 4, 6, 8)}, ValueError, r"initial_state must have shape \[1, 4, 8, 6\], got"),
        ({"cu_seqlens": torch.tensor([0, 2, 5])}, ValueError, r"initial_state must have shape \[2, 4, 8, 6\], got"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=f"{OP}: {message}"):
        recurrent(**on_device(recurrent_call(1, 5, 2, 4, 8, 6) | changes))


@pytest.mark.skipif(DEVICE != "cpu", reason="only CPU tensors have their contents checked")
@pytest.mark.parametrize("offsets", BAD_OFFSETS)
@pytest.mark.parametrize("function", [recurrent, reference])
def test_bad_offsets_raise_on_the_cpu(function, offsets):
    with pytest.raises(ValueError, match=f"{OP}: cu_seqlens must"):
        function(**recurrent_call(1, 100, 1, 2, 8, 8, offsets))


@pytest.mark.skipif(DEVICE != "npu", reason="CPU tensors raise instead")
@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_bad_offsets_are_clamped_on_the_npu(offsets):
    arguments = recurrent_call(1, 100, 1, 2, 8, 8, offsets)
    check_values(recurrent, lambda **call: delta_rule(**call | {"cu_seqlens": clamped(offsets)}), arguments)
