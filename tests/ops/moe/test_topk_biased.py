import math

import pytest
import torch
from harness import assert_accurate, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import moe_biased_topk, reference

REFERENCE = pytest.param(reference.moe_biased_topk, id="reference", marks=pytest.mark.builtins)
both = pytest.mark.parametrize("function", [pytest.param(moe_biased_topk, id="kernel"), REFERENCE])
SCORES = {
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "softmax": lambda x: x.exp() / x.exp().sum(1, keepdim=True),
    "sqrtsoftplus": lambda x: x.exp().log1p().sqrt(),
}


def choose(ranks, k, n_group, topk_group):
    """Python's sort is stable, so the lower expert or group wins a tie."""
    size = len(ranks) // n_group
    sums = [sum(sorted(ranks[group * size : (group + 1) * size])[-2:]) for group in range(n_group)]
    kept = sorted(range(n_group), key=lambda group: -sums[group])[:topk_group]
    return sorted((e for e in range(len(ranks)) if e // size in kept), key=lambda e: -ranks[e])[:k]


def check(function, logits, bias, k, score, n_group, topk_group, renormalize=True, scale=1.0, layout="contiguous"):
    ours, exact = lay_out(logits, layout).requires_grad_(), logits.double().requires_grad_()
    given_bias = None if bias is None else lay_out(bias, layout)
    weights, ids = function(ours, given_bias, k, score, n_group, topk_group, renormalize, scale)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)

    scores = SCORES[score](exact)
    ranks = scores.detach() + (0 if bias is None else bias.double())
    chosen = [choose(row, k, n_group, topk_group) for row in ranks.tolist()]
    # Two experts that float32 cannot tell apart may come in either order.
    got = ids.cpu().long()
    wanted = torch.tensor(chosen, dtype=torch.long).view(-1, k)
    gaps = (ranks.gather(1, got) - ranks.gather(1, wanted)).abs()
    assert ((got == wanted) | ((gaps > 0) & (gaps < 3e-7))).all()

    exact_weights = scores.gather(1, got)
    exact_weights = scale * exact_weights / (exact_weights.sum(1, keepdim=True) + 1e-20 if renormalize else 1)
    assert_accurate(weights, exact_weights.detach(), "weights")
    upstream = randn(*weights.shape)
    (gradient,) = torch.autograd.grad(weights, ours, lay_out(upstream, layout))
    assert gradient.dtype == logits.dtype
    if k == 1 and renormalize:
        assert (gradient.cpu().abs() < 1e-6).all()
    else:
        assert_accurate(gradient, torch.autograd.grad(exact_weights, exact, upstream.double())[0], "gradient")


@both
@settings(max_examples=40)
@given(
    tokens=st.integers(3, 30),
    n_group=st.sampled_from([1, 1, 2, 3, 8, 20, 32]),
    size=st.sampled_from([2, 3, 8, 20, 32, 33, 100, 1024]),
    topk_group=st.integers(1, 32),
    k=st.integers(1, 32),
    score=st.sampled_from(list(SCORES)),
    renormalize=st.booleans(),
    scale=st.sampled_from([1.0, 2.5, -0.3]),
    bias_type=st.one_of(st.none(), dtypes),
    dtype=dtypes,
    layout=layouts,
)
def test_against_the_oracle(
    function, tokens, n_group, size, topk_group, k, score, renormalize, scale, bias_type, dtype, layout
):
    size, topk_group = min(size, 1024 // n_group), 1 + topk_group % n_group
    logits = randn(tokens, n_group * size, dtype=dtype)
    bias = None if bias_type is None else (0.1 * randn(n_group * size)).to(bias_type)
    check(function, logits, bias, min(k, topk_group * size), score, n_group, topk_group, renormalize, scale, layout)


@pytest.mark.parametrize(
    ("tokens", "experts", "k", "score", "n_group", "topk_group", "dtype"),
    [
        (200, 256, 8, "sigmoid", 8, 4, torch.bfloat16),
        (100, 384, 6, "sqrtsoftplus", 1, 1, torch.float32),
        (40, 1023, 32, "sqrtsoftplus", 31, 30, torch.float32),
        (300, 128, 32, "softmax", 16, 8, torch.float32),
        (700, 8, 2, "sigmoid", 4, 2, torch.float32),
        (900, 20, 20, "sqrtsoftplus", 1, 1, torch.float32),
        (0, 64, 4, "sigmoid", 4, 2, torch.float16),
    ],
)
def test_many_tiles_and_none(tokens, experts, k, score, n_group, topk_group, dtype):
    logits = randn(tokens, experts, dtype=dtype)
    check(moe_biased_topk, logits, 0.1 * randn(experts), k, score, n_group, topk_group, scale=2.5)


@both
def test_a_group_ranks_by_its_two_best_and_a_tie_goes_to_the_lower(function):
    bias = torch.tensor([9.0, -9, -9, 1, 1, 0, 0, 1, 1, 2, 1, 0])
    weights, ids = function(lay_out(torch.zeros(1, 12)), lay_out(bias), 4, n_group=4, topk_group=2, scale=2.0)
    assert (ids.cpu().tolist(), weights.cpu().tolist()) == ([[9, 3, 4, 10]], [[0.5] * 4])


@both
def test_no_expert_of_another_group_is_chosen_however_low_the_ranks(function):
    bias = torch.tensor([-9.0, -9, -9, -5, -5, -math.inf])
    assert function(lay_out(torch.zeros(1, 6)), lay_out(bias), 3, "sigmoid", 2, 1)[1].cpu().tolist() == [[3, 4, 5]]


@both
@pytest.mark.parametrize("score", ["sigmoid", "sqrtsoftplus"])
def test_extreme_logits_give_finite_weights_and_gradients(function, score):
    logits = lay_out(torch.tensor([[-math.inf, 1000, -1000, 0], [-1000.0] * 4])).requires_grad_()
    weights, ids = function(logits, None, 3, score)
    assert ids.cpu().tolist() == [[1, 3, 0], [0, 1, 2]]
    assert weights.detach().cpu().sum(1).tolist() == pytest.approx([1, 0])
    assert torch.autograd.grad(weights, logits, lay_out(randn(2, 3)))[0].cpu().isfinite().all()


@both
def test_nan_ranks_last(function):
    logits = torch.tensor([[math.nan, 0, 1, 2, 0, 0, 0, 0], [math.nan] * 8])
    assert function(lay_out(logits), None, 3, "sigmoid", 2, 1)[1].cpu().tolist() == [[3, 2, 1], [0, 1, 2]]


def test_the_bias_gets_no_gradient():
    logits, bias = lay_out(randn(3, 8)).requires_grad_(), lay_out(randn(8)).requires_grad_()
    weights, _ = moe_biased_topk(logits, bias, 2)
    assert torch.autograd.grad(weights, [logits, bias], lay_out(randn(3, 2)), allow_unused=True)[1] is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 0}, ValueError, "k must be from 1 to the 66 experts, got 0"),
        ({"score": "tanh"}, ValueError, "score must be one of 'sigmoid', 'softmax', 'sqrtsoftplus', got 'tanh'"),
        ({"n_group": 4}, ValueError, "n_group must divide the 66 experts, got 4"),
        ({"n_group": 0}, ValueError, "n_group must be above zero, got 0"),
        ({"n_group": 2, "topk_group": 3}, ValueError, "topk_group must be from 1 to the 2 groups, got 3"),
        ({"n_group": 66, "topk_group": 4}, ValueError, "n_group must leave two of the 66 experts to each group"),
        ({"n_group": 22}, ValueError, "k must be at most the 3 experts of the topk_group groups, got 4"),
        ({"n_group": 33, "topk_group": 2}, RuntimeError, "the kernels take n_group up to 32"),
        ({"scale": None}, TypeError, "scale must be a number"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=f"moe_biased_topk.* {message}"):
        moe_biased_topk(lay_out(randn(3, 66)), lay_out(randn(66)), **{"k": 4} | options)


def test_direct_callers_are_checked_too():
    with pytest.raises(ValueError, match="cannot choose 5 of 8 experts from 1 of 2 groups"):
        torch.ops.mindspeed_ops.moe_biased_topk_forward(lay_out(randn(2, 8)), None, 5, 0, 2, 1, True, 1.0)
