import pytest
import torch
from harness import assert_same, check, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import attn_res, reference

REFERENCE = pytest.param(reference.attn_res, id="reference", marks=pytest.mark.builtins)
both = pytest.mark.parametrize("function", [pytest.param(attn_res, id="kernel"), REFERENCE])


def oracle(prefix_sum, block_residual, proj_weight, norm_weight, variance_epsilon):
    sources, powers = [*block_residual.unbind(-2), prefix_sum], []
    for source in sources:
        normed = source / ((source * source).mean(-1, keepdim=True) + variance_epsilon).sqrt() * norm_weight
        powers.append((normed * proj_weight.view(-1)).sum(-1, keepdim=True).exp())
    total = sum(powers)
    return sum(power / total * source for power, source in zip(powers, sources, strict=True))


def arguments_of(leading, n, width, dtype=torch.float32, weight_type=None, sharpness=1.0):
    """The sources differ in size, so that mixing the normed ones would show."""
    return {
        "prefix_sum": (3 * randn(*leading, width)).to(dtype),
        "block_residual": (randn(*leading, n, width) * torch.linspace(0.1, 2, n)[:, None]).to(dtype),
        "proj_weight": (sharpness * randn(1, width) / max(width, 1) ** 0.5).to(weight_type or dtype),
        "norm_weight": (1 + 0.3 * randn(width)).to(weight_type or dtype),
        "variance_epsilon": 1e-3,
    }


@both
@settings(max_examples=30)
@given(
    leading=st.lists(st.integers(0, 9), max_size=2),
    n=st.sampled_from([1, 2, 8]),
    width=st.sampled_from([0, 5, 64, 130, 700]),
    dtype=dtypes,
    weight_type=dtypes,
    layout=layouts,
)
def test_against_the_oracle(function, leading, n, width, dtype, weight_type, layout):
    check(function, oracle, arguments_of(leading, n, width, dtype, weight_type), layout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("tokens", "n", "width"), [(4, 8, 7168), (1, 63, 12288), (2, 2, 4097), (7, 63, 4096), (20, 1, 2048), (900, 2, 24)]
)
def test_many_tiles_and_the_limits(tokens, n, width, dtype):
    check(attn_res, oracle, arguments_of([tokens], n, width, dtype))


def test_a_softmax_that_one_source_nearly_owns():
    arguments = arguments_of([6], 3, 256)
    arguments["prefix_sum"] += 32 * arguments["proj_weight"].sign() * arguments["norm_weight"].sign()
    check(attn_res, oracle, arguments)


@both
def test_without_blocks_it_is_the_prefix_sum(function):
    *tensors, eps = arguments_of([5], 0, 40, torch.bfloat16).values()
    leaves, upstream = [lay_out(tensor).requires_grad_() for tensor in tensors], randn(5, 40, dtype=torch.bfloat16)
    y = function(*leaves, eps)
    gradients = torch.autograd.grad(y, leaves, lay_out(upstream))
    assert_same([y.detach(), *gradients], [tensors[0], upstream, *map(torch.zeros_like, tensors[1:])])


@both
def test_large_scores_choose_one_source(function):
    sources = torch.tensor([[[1.0, 0], [0, 2], [-3, 0]]])
    y = function(*map(lay_out, (sources[:, 2], sources[:, :2], torch.tensor([0.0, 1e4]), torch.ones(2))), 0.0)
    assert y.cpu().tolist() == [[0, 2]]


@both
def test_sources_of_two_types_give_the_wider(function):
    arguments = arguments_of([3], 2, 40)
    (y,) = check(function, oracle, arguments | {"block_residual": arguments["block_residual"].bfloat16()})
    assert y.dtype == torch.float32


@pytest.mark.parametrize(
    ("sizes", "change", "error", "message"),
    [
        ((2, 8), {"block_residual": randn(4, 2, 8)}, ValueError, r"block_residual must have shape \[3, n, 8\]"),
        ((2, 8), {"proj_weight": randn(2, 8)}, ValueError, r"proj_weight must have shape \[8\], got \[2, 8\]"),
        ((2, 8), {"norm_weight": randn(7)}, ValueError, r"norm_weight must have shape \[8\], got \[7\]"),
        ((2, 8), {"variance_epsilon": -1}, ValueError, "variance_epsilon must be zero or more, got -1"),
        ((64, 8), {}, RuntimeError, "the kernels take n up to 63"),
        ((1, 12289), {}, RuntimeError, "the kernels take H up to 12288"),
    ],
)
def test_bad_arguments_and_limits(sizes, change, error, message):
    arguments = arguments_of([3], *sizes) | change
    with pytest.raises(error, match=f"attn_res.* {message}"):
        attn_res(**{key: lay_out(value) if torch.is_tensor(value) else value for key, value in arguments.items()})
