"""How the backward divides its work: shares, tasks, steps and tiles, and the choice between one pass and two."""

import contextlib

import attention_oracle as oracle
import pytest
import torch
from attention_oracle import GRADIENT_ERROR, assert_near, check, offsets_of, packed_inputs
from harness import DEVICE, assert_same, lay_out, randn

import mindspeed_ops
from mindspeed_ops import flash_attn_varlen_func, sim

on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="it asks the simulator")
CAUSAL = {"causal": True}


@contextlib.contextmanager
def cores(count):
    """With few cores, small inputs have whole tasks."""
    mindspeed_ops.set_num_cores(count)
    try:
        yield
    finally:
        mindspeed_ops.set_num_cores(None)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "dims", "options"),
    [
        pytest.param([700], [700], (1, 1), (16, 16), CAUSAL, id="tiles that are left out"),
        pytest.param([400], [1100], (3, 1), (24, 40), CAUSAL, id="tasks that cut a token"),
        pytest.param([900], [900], (1, 1), (8, 8), {"window_size": (70, 150)}, id="a window that moves on"),
        pytest.param([600], [150], (2, 1), (8, 8), CAUSAL, id="tasks without keys"),
        pytest.param([90, 0, 7, 130], [40, 9, 300, 130], (8, 2), (16, 8), CAUSAL, id="shares of several sequences"),
        pytest.param([170], [530], (4, 1), (128, 128), CAUSAL, id="all of L1"),
        pytest.param([150], [400], (4, 1), (200, 136), CAUSAL, id="two halves of channels"),
        pytest.param([200], [400], (4, 1), (192, 128), {}, id="three tiles of two halves"),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)])
def test_one_pass(queries, keys, heads, dims, options, dtype):
    with cores(2):
        check(flash_attn_varlen_func, oracle.packed, packed_inputs(queries, keys, heads, dims, dtype, 3) | options)


@pytest.mark.parametrize("scale", [0.0, 1e-5, 2**-9, -(2**-9), 2**9, 1e5])
def test_scales_at_and_past_what_float16_scores_hold(scale):
    arguments = packed_inputs([40], [150])
    arguments["q"] *= 0.25 / abs(scale or 1)
    check(flash_attn_varlen_func, oracle.packed, arguments | CAUSAL | {"softmax_scale": scale})


def test_logits_far_from_zero():
    """The cube must subtract an lse of 500 to within a thousandth."""
    arguments = packed_inputs([40], [150], dims=(64, 16))
    arguments["q"][..., 0] = arguments["k"][..., 0] = 64
    leaves = [arguments[name] for name in "qkv"]
    ours, exact = [lay_out(x).detach().requires_grad_() for x in leaves], [x.double().requires_grad_() for x in leaves]
    rest, upstream = list(oracle.on_device(arguments).values())[3:], randn(40, 4, 16, dtype=torch.bfloat16)
    (dv,) = torch.autograd.grad(flash_attn_varlen_func(*ours, *rest), ours[2], lay_out(upstream))
    (wanted,) = torch.autograd.grad(oracle.one_sequence(*exact)[0], exact[2], upstream.double())
    assert_near(dv, wanted, GRADIENT_ERROR / 2, "dv")


def backward(arguments, context=contextlib.nullcontext):
    leaves = [arguments[name].requires_grad_() for name in "qkv"]
    out = flash_attn_varlen_func(**arguments)
    with context() as profile:
        return torch.autograd.grad(out, leaves, out.detach()), profile


def launches(arguments):
    """The gradients, and the kernels that the backward launches."""
    with sim.checked(False):
        gradients, profile = backward(arguments, sim.profile)
    return gradients, profile.kernels


@on_the_host
def test_few_rows_on_many_keys_take_two_passes():
    arguments = packed_inputs([30, 0, 9], [1400, 5, 1700], (6, 3), (24, 8), spare=3) | CAUSAL
    check(flash_attn_varlen_func, oracle.packed, dict(arguments))
    assert not any("OnePass" in kernel.name for kernel in launches(arguments)[1])


@on_the_host
@pytest.mark.parametrize("keys", [300, 2100], ids=["one pass", "two passes"])
def test_the_bits_do_not_depend_on_the_threads(keys):
    def run(threads):
        torch.manual_seed(0)
        torch.set_num_threads(threads)
        return backward(packed_inputs([150], [keys], dims=(16, 16)) | CAUSAL)[0]

    before = torch.get_num_threads()
    try:
        first = run(1)
        assert all(gradient.any() for gradient in first)
        assert_same(first, run(3))
    finally:
        torch.set_num_threads(before)


@on_the_host
def test_padded_offsets_change_neither_the_bits_nor_the_work():
    arguments = packed_inputs([700, 60], [700, 60], dims=(16, 16)) | CAUSAL
    padded = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets_of([700, 60] + [0] * 758))
    (gradients, kernels), (padded_gradients, padded_kernels) = launches(arguments), launches(arguments | padded)
    assert all(gradient.any() for gradient in gradients)
    assert_same(gradients, padded_gradients)
    assert [kernel.gm_bytes for kernel in kernels] == [kernel.gm_bytes for kernel in padded_kernels]


def check_piece(gradients, arguments, rows, compared, **options):
    exact = [arguments[name][rows].detach().double().requires_grad_() for name in "qkv"]
    out = oracle.one_sequence(*exact, **options)[0]
    for found, wanted in zip(gradients, torch.autograd.grad(out, exact, out.detach()), strict=True):
        assert_near(found[rows][compared], wanted[compared], GRADIENT_ERROR)


@on_the_host
@pytest.mark.slow
@pytest.mark.parametrize("window", [(20, 0), (150, 150)])
def test_long_sequences_go_in_panels_of_keys(window):
    """In a narrow window, the gradients of a few tokens can be checked on a short piece of their sequence."""
    lengths = [300, 20000, 500]
    arguments = packed_inputs(lengths, lengths, (2, 2), (256, 256)) | {"window_size": window}
    gradients, kernels = launches(arguments)
    assert sum("OnePass" in kernel.name for kernel in kernels) == 2
    # The long sequence has its start, the end of its first panel, and its end.
    for begin, end, compared in [
        (0, 300, slice(None)),
        (300, 1000, slice(400)),
        (10100, 11300, slice(300, 900)),
        (19600, 20300, slice(300, None)),
        (20300, 20800, slice(None)),
    ]:
        check_piece(gradients, arguments, slice(begin, end), compared, window_size=window)


@on_the_host
@pytest.mark.slow
def test_large_inputs_go_in_groups_of_heads():
    lengths = [100] * 170
    arguments = packed_inputs(lengths, lengths, (5, 5), (256, 256)) | CAUSAL
    gradients, kernels = launches(arguments)
    assert sum("OnePass" in kernel.name for kernel in kernels) == 2
    for rows in (slice(100), slice(8400, 8500), slice(-100, None)):
        check_piece(gradients, arguments, rows, slice(None), causal=True)
