import pytest
import torch
from decoding import BF16, FP16, FP32, on_device
from harness import assert_accurate, assert_same, check, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

import mindspeed_ops
from mindspeed_ops import hc_split_sinkhorn, mhc_head, mhc_post, mhc_pre_sinkhorn, reference

streams = st.integers(1, 8)
leading = st.sampled_from([(), (7,), (2, 35), (2, 3, 5)])
cube_types = st.sampled_from([BF16, FP16])


def kernel_and_reference(name):
    slow_way = pytest.param(getattr(reference, name), marks=pytest.mark.builtins, id="reference")
    return pytest.mark.parametrize("function", [pytest.param(getattr(mindspeed_ops, name), id="kernel"), slow_way])


def sinkhorn(mixes, hc_scale, hc_base, hc_mult=4, sinkhorn_iters=20, eps=1e-6):
    n = hc_mult
    e = torch.exp(mixes * hc_scale.repeat_interleave(torch.tensor([n, n, n * n])) + hc_base)
    comb = e[..., 2 * n :].unflatten(-1, (n, n))
    comb = torch.einsum("...ij,...i->...ij", comb, 1 / comb.sum(-1)) + eps
    for iteration in range(sinkhorn_iters):
        if iteration > 0:
            comb = torch.einsum("...ij,...i->...ij", comb, 1 / (comb.sum(-1) + eps))
        comb = torch.einsum("...ij,...j->...ij", comb, 1 / (comb.sum(-2) + eps))
    return (e / (1 + e))[..., :n] + eps, (2 * e / (1 + e))[..., n : 2 * n], comb


def mixes_of(x, phi, norm_eps):
    unit = x / torch.sqrt(x.square().mean((-2, -1), keepdim=True) + norm_eps)
    return torch.einsum("...nd,mnd->...m", unit, phi.unflatten(1, x.shape[-2:]))


def pre(x, phi, alpha, bias, hc_mult, num_iters, hc_eps=1e-6, norm_eps=1e-6):
    weights, post, comb = sinkhorn(mixes_of(x, phi, norm_eps), alpha, bias, hc_mult, num_iters, hc_eps)
    return torch.einsum("...n,...nd->...d", weights, x), post, comb.flatten(-2)


def head(x, phi, alpha, bias, hc_eps=1e-6, norm_eps=1e-6):
    weights = 1 / (1 + torch.exp(-alpha * mixes_of(x, phi, norm_eps) - bias)) + hc_eps
    return torch.einsum("...n,...nd->...d", weights, x)


def post(x, h_res, h_out, h_post):
    mixed = x if h_res is None else torch.einsum("...ij,...id->...jd", h_res, x)
    return mixed + torch.einsum("...j,...d->...jd", h_post, h_out)


def sinkhorn_call(*shape, n=4, dtype=FP32):
    mixes = (2 + n) * n
    return {"mixes": randn(*shape, mixes, dtype=dtype), "hc_scale": randn(3), "hc_base": randn(mixes), "hc_mult": n}


def head_call(*shape, dtype=BF16, mixes=None):
    n, hidden = shape[-2:]
    phi = randn(mixes or n, n * hidden) / (n * hidden) ** 0.5
    alpha = 0.5 + torch.rand(3 if mixes else 1)
    return {"x": randn(*shape, dtype=dtype), "phi": phi, "alpha": alpha, "bias": randn(mixes or n)}


def pre_call(*shape, dtype=BF16):
    n = shape[-2]
    return head_call(*shape, dtype=dtype, mixes=(2 + n) * n) | {"hc_mult": n, "num_iters": 20}


def post_call(*shape, dtype=BF16):
    *tokens, n, hidden = shape
    weights = {"h_res": randn(*tokens, n, n), "h_post": randn(*tokens, n)}
    return {"x": randn(*shape, dtype=dtype), "h_out": randn(*tokens, hidden, dtype=dtype)} | weights


def retyped(data, arguments, *names):
    return arguments | {name: arguments[name].to(data.draw(dtypes)) for name in names}


@kernel_and_reference("hc_split_sinkhorn")
@settings(max_examples=20)
@given(st.data(), leading, streams, dtypes, st.sampled_from([1, 2, 20]), st.sampled_from([0, 1e-6, 0.1]), layouts)
def test_sinkhorn(function, data, shape, n, dtype, iterations, eps, layout):
    arguments = retyped(data, sinkhorn_call(*shape, n=n, dtype=dtype), "hc_scale", "hc_base")
    outputs = check(function, sinkhorn, arguments | {"sinkhorn_iters": iterations, "eps": eps}, layout)
    assert {output.dtype for output in outputs} == {dtype}


@pytest.mark.parametrize(("tokens", "n", "iterations"), [(3300, 2, 2), (0, 4, 20), (5, 4, 21), (64, 8, 45)])
def test_sinkhorn_with_many_tokens_none_and_more_iterations_than_its_history_holds(tokens, n, iterations):
    check(hc_split_sinkhorn, sinkhorn, sinkhorn_call(tokens, n=n) | {"sinkhorn_iters": iterations})


def test_sinkhorn_with_logits_whose_exponentials_overflow():
    logits = 500 * torch.eye(4).roll(1, 1)
    mixes = torch.cat([torch.tensor([-500.0, 500] * 4), logits.flatten()])
    arguments = on_device({"mixes": mixes, "hc_scale": torch.ones(3), "hc_base": torch.zeros(24)})
    outputs = hc_split_sinkhorn(arguments.pop("mixes").requires_grad_(), **arguments)
    for got, wanted in zip(
        outputs, [torch.tensor([0.0, 1] * 2), torch.tensor([0.0, 2] * 2), logits / 500], strict=True
    ):
        torch.testing.assert_close(got.detach().cpu(), wanted, rtol=0, atol=1e-5)


@kernel_and_reference("mhc_pre_sinkhorn")
@settings(max_examples=16)
@given(st.data(), leading, streams, st.integers(8, 300), cube_types, st.sampled_from([1e-6, 0.1]), layouts)
def test_pre(function, data, shape, n, hidden, dtype, eps, layout):
    arguments = retyped(data, pre_call(*shape, n, hidden, dtype=dtype), "phi", "alpha", "bias")
    outputs = check(function, pre, arguments | {"num_iters": 3, "hc_eps": eps, "norm_eps": 2 * eps}, layout)
    assert [output.dtype for output in outputs] == [dtype, FP32, FP32]


@kernel_and_reference("mhc_head")
@settings(max_examples=10)
@given(leading, streams, st.integers(8, 300), cube_types, st.sampled_from([1e-6, 0.1]), layouts)
def test_head(function, shape, n, hidden, dtype, eps, layout):
    # As one float32 sum of both signs, alpha's gradient would have no bound relative to itself.
    arguments = head_call(*shape, n, hidden, dtype=dtype)
    check(function, head, arguments | {"alpha": arguments["alpha"].half(), "hc_eps": eps, "norm_eps": 2 * eps}, layout)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((5, 4, 4096), BF16),
        ((3, 8, 1100), FP16),
        ((3, 1, 2100), BF16),
        ((3, 2, 16500), BF16),
        ((900, 2, 3), BF16),
        ((0, 4, 16), BF16),
        ((2, 0, 4, 16), FP16),
        pytest.param((300, 4, 7168), BF16, marks=pytest.mark.slow),
        pytest.param((70000, 2, 8), BF16, marks=pytest.mark.slow),
    ],
)
def test_pre_with_model_shapes_full_tiles_and_no_tokens(shape, dtype):
    check(mhc_pre_sinkhorn, pre, pre_call(*shape, dtype=dtype))


def gradients(function, arguments, upstream, wanted=("x", "phi", "alpha", "bias")):
    """`upstream` has None for an output that is not used."""
    leaves = [arguments[name].requires_grad_() for name in wanted]
    pairs = [pair for pair in zip(function(**arguments), upstream, strict=True) if pair[1] is not None]
    return torch.autograd.grad([pair[0] for pair in pairs], leaves, [pair[1] for pair in pairs], materialize_grads=True)


def check_gradients(function, oracle, arguments, upstream, *wanted):
    exact = {name: value.double() if torch.is_tensor(value) else value for name, value in arguments.items()}
    got = gradients(function, on_device(arguments), [g if g is None else lay_out(g) for g in upstream], *wanted)
    expected = gradients(oracle, exact, [g if g is None else g.double() for g in upstream], *wanted)
    for index, (gradient, exact_gradient) in enumerate(zip(got, expected, strict=True)):
        assert_accurate(gradient, exact_gradient, f"gradient {index}")


@pytest.mark.slow
def test_rows_too_wide_for_one_running_sum():
    """Here alpha's gradient cancels to a fifteenth of bias's, and PyTorch's float32 misses the bound on it too."""
    arguments = pre_call(2, 8, 8200, dtype=FP16)
    upstream = [randn(2, 8200, dtype=FP16), randn(2, 8), randn(2, 64)]
    check_gradients(mhc_pre_sinkhorn, pre, arguments, upstream, ("x", "phi", "bias"))


@pytest.mark.parametrize("used", range(3))
def test_the_gradient_of_one_output_alone(used):
    upstream = [randn(9, 40, dtype=BF16), randn(9, 4), randn(9, 16)]
    alone = [g if index == used else None for index, g in enumerate(upstream)]
    check_gradients(mhc_pre_sinkhorn, pre, pre_call(9, 4, 40), alone)
    alone[used] = randn(9, 4, 4) if used == 2 else randn(9, 4)
    check_gradients(hc_split_sinkhorn, sinkhorn, sinkhorn_call(9), alone, ("mixes", "hc_scale", "hc_base"))


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_frozen_phi(dtype):
    upstream = [randn(9, 40, dtype=dtype), randn(9, 4), randn(9, 16)]
    check_gradients(mhc_pre_sinkhorn, pre, pre_call(9, 4, 40, dtype=dtype), upstream, ("x", "bias"))


@pytest.mark.parametrize(("phi_scale", "gradient_scale"), [(1e-4, 1e-2), (1, 1e6), (1e6, 1)])
def test_float16_keeps_float32_accuracy_beyond_its_own_range(phi_scale, gradient_scale):
    arguments = pre_call(20, 4, 64, dtype=FP16)
    arguments |= {"phi": phi_scale * arguments["phi"], "alpha": arguments["alpha"] / phi_scale}
    upstream = [None, gradient_scale * randn(20, 4), gradient_scale * randn(20, 16)]
    if phi_scale > 1:
        upstream = [g if g is None else phi_scale * g for g in upstream]
    check_gradients(mhc_pre_sinkhorn, pre, arguments, upstream, ("phi", "bias"))


def test_a_token_depends_on_no_other():
    arguments = pre_call(150, 4, 24)
    clean = mhc_pre_sinkhorn(**on_device(arguments))
    arguments["x"][70, 1, 3] = float("nan")
    others = torch.arange(150) != 70
    outputs = [output.cpu() for output in mhc_pre_sinkhorn(**on_device(arguments))]
    assert all(output[70].isnan().all() for output in outputs)
    assert_same([output[others] for output in outputs], [output.cpu()[others] for output in clean])


@kernel_and_reference("mhc_post")
@settings(max_examples=20)
@given(st.data(), leading, streams, st.integers(8, 300), dtypes, st.booleans(), layouts)
def test_post(function, data, shape, n, hidden, dtype, identity, layout):
    arguments = retyped(data, post_call(*shape, n, hidden, dtype=dtype), "h_res", "h_post")
    assert check(function, post, arguments | ({"h_res": None} if identity else {}), layout)[0].dtype == dtype


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("shape", [(5, 4, 4096), (3, 4, 7168), (2, 8, 4001), (2, 1, 20000), (200, 3, 1), (0, 4, 8)])
def test_post_with_model_shapes_full_tiles_and_no_tokens(shape, dtype):
    check(mhc_post, post, post_call(*shape, dtype=dtype))


def test_post_widens_a_branch_of_another_type():
    assert check(mhc_post, post, post_call(9, 4, 40) | {"h_out": randn(9, 40)})[0].dtype == BF16


@kernel_and_reference("mhc_post")
@pytest.mark.parametrize("shape", [(1, 4, 4), (1, 16)])
def test_post_applies_the_transpose_of_a_square_or_flat_matrix(function, shape):
    x, h_res = torch.tensor([1.0, 2, 3, 4]).view(1, 4, 1), torch.eye(4).roll(1, 1).view(shape)
    y = function(*map(lay_out, (x, h_res, torch.zeros(1, 1), torch.ones(1, 4))))
    assert y.cpu().flatten().tolist() == [4, 1, 2, 3]


@pytest.mark.builtins
@pytest.mark.parametrize(
    ("function", "oracle", "arguments", "reason"),
    [
        (hc_split_sinkhorn, sinkhorn, lambda: sinkhorn_call(3, n=9), "N from 1 to 8"),
        (mhc_post, post, lambda: post_call(3, 9, 8), "N from 1 to 8"),
        (mhc_pre_sinkhorn, pre, lambda: pre_call(3, 4, 8, dtype=FP32), "this call has float32"),
    ],
)
def test_past_a_limit_the_reference_runs_and_says_why(function, oracle, arguments, reason, monkeypatch):
    monkeypatch.setenv("MINDSPEED_OPS_STRICT", "0")
    with pytest.warns(RuntimeWarning, match=f"runs its PyTorch reference: .*{reason}"):
        check(function, oracle, arguments())


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (hc_split_sinkhorn, {"hc_mult": 3}, r"mixes must have shape \[..., 15\] for hc_mult=3, got \[5, 24\]"),
        (hc_split_sinkhorn, {"sinkhorn_iters": 0}, "sinkhorn_iters must be above zero"),
        (hc_split_sinkhorn, {"hc_scale": randn(1)}, r"hc_scale must have shape \[3\], got \[1\]"),
        (mhc_pre_sinkhorn, {"x": randn(5, 32)}, r"x must have shape \[..., 4, D\] for hc_mult=4, got \[5, 32\]"),
        (mhc_pre_sinkhorn, {"phi": randn(32, 24)}, r"phi must have shape \[24, 32\], got \[32, 24\]; transpose it"),
        (mhc_pre_sinkhorn, {"norm_eps": -1}, "norm_eps must be zero or more"),
        (mhc_head, {"alpha": randn(3)}, r"alpha must have shape \[1\], got \[3\]"),
        (mhc_post, {"h_res": randn(5, 4)}, r"h_res must have shape \[5, 4, 4\], got \[5, 4\]"),
        (mhc_post, {"h_out": randn(5, 4, 8)}, r"h_out must have shape \[5, 8\], got \[5, 4, 8\]"),
    ],
)
def test_bad_arguments(function, changes, message):
    calls = {mhc_pre_sinkhorn: pre_call, mhc_head: head_call, mhc_post: post_call}
    arguments = calls[function](5, 4, 8) if function in calls else sinkhorn_call(5)
    with pytest.raises(ValueError, match=f"{function.__name__}: {message}"):
        function(**on_device(arguments | changes))


def test_the_kernels_refuse_sizes_that_the_table_cannot_see():
    ops = torch.ops.mindspeed_ops
    with pytest.raises(ValueError, match="hc_mult must be from 1 to 8 and fit the 24 mixes, got 5"):
        ops.sinkhorn_forward(*list(on_device(sinkhorn_call(5)).values())[:3], 5, 20, 0.0)
    with pytest.raises(ValueError, match="the kernels take up to 8 streams"):
        ops.mhc_head_forward(*on_device(head_call(5, 9, 8)).values(), 0.0, 0.0)
    with pytest.raises(ValueError, match="iterations must be above zero, got 0"):
        ops.mhc_pre_forward(*list(on_device(pre_call(5, 4, 8)).values())[:4], 0, 0.0, 0.0)
