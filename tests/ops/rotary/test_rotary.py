import inspect

import pytest
import torch
from harness import DEVICE, DTYPES, assert_accurate, assert_same, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import mindspeed_ops
from mindspeed_ops import reference
from mindspeed_ops.api.triton.inplace_rope import inplace_rope

BF16, FP16, FP32 = DTYPES
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="needs the host target")


def oracle(x, cos, sin):
    """Out of place, as a product of complex numbers."""
    first = x.shape[3] - 2 * cos.shape[2]
    turned = torch.complex(x[..., first::2], x[..., first + 1 :: 2]) * torch.complex(cos, sin)[:, :, None]
    return torch.cat([x[..., :first], torch.stack([turned.real, turned.imag], dim=4).flatten(3)], dim=3)


def inputs(shape=(2, 5, 3, 24), half=4, dtype=BF16, table_types=(FP32, FP32)):
    """cos and sin are any numbers, so that nothing can lean on cos² + sin² being 1."""
    return [randn(*shape, dtype=dtype), *(randn(*shape[:2], half, dtype=table) for table in table_types)]


class Activation(torch.autograd.Function):
    """A non-leaf in the very memory of a leaf, so that it keeps its layout."""

    @staticmethod
    def forward(ctx, x):
        return x.detach()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def compare(values, layout="contiguous", tracked=(True, True, True), function=inplace_rope):
    ours = [lay_out(value, layout).requires_grad_(grad) for value, grad in zip(values, tracked, strict=True)]
    exact = [value.double().requires_grad_() for value in values]
    x = Activation.apply(ours[0])
    assert function(x, *ours[1:]) is x
    expected = oracle(*exact)
    first = x.shape[3] - 2 * values[1].shape[2]
    assert_accurate(x[..., first:], expected.detach()[..., first:])
    assert_same([x[..., :first], *ours[1:]], [values[0][..., :first], *values[1:]])
    assert x.requires_grad == any(tracked)
    if not any(tracked):
        return
    upstream = randn(*x.shape, dtype=x.dtype)
    dy = lay_out(upstream, layout)
    x.backward(dy)
    expected.backward(upstream.double())
    assert_same([dy], [upstream])
    for leaf, wanted in zip(ours, exact, strict=True):
        if leaf.requires_grad:
            assert leaf.grad.dtype == leaf.dtype
            assert_accurate(leaf.grad, wanted.grad)


@settings(max_examples=70)
@given(
    st.tuples(st.integers(1, 3), st.integers(1, 70), st.sampled_from([1, 2, 3, 7, 20])),
    st.sampled_from([1, 3, 8, 16, 21, 32]),
    st.sampled_from([0, 1, 16, 45]),
    dtypes,
    st.tuples(dtypes, dtypes),
    layouts,
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_values_and_gradients(rows, half, others, dtype, table_types, layout, tracked):
    compare(inputs((*rows, others + 2 * half), half, dtype, table_types), layout, tracked)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize(
    ("shape", "half"),
    [
        ((1, 3, 64, 512), 32),
        ((1, 2, 301, 70), 32),
        ((1, 2000, 1, 72), 32),
        ((1, 900, 5, 64), 32),
        ((1, 3, 3, 600), 300),
        ((1, 2, 5, 2050), 1024),
        ((1, 2, 2, 13000), 2),
        ((0, 5, 3, 8), 2),
        ((2, 0, 3, 8), 2),
        ((2, 5, 0, 8), 2),
        ((2, 5, 3, 8), 0),
    ],
)
def test_model_shapes_limits_and_empty_tensors(shape, half, dtype, learned):
    compare(inputs(shape, half, dtype), tracked=(True, learned, learned))


@on_cpu
def test_the_reference():
    compare(inputs(table_types=(BF16, FP32)), function=reference.inplace_rope)


def test_the_signature():
    assert inplace_rope is mindspeed_ops.inplace_rope
    assert list(inspect.signature(inplace_rope).parameters) == ["x", "cos_half", "sin_half"]


def test_a_quarter_turn():
    x = lay_out(torch.arange(1.0, 7).view(1, 1, 1, 6))
    inplace_rope(x, lay_out(torch.tensor([[[0.0, 1]]])), lay_out(torch.tensor([[[1.0, 0]]])))
    assert x.tolist() == [[[[1, 2, -4, 3, 5, 6]]]]


VIEWS = {
    "heads of a projection": lambda base: base.view(2, 4, 6, 10),
    "the queries of a fused projection": lambda base: base.view(2, 4, 6, 10)[:, :, 1:4],
    "heads first": lambda base: base.view(2, 6, 4, 10).transpose(1, 2),
    "some channels": lambda base: base.view(2, 4, 3, 20)[..., 3:13],
}


def layer_results(rope, view, wrap=lambda layer: layer, dtype=FP32, device=DEVICE):
    """The base and the view after the call, and the gradients through the base."""
    torch.manual_seed(0)
    *leaves, upstream = (randn(*shape).to(device, dtype) for shape in [(2, 240), (2, 4, 3), (2, 4, 3), (2, 240)])

    def layer(base, cos, sin):
        base = base.clone()
        return base, rope(view(base), cos, sin)

    base, x = wrap(layer)(*(leaf.requires_grad_() for leaf in leaves))
    base.backward(upstream)
    return [base.detach(), x.detach(), *(leaf.grad for leaf in leaves)]


def assert_layer_accurate(results, view):
    expected = layer_results(
        lambda x, *tables: x.copy_(oracle(x.clone(), *tables)), view, dtype=torch.float64, device="cpu"
    )
    for got, wanted in zip(results, expected, strict=True):
        assert_accurate(got, wanted)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_view_changes_its_base_with_or_without_checkpointing(view, reentrant):
    def wrap(layer):
        return lambda *leaves: checkpoint(layer, *leaves, use_reentrant=reentrant, preserve_rng_state=False)

    assert_layer_accurate(layer_results(inplace_rope, view, *[wrap] * (reentrant is not None)), view)


@pytest.mark.compiler
@pytest.mark.builtins
@pytest.mark.parametrize("made", ["inside", "outside"])
def test_compiled_with_a_view_made_inside_or_outside_the_graph(made):
    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    torch.compiler.reset()
    view = VIEWS["the queries of a fused projection"]
    inside = made == "inside"
    results = layer_results(inplace_rope, view, compiled) if inside else layer_results(compiled(inplace_rope), view)
    assert_layer_accurate(results, view)


@pytest.mark.parametrize("learned", [False, True])
def test_the_rotary_channels_are_saved_only_for_the_gradients_of_the_tables(learned):
    x, cos, sin = map(lay_out, inputs())
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        inplace_rope(x.requires_grad_().clone(), cos, sin.requires_grad_(learned))
    assert saved == [cos.shape, sin.shape, *[(2, 5, 3, 8), (0,)] * learned]


@on_cpu
@pytest.mark.parametrize("layout", ["contiguous", "padded", "transposed"])
def test_the_forward_moves_only_the_rotary_channels(layout):
    x, cos, sin = inputs((1, 9, 4, 100), 8)
    with mindspeed_ops.sim.profile() as profile, torch.no_grad():
        inplace_rope(lay_out(x, layout), cos.requires_grad_(), sin)
    assert profile.gm_bytes == 2 * x[..., -16:].nbytes + 2 * cos.nbytes


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_autograd_notices_that_a_saved_x_has_changed(layout):
    x, cos, sin = (lay_out(value, layout) for value in inputs())
    version = x._version
    inplace_rope(x, cos, sin)
    assert x._version > version


def test_there_is_no_double_backward():
    x, cos, sin = (lay_out(value).requires_grad_() for value in inputs())
    (dx,) = torch.autograd.grad(inplace_rope(x.clone(), cos, sin), x, x.detach(), create_graph=True)
    with pytest.raises(RuntimeError, match="is not implemented, so there is no double backward"):
        dx.backward(x.detach())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda x: x.requires_grad_(), RuntimeError, "got a leaf that requires a gradient"),
        (lambda x: x.requires_grad_()[:, :, 1:], RuntimeError, "got a leaf that requires a gradient, or a view of one"),
        (lambda x: x.requires_grad_().clone().chunk(3, dim=2)[0], RuntimeError, "got a view from split"),
        (lambda x: x[:, :, :1].expand(x.shape), ValueError, "its elements must not share memory"),
    ],
)
def test_an_x_that_may_not_change_raises_before_it_does(make, error, message):
    x, cos, sin = map(lay_out, inputs())
    x = make(x)
    before = x.detach().cpu().clone()
    with pytest.raises(error, match=f"inplace_rope: x .*{message}"):
        inplace_rope(x, cos, sin)
    assert_same([x.detach()], [before])


@pytest.mark.parametrize("function", [inplace_rope, torch.ops.mindspeed_ops.rope_rotate])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(5, 3, 8), (1, 5, 2), (1, 5, 2)], "x must have"),
        ([(1, 5, 3, 8), (5, 2), (5, 2)], "cos_half must have"),
        ([(2, 5, 3, 8), (1, 5, 2), (1, 5, 2)], r"cos_half must have shape \[2, 5, half\], got \[1, 5, 2\]"),
        ([(1, 5, 3, 8), (1, 5, 2), (1, 5, 3)], "sin_half must have shape"),
        ([(1, 5, 3, 9), (1, 5, 5), (1, 5, 5)], "cos_half must have at most half the 9 channels of x, got 5"),
    ],
)
def test_bad_shapes_raise(function, shapes, message):
    with pytest.raises(ValueError, match=f"inplace_rope: {message}"):
        function(*(lay_out(randn(*shape)) for shape in shapes))


def test_past_the_limit_it_has_no_kernel():
    values = [lay_out(value) for value in inputs((1, 1, 1, 2050), 1025)]
    with pytest.raises(RuntimeError, match=r"inplace_rope has no kernel .* half up to 1024"):
        inplace_rope(*values)
    with pytest.raises(RuntimeError, match="tiling refused"):
        torch.ops.mindspeed_ops.rope_rotate(*values)


@pytest.mark.slow
def test_the_tail_of_a_tensor_past_4_gib():
    tail, cos, sin = inputs((1, 4, 64, 512), 32)
    huge = [torch.ones(1, 2**16 + 4, *value.shape[2:], dtype=value.dtype, device=DEVICE) for value in (tail, cos, sin)]
    for whole, value in zip(huge, (tail, cos, sin), strict=True):
        whole[:, -4:] = value

    def results(x, cos, sin):
        inplace_rope(x, cos, sin)
        return [x[:, -4:], torch.ops.mindspeed_ops.rope_backward(x, cos, sin)[0][:, -4:]]

    assert_same(results(*huge), results(*map(lay_out, (tail, cos, sin))))
