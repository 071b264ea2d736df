import dsa_oracle as oracle
import pytest
import torch
from harness import DEVICE, LAYOUTS, assert_same, lay_out, randn, rms

import mindspeed_ops as ops

# Of the output, and of a gradient.
ERRORS = {torch.bfloat16: (0.005, 0.01), torch.float16: (0.0007, 0.0015)}
on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="only the simulator has other chips")


def assert_near(got, wanted, bound, name):
    assert got.shape == wanted.shape, name
    error = (got.detach().cpu().double() - wanted.detach()).abs()
    if wanted.numel() > 0:
        assert rms(error) <= bound * rms(wanted), f"{name}: RMS error {rms(error)} of {rms(wanted)}"
        assert error.max() <= 4 * bound * wanted.abs().max(), f"{name}: an element is off by {error.max()}"


def assert_gradients(result, wanted, upstream, ours, exact, bound):
    gradients = torch.autograd.grad(result, list(ours.values()), lay_out(upstream))
    expected = torch.autograd.grad(wanted, list(exact.values()), upstream.double(), materialize_grads=True)
    for name, gradient, exact_gradient in zip(ours, gradients, expected, strict=True):
        assert gradient.dtype == ours[name].dtype
        assert_near(gradient, exact_gradient, bound, f"d{name}")
    return [gradient.cpu() for gradient in gradients]


def both_ways(tensors, layout="contiguous"):
    ours = {name: lay_out(value, layout).requires_grad_() for name, value in tensors.items()}
    return ours, {name: value.double().requires_grad_() for name, value in tensors.items()}


def lists(queries, length, keys):
    """Random keys, with repeats and with padding on both sides of the range."""
    return torch.randint(-keys // 8, keys + keys // 8 + 1, (queries, length), dtype=torch.int32)


def inputs(queries, heads, dim, keys, dtype=torch.bfloat16, sinks=False):
    tensors = {"q": randn(queries, heads, dim, dtype=dtype), "kv": randn(keys, dim, dtype=dtype)}
    return tensors | ({"sinks": randn(heads) + 2} if sinks else {})


def check(tensors, indices, v_dim, scale=None, layout="contiguous", function=ops.sparse_mla):
    """Returns out, lse, probs and the gradients."""
    scale = tensors["q"].shape[2] ** -0.5 if scale is None else scale
    (ours, exact), (forward, backward) = both_ways(tensors, layout), ERRORS[tensors["q"].dtype]
    out, lse, probs = function(**ours, indices=lay_out(indices, layout), scale=scale, v_dim=v_dim, return_probs=True)
    wanted = oracle.sparse_mla(**exact, indices=indices, scale=scale, v_dim=v_dim)
    assert out.dtype == tensors["q"].dtype and not lse.requires_grad and not probs.requires_grad
    assert_near(out, wanted[0], forward, "out")
    torch.testing.assert_close(lse.cpu(), wanted[1].float(), rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(probs.cpu(), wanted[2].float(), rtol=3e-4, atol=1e-9)
    # Under a purely random gradient the terms of a sink's would cancel.
    upstream = (torch.randn(out.shape) + ("sinks" in tensors) * 8 * wanted[0].detach()).to(out.dtype)
    return (
        out.detach().cpu(),
        lse.cpu(),
        probs.cpu(),
        *assert_gradients(out, wanted[0], upstream, ours, exact, backward),
    )


@pytest.mark.parametrize(
    ("queries", "heads", "dim", "v_dim", "length", "dtype", "sinks"),
    [
        (2, 128, 576, 512, 130, torch.bfloat16, False),
        (2, 64, 512, 512, 640, torch.bfloat16, True),
        (2, 16, 576, 512, 700, torch.float16, False),
        (75, 5, 40, 24, 70, torch.bfloat16, True),
        (3, 1, 7, 7, 3, torch.float16, True),
        (26, 3, 33, 17, 1300, torch.float16, True),
        (2, 127, 200, 195, 65, torch.bfloat16, True),
        pytest.param(2, 128, 576, 512, 4096, torch.bfloat16, True, marks=pytest.mark.slow),
        pytest.param(50, 64, 512, 512, 2063, torch.bfloat16, False, marks=pytest.mark.slow),
    ],
)
def test_values_and_gradients(queries, heads, dim, v_dim, length, dtype, sinks):
    check(inputs(queries, heads, dim, 300, dtype, sinks), lists(queries, length, 300), v_dim)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_any_strides_and_any_sign_of_the_scale(layout):
    check(inputs(3, 4, 32, 50, sinks=True), lists(3, 20, 50).long(), 16, -0.2, layout)


@pytest.mark.parametrize(
    "function", [ops.sparse_mla, pytest.param(ops.reference.sparse_mla, marks=pytest.mark.builtins)]
)
@pytest.mark.parametrize("sinks", [False, True])
def test_padding_lies_anywhere_and_unlisted_rows_may_hold_nan(function, sinks):
    tensors, indices = inputs(6, 4, 32, 90, sinks=sinks), torch.randint(1, 80, (6, 1400))
    tensors["kv"][0] = tensors["kv"][80:] = torch.nan
    indices[0], indices[1, :1100], indices[2, 3:], indices[3, 500:1000] = -1, 90, -(2**40), 2**32 + 5
    indices[4, ::2] = torch.iinfo(torch.int64).min
    out, lse, probs, dq, dkv, *_ = check(tensors, indices, 16, function=function)
    assert not out[0].any() and not dq[0].any() and not dkv[0].any() and not dkv[80:].any()
    assert torch.equal(lse[0], tensors["sinks"] if sinks else torch.full((4,), -torch.inf))
    assert not probs[(indices < 0) | (indices >= 90)].any()


@pytest.mark.builtins
def test_the_references_in_several_chunks(monkeypatch):
    monkeypatch.setattr(ops.ops.sparse_attention.dsa_reference, "CHUNK_ELEMENTS", 1500)
    check(inputs(5, 4, 32, 50, sinks=True), lists(5, 20, 50), 16, function=ops.reference.sparse_mla)
    check_loss(loss_inputs(5, 4, 32, 50), lists(5, 20, 50), torch.rand(5, 20), function=ops.reference.indexer_kl_loss)


def test_windows_strides_and_repeats_are_gathered_as_listed():
    rising = torch.arange(200)
    indices = torch.stack([rising, rising - 70, 199 - rising, 3 * rising, rising // 50, rising + 150]).int()
    check(inputs(6, 4, 48, 300), indices, 48)


def test_a_repeat_counts_each_time():
    q, kv = lay_out(torch.zeros(1, 2, 16).half()), lay_out(torch.eye(16).half())
    out, _ = ops.sparse_mla(q, kv, lay_out(torch.tensor([[3, 5, 3, 3]])), 1.0, 16)
    assert out.cpu()[0, 0, [3, 5]].tolist() == [0.75, 0.25]


def test_steps_whose_logits_lie_far_apart():
    tensors = inputs(2, 4, 32, 1400, sinks=True)
    tensors["q"][..., 31], tensors["kv"][:, 31] = 8, torch.arange(1400) // 700 * 16 - 8
    indices = torch.stack([torch.arange(1400), torch.arange(1400).flip(0)])
    out, lse = ops.sparse_mla(
        **{name: lay_out(x) for name, x in tensors.items()}, indices=lay_out(indices), scale=1.0, v_dim=16
    )
    wanted = oracle.sparse_mla(**both_ways(tensors)[1], indices=indices, scale=1.0, v_dim=16)
    assert_near(out, wanted[0], 0.005, "out")
    assert_near(lse, wanted[1], 1e-6, "lse")


def test_what_the_rows_share_stays_out_of_the_gradients():
    """A delta from the rounded output would put dq 20% off here."""
    tensors, indices = inputs(4, 8, 128, 512), torch.randint(0, 512, (4, 512))
    tensors["kv"] += 4
    (ours, exact), upstream = both_ways(tensors), randn(4, 8, 128, dtype=torch.bfloat16)
    out = ops.sparse_mla(**ours, indices=lay_out(indices), scale=128**-0.5, v_dim=128)[0]
    wanted = oracle.sparse_mla(**exact, indices=indices, scale=128**-0.5, v_dim=128)[0]
    assert_gradients(out, wanted, upstream, ours, exact, 0.015)


@pytest.mark.parametrize(("queries", "keys", "length"), [(0, 9, 4), (3, 0, 4), (3, 9, 0)])
def test_nothing_to_attend_to(queries, keys, length):
    ours, indices = both_ways(inputs(queries, 2, 16, keys, sinks=True))[0], lay_out(lists(queries, length, keys))
    out, lse, probs = ops.sparse_mla(**ours, indices=indices, scale=1.0, v_dim=8, return_probs=True)
    gradients = torch.autograd.grad(out, list(ours.values()), lay_out(randn(*out.shape, dtype=out.dtype)))
    assert not any(result.cpu().any() for result in (out, probs, *gradients))
    assert torch.equal(lse.cpu(), ours["sinks"].detach().cpu().expand(queries, 2))


def gradients_of(tensors, indices, upstream):
    ours = both_ways(tensors)[0]
    out = ops.sparse_mla(**ours, indices=indices, scale=0.2, v_dim=upstream.shape[2])[0]
    return out, *torch.autograd.grad(out, list(ours.values()), upstream)


@on_the_host
def test_the_same_bits_on_any_number_of_cores():
    """With two vector cores, each sorts several batches, and a key's rows span them."""
    tensors, indices, upstream = inputs(20, 2, 16, 30, sinks=True), lists(20, 700, 30), randn(20, 2, 16).bfloat16()
    expected = gradients_of(tensors, indices, upstream)
    for cores in (2, 40):
        with ops.sim.chip(vector_cores=cores):
            assert_same(gradients_of(tensors, indices, upstream), expected)
    with ops.sim.chip(vector_cores=2):
        check(tensors, indices, 16)


@pytest.mark.slow
def test_a_backward_of_several_chunks():
    indices = torch.full((210, 4096), -1, dtype=torch.int32)
    indices[:, :40], indices[-1, -9:] = lists(210, 40, 100), 7
    check(inputs(210, 2, 576, 100, sinks=True), indices, 512)


def test_frozen_keys_cost_no_gradient_and_change_no_other():
    tensors, indices, upstream = inputs(3, 4, 32, 50), lay_out(lists(3, 20, 50)), lay_out(randn(3, 4, 32).bfloat16())
    q = lay_out(tensors["q"]).requires_grad_()
    out = ops.sparse_mla(q, lay_out(tensors["kv"]), indices, 0.2, 32)[0]
    assert_same([out, *torch.autograd.grad(out, q, upstream)], gradients_of(tensors, indices, upstream)[:2])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v_dim": 33}, ValueError, "v_dim must be from 1 to the 32 channels, got 33"),
        ({"v_dim": 0}, ValueError, "v_dim must be above zero"),
        ({"scale": None}, TypeError, "scale must be a number"),
        ({"kv": (9, 31)}, ValueError, r"kv must have shape \[Tk, 32\]"),
        ({"q": (3, 129, 32)}, RuntimeError, "the kernels take H up to 128"),
        ({"q": (3, 2, 592), "kv": (9, 592)}, RuntimeError, "the kernels take D up to 576"),
        ({"length": 4097}, RuntimeError, "the kernels take K up to 4096"),
    ],
)
def test_bad_arguments_and_limits(change, error, message):
    given = {"q": (3, 2, 32), "kv": (9, 32), "length": 4, "scale": 1.0, "v_dim": 16} | change
    q, kv = (lay_out(randn(*given[name], dtype=torch.bfloat16)) for name in ("q", "kv"))
    with pytest.raises(error, match=message):
        ops.sparse_mla(q, kv, lay_out(lists(3, given["length"], 9)), given["scale"], given["v_dim"])


def loss_inputs(queries, heads, dim, keys, dtype=torch.bfloat16, weight_type=torch.float32):
    weights = (randn(queries, heads) * (heads * dim) ** -0.5).to(weight_type)
    return {"q": randn(queries, heads, dim, dtype=dtype), "k": randn(keys, dim, dtype=dtype), "weights": weights}


def check_loss(tensors, indices, target, upstream=1.0, function=ops.indexer_kl_loss):
    ours, exact = both_ways(tensors)
    loss = function(**ours, indices=lay_out(indices), target=lay_out(target))
    wanted = oracle.indexer_kl_loss(**exact, indices=indices, target=target)
    assert loss.dtype == torch.float32
    assert_near(loss, wanted, 1e-5, "loss")
    return assert_gradients(loss, wanted, torch.tensor(upstream), ours, exact, ERRORS[tensors["q"].dtype][1])


@pytest.mark.parametrize(
    ("queries", "heads", "dim", "length", "dtype", "weight_type"),
    [
        (2, 64, 128, 700, torch.bfloat16, torch.float32),
        (2, 128, 128, 130, torch.bfloat16, torch.bfloat16),
        (52, 5, 24, 70, torch.float16, torch.float16),
        (3, 1, 7, 5, torch.float16, torch.float32),
        pytest.param(50, 32, 128, 4096, torch.bfloat16, torch.float32, marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_its_gradients(queries, heads, dim, length, dtype, weight_type):
    tensors = loss_inputs(queries, heads, dim, 300, dtype, weight_type)
    check_loss(tensors, lists(queries, length, 300), randn(queries, length).exp().to(weight_type), 512.0)


@pytest.mark.parametrize(
    "function", [ops.indexer_kl_loss, pytest.param(ops.reference.indexer_kl_loss, marks=pytest.mark.builtins)]
)
def test_the_loss_ignores_padding_and_rows_without_mass(function):
    tensors, indices, target = loss_inputs(5, 4, 32, 90), torch.randint(1, 80, (5, 900)), torch.rand(5, 900)
    tensors["k"][0] = tensors["k"][80:] = torch.nan
    indices[0], indices[2, :700], indices[3, 9:], target[1], target[4, ::2] = -1, 90, 2**32 + 5, 0, 0
    target[(indices < 0) | (indices >= 90)] = torch.nan
    dq, dk, dweights = check_loss(tensors, indices, target, function=function)
    assert not dq[:2].any() and not dweights[:2].any() and not dk[0].any() and not dk[80:].any()


def test_a_scaled_loss_keeps_its_small_gradients_in_float16():
    tensors = loss_inputs(4, 4, 32, 300, torch.float16)
    tensors["weights"] *= 1e-3
    check_loss(tensors, lists(4, 600, 300), torch.rand(4, 600), 2.0**20)


@pytest.mark.parametrize(("queries", "keys", "length"), [(0, 9, 4), (3, 0, 4), (3, 9, 0)])
def test_the_loss_of_nothing(queries, keys, length):
    ours, indices = both_ways(loss_inputs(queries, 2, 16, keys))[0], lay_out(lists(queries, length, keys))
    loss = ops.indexer_kl_loss(**ours, indices=indices, target=lay_out(torch.rand(queries, length)))
    gradients = torch.autograd.grad(loss, list(ours.values()), lay_out(torch.tensor(1.0)))
    assert not any(result.cpu().any() for result in (loss, *gradients))


@on_the_host
def test_the_loss_has_the_same_gradients_on_any_number_of_cores():
    arguments = loss_inputs(9, 2, 16, 30), lists(9, 200, 30), torch.rand(9, 200)
    with ops.sim.chip(vector_cores=2):
        few = check_loss(*arguments)
    assert_same(check_loss(*arguments), few)
