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
    delta_rule,
    kda_gate,
    on_device,
    recurrent_call,
)
from harness import DEVICE, assert_same, dtypes, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import fused_recurrent_gated_delta_rule, fused_recurrent_kda
from mindspeed_ops.reference import fused_recurrent_kda as reference

OP = "fused_recurrent_kda"


def token_loop(
    g,
    beta,
    initial_state=None,
    A_log=None,
    dt_bias=None,
    lower_bound=None,
    use_gate_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    state_v_first=False,
    **others,
):
    def laid_out(state):
        return state.mT if state_v_first and state is not None else state

    g = kda_gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g
    beta = (1 + allow_neg_eigval) / (1 + torch.exp(-beta)) if use_beta_sigmoid_in_kernel else beta
    o, state = delta_rule(g=g, beta=beta, initial_state=laid_out(initial_state), **others)
    return o, laid_out(state)


def call(batch, length, key_heads, heads, key_dim, value_dim, offsets=None, dtype=BF16, gate=False):
    arguments = recurrent_call(batch, length, key_heads, heads, key_dim, value_dim, offsets, dtype)
    if not gate:
        return arguments | {"g": -torch.rand(batch, length, heads, key_dim).square()}
    parameters = {"A_log": randn(1, 1, heads, 1) - 1, "dt_bias": randn(heads * key_dim), "use_gate_in_kernel": True}
    return arguments | parameters | {"g": randn(batch, length, heads, key_dim)}


@st.composite
def calls(draw):
    dtype, key_heads, group = draw(dtypes), draw(st.integers(1, 2)), draw(st.integers(1, 3))
    sizes = st.one_of(st.integers(2, 70), st.sampled_from([128, 129, 256]))
    heads = (key_heads, key_heads * group, draw(sizes), draw(sizes))
    lengths = draw(st.lists(st.integers(0, 12 if heads[2] * heads[3] < 3000 else 3), min_size=1, max_size=4))
    offsets = [0, *itertools.accumulate(lengths)] if draw(st.booleans()) else None
    tokens = (1, sum(lengths)) if offsets else (len(lengths), lengths[0])
    arguments = call(*tokens, *heads, offsets, dtype, gate=draw(st.booleans()))
    v_first, sigmoid = draw(st.booleans()), draw(st.booleans())
    arguments |= {
        "g": arguments["g"].to(draw(beside(dtype))),
        "beta": arguments["beta"].to(draw(beside(dtype))),
        "scale": draw(st.sampled_from([None, 0.3])),
        "initial_state": arguments["initial_state"].mT if v_first else arguments["initial_state"],
        "output_final_state": draw(st.booleans()),
        "use_qk_l2norm_in_kernel": draw(st.booleans()),
        "use_beta_sigmoid_in_kernel": sigmoid,
        "allow_neg_eigval": sigmoid and draw(st.booleans()),
        "lower_bound": draw(st.sampled_from([None, -5])) if "use_gate_in_kernel" in arguments else None,
        "state_v_first": v_first,
    }
    return arguments | dict.fromkeys(draw(st.sets(st.sampled_from(["A_log", "dt_bias", "initial_state"]))))


@pytest.mark.parametrize("function", [fused_recurrent_kda, pytest.param(reference, marks=pytest.mark.builtins)])
@settings(max_examples=40)
@given(calls(), layouts)
def test_it_matches_the_token_loop(function, arguments, layout):
    o, state = check_values(function, token_loop, arguments, layout)
    assert o.dtype == arguments["v"].dtype
    assert state is None or (state.dtype == FP32 and state.is_contiguous())


@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize(
    ("shape", "offsets", "dtype"),
    [
        ((1, 12, 32, 32, 128, 128), None, BF16),
        ((1, 20, 1, 1, 256, 256), None, FP32),
        ((1, 300, 1, 2, 1, 1), None, FP32),
        ((1, 200, 1, 2, 16, 16), [0, 17, 17, 102, 200], FP16),
        ((1, 0, 1, 2, 8, 8), [0, 0, 0], BF16),
        ((0, 5, 1, 2, 8, 8), None, BF16),
        ((2, 5, 1, 0, 8, 8), None, BF16),
        ((2, 5, 1, 2, 8, 0), None, BF16),
    ],
)
def test_model_shapes_full_tiles_and_empty_shapes(shape, offsets, dtype, gate):
    check_values(fused_recurrent_kda, token_loop, call(*shape, offsets, dtype, gate))


def test_channels_that_forget_all_beside_those_that_forget_nothing():
    g = torch.tensor([0, -50, -float("inf"), -1e-3]).repeat(1, 30, 2, 8)
    check_values(fused_recurrent_kda, token_loop, call(1, 30, 1, 2, 32, 32, dtype=FP32) | {"g": g})


def test_one_decay_for_all_channels_is_the_delta_rule():
    arguments = on_device(recurrent_call(2, 9, 2, 4, 40, 72))
    g = arguments["g"][..., None].expand(2, 9, 4, 40)
    assert_same(fused_recurrent_kda(**arguments | {"g": g}), fused_recurrent_gated_delta_rule(**arguments))


def test_a_sequence_in_parts_equals_it_whole_under_the_old_name_of_the_layout_too():
    arguments = on_device(call(2, 12, 2, 4, 40, 72, gate=True))
    whole, final = fused_recurrent_kda(**arguments)
    state = arguments["initial_state"].mT
    for begin, end in itertools.pairwise([0, 10, 11, 12]):
        part = {name: arguments[name][:, begin:end] for name in ("q", "k", "v", "g", "beta")}
        o, state = fused_recurrent_kda(**arguments | part | {"initial_state": state}, transpose_state_layout=True)
        assert_same([o], [whole[:, begin:end]])
    assert_same([state.mT], [final])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"g": randn(1, 5, 4), "use_gate_in_kernel": False, "A_log": None, "dt_bias": None},
            r"g must have shape \[1, 5, 4, 8\], got \[1, 5, 4\]",
        ),
        ({"A_log": randn(2)}, "A_log must have 4 elements"),
        ({"state_v_first": True}, r"initial_state must have shape \[1, 4, 6, 8\], got \[1, 4, 8, 6\]"),
        ({"allow_neg_eigval": True}, "allow_neg_eigval doubles the sigmoid"),
        ({"ssm_state_indices": torch.tensor([0])}, "ssm_state_indices is not supported"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=f"{OP}: {message}"):
        fused_recurrent_kda(**on_device(call(1, 5, 2, 4, 8, 6, gate=True) | changes))


@pytest.mark.skipif(DEVICE != "cpu", reason="only CPU tensors have their contents checked")
@pytest.mark.parametrize("function", [fused_recurrent_kda, reference])
def test_bad_offsets_raise_on_the_cpu(function):
    with pytest.raises(ValueError, match=f"{OP}: cu_seqlens must"):
        function(**call(1, 100, 1, 2, 8, 8, BAD_OFFSETS[0]))
