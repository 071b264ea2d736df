import math

import pytest
import torch
from harness import DEVICE, DTYPES, LAYOUTS, assert_accurate, assert_same, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import moe_topk_softmax, reference, topk_softmax

REFERENCE = pytest.param(reference.moe_topk_softmax, id="reference", marks=pytest.mark.builtins)
both = pytest.mark.parametrize("function", [pytest.param(moe_topk_softmax, id="kernel"), REFERENCE])


def oracle(logits, k, renormalize=False):
    ranked = [
        sorted(range(len(row)), key=lambda expert, row=row: (-row[expert], expert))[:k] for row in logits.tolist()
    ]
    ids = torch.tensor(ranked, dtype=torch.int64).view(-1, k)
    powers = (logits - logits.detach().amax(1, keepdim=True)).exp()
    chosen = powers.gather(1, ids)
    return chosen / (chosen if renormalize else powers).sum(1, keepdim=True), ids


def check(logits, k, renormalize=False, layout="contiguous", function=moe_topk_softmax):
    ours, exact = lay_out(logits, layout).requires_grad_(), logits.double().requires_grad_()
    (weights, ids), (exact_weights, exact_ids) = function(ours, k, renormalize), oracle(exact, k, renormalize)
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    assert ids.cpu().tolist() == exact_ids.tolist()
    assert_accurate(weights, exact_weights.detach(), "weights")
    upstream = randn(*weights.shape)
    (gradient,) = torch.autograd.grad(weights, ours, lay_out(upstream, layout))
    assert gradient.dtype == logits.dtype
    if k == 1 and (renormalize or logits.shape[1] == 1):
        assert not gradient.cpu().any()
    else:
        assert_accurate(gradient, torch.autograd.grad(exact_weights, exact, upstream.double())[0], "gradient")
    assert torch.equal(ours.detach().cpu(), logits)


@both
@settings(max_examples=40)
@given(
    tokens=st.integers(3, 40),
    experts=st.one_of(st.integers(1, 130), st.sampled_from([160, 256, 384, 512, 513, 1024])),
    k=st.integers(1, 32),
    renormalize=st.booleans(),
    ties=st.booleans(),
    dtype=dtypes,
    layout=layouts,
)
def test_against_the_oracle(function, tokens, experts, k, renormalize, ties, dtype, layout):
    logits = randn(tokens, experts)
    check((logits.round() if ties else logits).to(dtype), min(k, experts), renormalize, layout, function)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(400, 1024, 32), (700, 512, 10), (13000, 8, 2), (9000, 32, 32), (0, 64, 4)]
)
def test_many_tiles_and_none(tokens, experts, k, dtype):
    check(randn(tokens, experts, dtype=dtype), k)


@pytest.mark.parametrize("start", [0, 31, 500, 992])
def test_all_the_best_in_one_place(start):
    logits = randn(3, 1024)
    logits[:, start : start + 32] += 9
    check(logits, 32, True)


@both
@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("experts", [8, 100, 1024])
def test_ties_nan_and_infinities(function, experts, renormalize):
    logits = torch.zeros(6, experts)
    logits[1, 0], logits[2], logits[3, -1], logits[4], logits[5, :-1] = -0.0, math.nan, math.nan, -math.inf, -math.inf
    weights, ids = (result.cpu() for result in function(lay_out(logits), 2, renormalize))
    assert ids.tolist() == [[0, 1]] * 5 + [[experts - 1, 0]]
    share = 0.5 if renormalize else 1 / experts
    expected = torch.tensor([[share] * 2] * 2 + [[math.nan] * 2] * 3 + [[1, 0]])
    torch.testing.assert_close(weights, expected, equal_nan=True)


@pytest.mark.parametrize(("experts", "k"), [(256, 8), (300, 3), (512, 10), (512, 16), (1024, 32)])
def test_a_tie_goes_to_the_lower_expert_even_from_a_block_with_a_lower_maximum(experts, k):
    logits = torch.zeros(3, experts)
    logits[0, -1], logits[1, -8 * k + 8 :: 8], logits[2, ::2] = 1, 1, -0.0
    check(logits, k)


def test_experts_whose_weights_underflow_are_still_in_order():
    weights, ids = moe_topk_softmax(lay_out(torch.tensor([[-300, 500, -200, -400.0]])), 3)
    assert (weights.cpu().tolist(), ids.cpu().tolist()) == ([[1, 0, 0]], [[1, 2, 0]])


def buffers(tokens, k, index_type=torch.int32, layout="contiguous"):
    types = (torch.float32, index_type, index_type)
    return [lay_out(torch.full((tokens, k), -1, dtype=dtype), layout) for dtype in types]


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("tokens", "k"), [(1, 1), (700, 10), (9, 20)])
def test_the_vllm_call_fills_its_arguments(tokens, k, layout, index_type):
    logits = lay_out(randn(tokens, 200, dtype=DTYPES[0])).requires_grad_()
    weights, ids, positions = buffers(tokens, k, index_type, layout)
    assert topk_softmax(weights, ids, positions, logits, True) is None
    assert not weights.requires_grad
    assert_same([weights, ids.cpu().int()], [result.detach() for result in moe_topk_softmax(logits, k, True)])
    assert positions.cpu().tolist() == [[j * tokens + t for j in range(k)] for t in range(tokens)]


def test_the_vllm_call_without_positions_writes_only_its_slices():
    weights, ids, _ = buffers(5, 2)
    topk_softmax(weights[1:4], ids[1:4], None, lay_out(torch.zeros(3, 8)))
    assert ids.cpu().tolist() == [[-1, -1], *[[0, 1]] * 3, [-1, -1]]
    assert weights.cpu().tolist() == [[-1, -1], *[[0.125, 0.125]] * 3, [-1, -1]]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda w, i, p, x: (w.half(), i, p, x), TypeError, "topk_weights must be float32, got float16"),
        (lambda w, i, p, x: (w[:2], i, p, x), ValueError, r"topk_weights must have shape \[3, K\], got \[2, 2\]"),
        (lambda w, i, p, x: (w, i[:, :1], p, x), ValueError, r"topk_ids must have shape \[3, 2\], got \[3, 1\]"),
        (lambda w, i, p, x: (w, i, w, x), TypeError, "token_expert_indices must be int32 or int64, got float32"),
        (
            lambda w, i, p, x: (w, i, p, x[:, :1]),
            ValueError,
            "the K of topk_weights must be from 1 to the 1 experts, got 2",
        ),
        (lambda w, i, p, x: (w, i, i, x), ValueError, "token_expert_indices changes in place, .* with topk_ids"),
        (lambda w, i, p, x: (w, i, p, w), ValueError, "topk_weights changes in place, .* with gating_output"),
        (lambda w, i, p, x: (w, i, p[:1].expand(3, 2), x), ValueError, "token_expert_indices .* must not share memory"),
    ],
)
def test_bad_arguments_change_nothing(change, error, message):
    outputs = buffers(3, 2)
    with pytest.raises(error, match=f"topk_softmax: {message}"):
        topk_softmax(*change(*outputs, lay_out(randn(3, 8))))
    assert all(output.cpu().eq(-1).all() for output in outputs)


@pytest.mark.parametrize(("k", "error"), [(0, ValueError), (9, ValueError), (2.0, TypeError)])
def test_a_bad_k(k, error):
    with pytest.raises(error, match="moe_topk_softmax: k must be"):
        moe_topk_softmax(lay_out(randn(3, 8)), k)


@pytest.mark.builtins
@pytest.mark.parametrize(("experts", "k"), [(1025, 2), (64, 33)])
def test_past_the_limits_the_reference_runs(experts, k, monkeypatch):
    logits = randn(3, experts)
    with pytest.raises(RuntimeError, match=r"E from 1 to 1024|K from 1 to 32"):
        moe_topk_softmax(lay_out(logits), k)
    monkeypatch.delenv("MINDSPEED_OPS_STRICT")
    monkeypatch.setattr("mindspeed_ops._core.dispatch._warned", set())
    with pytest.warns(RuntimeWarning, match="runs its PyTorch reference"):
        check(logits, k)


def test_direct_callers_stay_inside_their_buffers():
    logits, weights = lay_out(randn(2, 8)), lay_out(torch.full((2, 2), 0.5))
    with pytest.raises(RuntimeError, match="tiling refused"):
        torch.ops.mindspeed_ops.moe_topk_softmax_forward(torch.empty(2, 1025, device=DEVICE), 2)
    ids, upstream = lay_out(torch.tensor([[8, 3], [-1, 2**31 - 1]], dtype=torch.int32)), lay_out(torch.eye(2))
    gradient = torch.ops.mindspeed_ops.moe_topk_softmax_backward(upstream, logits, weights, ids, True)
    assert gradient.cpu().nonzero().tolist() == [[0, 3]]
    with pytest.raises(ValueError, match=r"ids must have shape \[2, 2\], got \[1, 2\]"):
        torch.ops.mindspeed_ops.moe_topk_softmax_backward(upstream, logits, weights, ids[:1], True)
