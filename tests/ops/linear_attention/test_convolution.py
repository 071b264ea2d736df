import itertools
import os

import pytest
import torch
from harness import DEVICE, DTYPES, assert_accurate, assert_same, check, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import causal_conv1d, reference

BF16, FP16, FP32 = DTYPES


def oracle(
    x, weight, bias=None, residual=None, initial_state=None, activation=None, cu_seqlens=None, output_final_state=False
):
    """One sequence at a time, on its inputs with the state laid before them."""
    taps, channels = weight.shape
    sequences = list(x) if cu_seqlens is None else [x[0, a:b] for a, b in itertools.pairwise(cu_seqlens.tolist())]
    outputs, states = [x.flatten(0, 1)[:0]], [x.flatten()[:0].view(0, channels, taps)]
    for index, tokens in enumerate(sequences):
        before = x.new_zeros(taps, channels) if initial_state is None else initial_state[index].T
        extended = torch.cat([before, tokens])
        outputs.append(torch.einsum("tdw,wd->td", extended.unfold(0, taps, 1)[1:], weight))
        states.append(extended[-taps:].T[None])
    z = torch.cat(outputs).view(x.shape) + (0 if bias is None else bias)
    y = (z / (1 + (-z).exp()) if activation else z) + (0 if residual is None else residual)
    return y, torch.cat(states) if output_final_state else None


@st.composite
def calls(draw):
    dtype, taps = draw(dtypes), draw(st.integers(1, 8))
    channels = draw(st.one_of(st.integers(3, 70), st.sampled_from([256, 257, 300, 768, 1030])))
    lengths = draw(st.lists(st.one_of(st.integers(0, 9), st.integers(10, 200)), min_size=1, max_size=8))
    if draw(st.booleans()):
        offsets = torch.tensor(
            [0, *itertools.accumulate(lengths)], dtype=draw(st.sampled_from([torch.int32, torch.int64]))
        )
        shape = (1, sum(lengths), channels)
    else:
        offsets, shape = None, (len(lengths), lengths[0], channels)

    def maybe(*shape, dtype=dtype):
        return randn(*shape, dtype=dtype) if draw(st.booleans()) else None

    return {
        "x": randn(*shape, dtype=dtype),
        "weight": randn(taps, channels, dtype=draw(st.sampled_from([dtype, FP32]))),
        "bias": maybe(channels, dtype=draw(st.sampled_from([dtype, FP32]))),
        "residual": maybe(*shape),
        "initial_state": maybe(len(lengths), channels, taps),
        "activation": draw(st.sampled_from([None, "silu", "swish"])),
        "cu_seqlens": offsets,
        "output_final_state": draw(st.booleans()),
    }


@settings(max_examples=300)
@given(calls(), layouts)
def test_causal_conv1d(arguments, layout):
    outputs = check(causal_conv1d, oracle, arguments, layout)
    assert {output.dtype for output in outputs if output is not None} == {arguments["x"].dtype}


@pytest.mark.builtins
@given(calls())
def test_the_reference_matches_the_oracle(arguments):
    check(reference.causal_conv1d, oracle, arguments)


def full_call(shape, taps=4, offsets=None, dtype=BF16):
    count = shape[0] if offsets is None else len(offsets) - 1
    return {
        "x": randn(*shape, dtype=dtype),
        "weight": randn(taps, shape[2], dtype=dtype),
        "bias": randn(shape[2], dtype=dtype),
        "initial_state": randn(count, shape[2], taps, dtype=dtype),
        "activation": "silu",
        "cu_seqlens": offsets and torch.tensor(offsets),
        "output_final_state": True,
    }


@pytest.mark.parametrize(
    ("shape", "offsets"),
    [
        ((1, 64, 3072), None),
        ((1, 300, 8192), None),
        ((1, 4096, 512), [0, 175, 1024, 2764, 4096]),
        ((1, 200, 64), [*range(80), 200]),
        ((1, 0, 40), [0, 0, 0]),
        ((3, 0, 40), None),
        ((0, 5, 40), None),
        ((2, 5, 0), None),
    ],
)
def test_model_shapes_and_empty_ones(shape, offsets):
    arguments = full_call(shape, offsets=offsets)
    check(causal_conv1d, oracle, arguments)


@pytest.mark.parametrize("taps", [2, 4, 8])
def test_a_sequence_may_end_anywhere_near_a_slice_boundary(taps):
    # 96 tokens make three slices of 32.
    for end in range(32 - taps - 1, 32 + taps + 2):
        check(causal_conv1d, oracle, full_call((1, 96, 8), taps, [0, end, end, end + 1, 64, 64, 96], FP32))


def test_a_float32_state_beside_bf16_tokens():
    arguments = {**full_call((2, 20, 40)), "initial_state": randn(2, 40, 4)}
    assert [output.dtype for output in check(causal_conv1d, oracle, arguments)] == [BF16, BF16]


def column(*values):
    return lay_out(torch.tensor(values, dtype=FP32).view(1, -1, 1))


def test_sequences_do_not_leak_into_each_other():
    y, state = causal_conv1d(
        column(1, 2, 3, 4, 5), lay_out(torch.ones(4, 1)), cu_seqlens=lay_out(torch.tensor([0, 2, 5]))
    )
    assert y.cpu().flatten().tolist() == [1, 3, 3, 7, 12]
    assert state is None


def test_a_gradient_on_the_final_state_alone():
    x, state = column(4).requires_grad_(), column(0, 1, 2, 3).view(1, 1, 4).requires_grad_()
    y, final = causal_conv1d(x, lay_out(torch.ones(4, 1)), initial_state=state, output_final_state=True)
    dx, dstate = torch.autograd.grad(final, [x, state], column(5, 10, 20, 30).view(1, 1, 4))
    results = [value.cpu().flatten().tolist() for value in (y, final, dx, dstate)]
    assert results == [[10], [1, 2, 3, 4], [30], [0, 5, 10, 20]]


def test_two_parts_joined_by_the_state_equal_the_whole():
    x, weight = lay_out(randn(2, 50, 40)).requires_grad_(), lay_out(randn(4, 40)).requires_grad_()
    upstream = lay_out(randn(2, 50, 40))
    whole, _ = causal_conv1d(x, weight, activation="silu")
    head, state = causal_conv1d(x[:, :2], weight, activation="silu", output_final_state=True)
    parts = torch.cat([head, causal_conv1d(x[:, 2:], weight, initial_state=state, activation="silu")[0]], dim=1)
    assert_same([parts], [whole])
    for got, expected in zip(*(torch.autograd.grad(y, [x, weight], upstream) for y in (parts, whole)), strict=True):
        assert_accurate(got, expected.cpu().double())


def test_a_nan_stays_in_its_sequence():
    x = randn(1, 100, 20)
    x[0, 39] = float("nan")
    x = lay_out(x).requires_grad_()
    y, _ = causal_conv1d(
        x, lay_out(randn(4, 20)), activation="silu", cu_seqlens=lay_out(torch.tensor([0, 38, 40, 100]))
    )
    (dx,) = torch.autograd.grad(y, x, lay_out(torch.ones(1, 100, 20)))
    assert y.cpu()[0].isnan().any(-1).nonzero().flatten().tolist() == [39]
    assert dx.cpu()[0].isnan().any(-1).nonzero().flatten().tolist() == [38, 39]


@pytest.mark.builtins
def test_a_width_past_the_limit_runs_the_reference_and_says_why(monkeypatch):
    arguments = full_call((2, 20, 8), taps=9)
    with pytest.raises(RuntimeError, match=r"causal_conv1d has no kernel .* W from 1 to 8"):
        check(causal_conv1d, oracle, arguments)
    monkeypatch.setenv("MINDSPEED_OPS_STRICT", "0")
    with pytest.warns(RuntimeWarning, match="causal_conv1d runs its PyTorch reference: the kernels take W from 1 to 8"):
        check(causal_conv1d, oracle, arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": randn(5, 8)}, ValueError, r"x must have shape \[B,T,D\], got \[5, 8\]"),
        ({"weight": randn(8, 4)}, ValueError, r"weight must have shape \[W, 8\], got \[8, 4\]; transpose it"),
        (
            {"initial_states": randn(1, 8, 3)},
            ValueError,
            "initial_states is not supported, and must be None, got a tensor",
        ),
        ({"return_final_states": True}, ValueError, "return_final_states is not supported"),
        ({"dilation": 2}, ValueError, "dilation is not supported, and must be 1, got 2"),
        ({"cp_context": object()}, ValueError, "cp_context is not supported"),
        ({"seq_idx": torch.zeros(1, 4).int()}, ValueError, r"seq_idx must have shape \[1, 5\]"),
        ({"seq_idx": torch.zeros(1, 5).int(), "output_final_state": True}, ValueError, "seq_idx does not say how many"),
        ({"bias": randn(4)}, ValueError, r"bias must have shape \[8\], got \[4\]"),
        ({"initial_state": randn(1, 8, 3)}, ValueError, r"initial_state must have shape \[1, 8, 4\], got \[1, 8, 3\]"),
        ({"activation": "relu"}, ValueError, "activation must be one of None, 'silu', 'swish', got 'relu'"),
        ({"cu_seqlens": torch.tensor([0.0, 5.0])}, TypeError, "cu_seqlens must be int32 or int64, got float32"),
        ({"cu_seqlens": torch.tensor([0])}, ValueError, "cu_seqlens must run from 0 to the token count, got 1 entries"),
        (
            {"x": randn(2, 5, 8), "cu_seqlens": torch.tensor([0, 10])},
            ValueError,
            "with cu_seqlens, the batch must be 1",
        ),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"x": randn(1, 5, 8), "weight": randn(4, 8), **changes}
    with pytest.raises(error, match="causal_conv1d: " + message):
        causal_conv1d(**{name: lay_out(v) if torch.is_tensor(v) else v for name, v in arguments.items()})


BAD_OFFSETS = [[0, 60, 40, 100], [3, 50, 100], [0, 50, 99], [0, 2**40, 100], [0, -(2**40), 100], [0, 50, 101]]


@pytest.mark.skipif(DEVICE != "cpu", reason="only CPU tensors have their contents checked")
@pytest.mark.parametrize("offsets", BAD_OFFSETS)
@pytest.mark.parametrize("function", [causal_conv1d, reference.causal_conv1d])
def test_bad_offsets_raise_on_the_cpu(function, offsets):
    with pytest.raises(ValueError, match="causal_conv1d: cu_seqlens must"):
        function(randn(1, 100, 8), randn(4, 8), cu_seqlens=torch.tensor(offsets))


@pytest.mark.skipif(DEVICE != "npu", reason="CPU tensors raise instead")
@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_bad_offsets_are_clamped_on_the_npu(offsets):
    clamped = torch.tensor([0, *itertools.accumulate((min(max(end, 0), 100) for end in offsets[1:-1]), max), 100])
    check(causal_conv1d, lambda **call: oracle(**{**call, "cu_seqlens": clamped}), full_call((1, 100, 8), 4, offsets))


def test_the_kernel_refuses_a_width_past_the_limit():
    with pytest.raises(RuntimeError, match="aclnnMindspeedCausalConv1dGetWorkspaceSize failed with status"):
        torch.ops.mindspeed_ops.causal_conv1d_forward(lay_out(randn(1, 5, 8)), lay_out(randn(9, 8)))


def labelled_oracle(x, weight, bias, residual, activation, seq_idx):
    runs = [run for row in seq_idx.tolist() for run in (len(list(group)) for _, group in itertools.groupby(row))]
    offsets = torch.tensor([0, *itertools.accumulate(runs)])
    y = oracle(x.flatten(0, 1)[None], weight, bias, None, None, activation, offsets)[0].view(x.shape)
    return y * (seq_idx >= 0)[..., None] + (0 if residual is None else residual), None


@pytest.mark.parametrize("function", [causal_conv1d, pytest.param(reference.causal_conv1d, marks=pytest.mark.builtins)])
@settings(max_examples=60)
@given(calls(), layouts, st.sampled_from([0.02, 0.3, 1]), st.sampled_from([torch.int32, torch.int64]))
def test_seq_idx(function, arguments, layout, rate, dtype):
    """The labels come back after a while, run across rows, and are sometimes those of padding."""
    shape = arguments["x"].shape[:2]
    labels = ((torch.rand(shape.numel()) < rate).cumsum(0) % 4 - 1).roll(7).view(shape).to(dtype)
    kept = {name: arguments[name] for name in ("x", "weight", "bias", "residual", "activation")}
    check(function, labelled_oracle, kept | {"seq_idx": labels}, layout)


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [(None, [1, 2, 3, 1, 2, 3]), pytest.param([0, 5, 6], [1, 2, 3, 1, 2, 1], marks=pytest.mark.builtins)],
)
def test_seq_idx_restarts_the_window_and_so_does_cu_seqlens_beside_it(offsets, expected):
    ones, labels = lay_out(torch.ones(1, 6, 1)), lay_out(torch.tensor([[0, 0, 0, 1, 1, 1]]))
    y, _ = causal_conv1d(ones, ones[0, :4], cu_seqlens=offsets and lay_out(torch.tensor(offsets)), seq_idx=labels)
    assert y.cpu().flatten().tolist() == expected


@pytest.mark.skipif(os.environ.get("MINDSPEED_OPS_CHECK") == "1", reason="it takes too long in checked mode")
@pytest.mark.builtins
def test_a_long_sum_of_one_sign_stays_within_the_documented_bound():
    tokens = 16384
    x, weight, bias = lay_out(torch.zeros(1, tokens, 2048)), lay_out(torch.ones(1, 2048)), lay_out(torch.zeros(2048))
    y, _ = causal_conv1d(x, weight, bias.requires_grad_())
    (dbias,) = torch.autograd.grad(y, bias, lay_out(torch.full(y.shape, 0.1)))
    assert (dbias.cpu().double() / (0.1 * tokens) - 1).abs().max() < 1e-8 * tokens
