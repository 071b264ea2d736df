import pytest
import torch
from harness import DEVICE, DTYPES, assert_accurate, assert_same, check, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import sim
from mindspeed_ops.ops.rotary.rotary import apply_rotary

BF16, FP16, FP32 = DTYPES
both_pairings = pytest.mark.parametrize("interleaved", [False, True])


def oracle(x, cos, sin, interleaved=False):
    """A matrix takes each channel to its partner."""
    rotary = cos.shape[2]
    turn = torch.zeros(rotary, rotary, dtype=torch.float64)
    for pair in range(rotary // 2):
        a, b = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + rotary // 2)
        turn[b, a], turn[a, b] = -1, 1
    turned = x[..., :rotary] * cos[:, :, None] + x[..., :rotary] @ turn * sin[:, :, None]
    return torch.cat([turned, x[..., rotary:]], dim=3)


def inputs(shape, rotary, interleaved=False, dtype=BF16, table=BF16, table_batch=None):
    """cos and sin are any numbers, so that nothing can lean on the two entries of a pair being equal."""
    size = (shape[0] if table_batch is None else table_batch, shape[1], rotary)
    cos, sin = randn(*size, dtype=table), randn(*size, dtype=table)
    return {"x": randn(*shape, dtype=dtype), "cos": cos, "sin": sin, "interleaved": interleaved}


@settings(max_examples=40)
@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 20), st.integers(1, 9)),
    pairs=st.sampled_from([1, 3, 8, 20, 32, 40]),
    rest=st.sampled_from([0, 0, 1, 32]),
    interleaved=st.booleans(),
    dtype=dtypes,
    table=dtypes,
    layout=layouts,
)
def test_any_shape_type_and_layout(shape, pairs, rest, interleaved, dtype, table, layout):
    check(apply_rotary, oracle, inputs((*shape, 2 * pairs + rest), 2 * pairs, interleaved, dtype, table), layout)


@both_pairings
@pytest.mark.parametrize(
    ("shape", "rotary", "dtype"),
    [
        ((1, 700, 3, 64), 64, BF16),
        ((2, 9, 32, 128), 128, FP32),
        ((1, 60, 2, 256), 64, FP16),
        ((1, 3, 300, 16), 16, BF16),
        ((300, 1, 1, 32), 32, BF16),
        ((1, 4, 5, 2048), 2048, FP32),
        ((1, 12, 1, 600), 528, BF16),
    ],
)
def test_many_tiles_and_wide_heads(shape, rotary, dtype, interleaved):
    check(apply_rotary, oracle, inputs(shape, rotary, interleaved, dtype, dtype))


@both_pairings
@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 0, 8)])
def test_empty_tensors(shape, interleaved):
    check(apply_rotary, oracle, inputs(shape, 4, interleaved))


def test_no_rotary_channels():
    check(apply_rotary, oracle, inputs((2, 3, 2, 8), 0))


@pytest.mark.builtins
@both_pairings
def test_tables_that_the_batch_shares(interleaved):
    check(apply_rotary, oracle, inputs((3, 70, 2, 48), 32, interleaved, table_batch=1))


VIEWS = {
    "heads first": lambda b, s, h, d: ((b, h, s, d), lambda whole: whole.transpose(1, 2)),
    "tokens first": lambda b, s, h, d: ((s, b, h, d), lambda whole: whole.transpose(0, 1)),
    "fused projection": lambda b, s, h, d: ((b, s, h + 3, d), lambda whole: whole[:, :, 2 : 2 + h]),
    "gated queries": lambda b, s, h, d: ((b, s, h, 2 * d), lambda whole: whole[..., d:]),
    "one batch for all": lambda b, s, h, d: ((1, s, h, d), lambda whole: whole.expand(b, -1, -1, -1)),
    "one head for all": lambda b, s, h, d: ((b, s, 1, d), lambda whole: whole.expand(-1, -1, h, -1)),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("shape", [(2, 150, 2, 32), (2, 7, 20, 24), (5, 1, 3, 32), (2, 9, 1, 32)])
def test_a_view_gives_the_bits_of_its_copy(view, shape):
    whole, take = VIEWS[view](*shape)
    x, dy = (take(lay_out(randn(*whole, dtype=BF16))) for _ in range(2))
    tables = [lay_out(randn(*shape[:2], 16)).requires_grad_() for _ in range(2)]

    def results(x, dy):
        y = apply_rotary(x.requires_grad_(), *tables)
        assert y.is_contiguous()
        return [y.detach(), *torch.autograd.grad(y, [x, *tables], dy)]

    assert_same(results(x, dy), results(*(lay_out(tensor.detach().cpu().contiguous()) for tensor in (x, dy))))


@pytest.mark.skipif(DEVICE != "cpu", reason="needs the host target")
def test_transposed_queries_and_shared_tables_are_not_copied_or_saved():
    x, table = randn(2, 4, 30, 64).requires_grad_().transpose(1, 2), randn(1, 30, 64)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.dim()), lambda _: None),
        torch.profiler.profile() as calls,
        sim.profile() as launches,
    ):
        y = apply_rotary(x, table, table)
    assert_accurate(y, oracle(x.detach().double(), table.double(), table.double()))
    assert len(launches.kernels) == 1 and "aten::copy_" not in [event.name for event in calls.events()]
    assert saved == [3, 3]


@both_pairings
def test_a_quarter_turn_and_channels_that_pass(interleaved):
    x = lay_out(torch.tensor([1, 2, 3, 4, float("inf"), -0.0]).view(1, 1, 1, 6))
    y = apply_rotary(x, lay_out(torch.zeros(1, 1, 4)), lay_out(torch.ones(1, 1, 4)), interleaved).cpu().flatten()
    assert y.tolist() == [*([-2, 1, -4, 3] if interleaved else [-3, -4, 1, 2]), float("inf"), 0] and y[5].signbit()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ((2, 3, 5), "cos must have an even number of channels, and at most the 8 of x, got 5"),
        ((2, 3, 10), "cos must have an even number of channels, and at most the 8 of x, got 10"),
        ((3, 3, 4), "cos must have shape"),
        ((2, 1, 4), "cos must have shape"),
    ],
)
@pytest.mark.parametrize("function", [apply_rotary, torch.ops.mindspeed_ops.rotary_forward])
def test_bad_tables(function, table, message):
    with pytest.raises(ValueError, match=f"apply_rotary: {message}"):
        function(lay_out(randn(2, 3, 2, 8)), lay_out(randn(*table)), lay_out(randn(*table)), False)


def test_heads_past_the_limit_have_no_kernel():
    with pytest.raises(RuntimeError, match="the kernels take D up to 2048"):
        apply_rotary(lay_out(randn(1, 1, 1, 2050)), lay_out(randn(1, 1, 2)), lay_out(randn(1, 1, 2)))
