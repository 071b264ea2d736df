import math

import pytest
import softmax_oracle as oracle
import torch
from harness import DEVICE, DTYPES, assert_accurate, assert_same, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from measure import peak_bytes
from softmax_oracle import assert_gradient, assert_within, head_of, labels_of, step, with_reference

from mindspeed_ops import fused_log_probs, linear_log_probs, sim

BF16, FP16, FP32 = DTYPES
on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="needs sim/'s counters, or the CPU allocator's events")


def upstream_for(labels, leading, used=(True, True)):
    return [randn(*shape) if use else None for shape, use in zip((labels.shape, leading), used, strict=True)]


def assert_results(results, expected):
    assert [result.dtype for result in results] == [FP32] * 4 + [torch.int64]
    for index in (0, 1, 3):
        assert_accurate(results[index], expected[index], f"result {index}")
    # The mean of random logits is far smaller than they are.
    torch.testing.assert_close(results[2].double(), expected[2], rtol=1e-5, atol=1e-6)
    assert torch.equal(results[4], expected[4])


def check_logits(logits, labels, function=fused_log_probs, layout="contiguous", used=(True, True), temperature=1.0):
    upstream, given_labels = upstream_for(labels, logits.shape[:-1], used), lay_out(labels, layout)
    options = {"temperature": temperature, "return_statistics": True}
    results, (gradient,) = step(lambda x: function(x, given_labels, **options), [logits], upstream, layout)
    expected, (exact,) = step(lambda x: oracle.log_probs(x, labels, temperature), [logits.double()], upstream)
    assert_results(results, expected)
    assert gradient.dtype == logits.dtype
    assert_accurate(gradient, exact, "the gradient")


def check_head(leaves, labels, function=linear_log_probs, layout="contiguous", used=(True, True), **options):
    """The leaves are hidden, weight and perhaps a bias."""
    dtype, upstream = leaves[0].dtype, upstream_for(labels, leaves[0].shape[:-1], used)
    form = {key: options[key] for key in ("logit_scale", "softcap") if key in options}

    def ours(hidden, weight, bias=None):
        return function(hidden, weight, lay_out(labels, layout), bias=bias, return_statistics=True, **options)

    def exactly(*head):
        return oracle.log_probs(oracle.logits_of(*head, **form), labels, options.get("temperature", 1.0))

    results, gradients = step(ours, leaves, upstream, layout)
    rounded = [leaves[0], leaves[1].to(dtype), *leaves[2:]]
    expected, exact = step(exactly, [leaf.double() for leaf in rounded], upstream)
    assert_results(results, expected)
    assert [gradient.dtype for gradient in gradients] == [leaf.dtype for leaf in leaves]
    for got, wanted in zip(gradients, exact, strict=True):
        assert_within(got, wanted, torch.finfo(dtype).eps)
    return gradients, exact


shapes = st.sampled_from([(37,), (3, 21)])
picks = st.sampled_from([(), (1,), (5,)])
uses = st.sampled_from([(True, True), (True, False), (False, True)])


@with_reference(fused_log_probs)
@settings(max_examples=20)
@given(shapes, st.sampled_from([3, 64, 257, 700]), picks, dtypes, layouts, uses, st.sampled_from([1.0, 0.6]))
def test_given_logits_against_the_oracle(function, leading, classes, each, dtype, layout, used, temperature):
    logits, labels = (2 * randn(*leading, classes)).to(dtype), labels_of((*leading, *each), classes)
    check_logits(logits, labels.int() if each else labels, function, layout, used, temperature)


@with_reference(linear_log_probs)
@settings(max_examples=20)
@given(
    leading=shapes,
    width=st.integers(16, 70),
    classes=st.sampled_from([10, 64, 257, 700]),
    each=picks,
    dtype=st.sampled_from([BF16, FP16]),
    wide=st.booleans(),
    has_bias=st.booleans(),
    layout=layouts,
    used=uses,
    chunk_size=st.sampled_from([7, 37, 1024]),
    form=st.sampled_from([{}, {"logit_scale": 1.5, "softcap": 4.0, "temperature": 0.7}, {"temperature": 2.0}]),
)
def test_a_head_against_the_oracle(
    function, leading, width, classes, each, dtype, wide, has_bias, layout, used, chunk_size, form
):
    hidden, weight = head_of(leading, width, classes, dtype)
    leaves = [hidden, weight.float() * 1.001 if wide else weight]
    leaves += [randn(classes, dtype=FP32 if wide else dtype)] * has_bias
    check_head(leaves, labels_of((*leading, *each), classes), function, layout, used, chunk_size=chunk_size, **form)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_long_rows_with_the_most_labels_and_repeats(dtype):
    labels = labels_of((3, 256), 30011)
    labels[0, :5], labels[1] = torch.tensor([0, 30010, 7, 7, 7]), -100
    check_logits((2 * randn(3, 30011)).to(dtype), labels)


@pytest.mark.parametrize(
    ("classes", "form"),
    [(33001, {"softcap": 5.0}), (33024, {}), pytest.param(248320, {"softcap": 5.0}, marks=pytest.mark.slow)],
)
def test_a_vocabulary_in_slabs(classes, form):
    """33024 is three whole slabs. The labels lie at their edges, and in what is left over."""
    labels = torch.tensor([0, 10751, 10752, 11008, -100, 32256, classes - 1])
    gradients, exact = check_head([*head_of((7,), 16, classes), randn(classes)], labels, chunk_size=4, **form)
    assert_gradient(gradients[1], exact[1], BF16)


@pytest.mark.slow
def test_labels_whose_strips_share_a_chain():
    check_logits(randn(2, 600000), labels_of((2, 256), 600000))


@with_reference(fused_log_probs)
@pytest.mark.parametrize("classes", [50, 20000])
def test_the_lowest_class_at_the_maximum_wins(function, classes):
    logits = randn(3, classes)
    logits[0, [0, 8]] = logits[1, [17, 18, classes - 1]] = logits[2, [classes - 2, classes - 1]] = 6
    check_logits(logits, torch.tensor([4, 18, classes - 2]), function)


@with_reference(fused_log_probs)
@pytest.mark.parametrize("classes", [50, 20000])
@pytest.mark.parametrize("used", [(True, False), (False, True)], ids=["log_probs", "entropy"])
def test_confident_tokens_keep_their_relative_accuracy(function, classes, used):
    """float64 would cancel too, so the oracle works from the other classes' sum."""
    misses = torch.tensor([1e-2, 1e-5, 1e-8, 1e-12, 1e-15])
    logits, labels = randn(5, classes), torch.tensor([0, 7, classes - 1, classes // 2, 33])
    is_label = torch.arange(classes) == labels[:, None]
    logits[is_label] = logits.logsumexp(-1) - misses.log()
    y = logits.double() - logits.double()[is_label][:, None]
    rest = y.exp().masked_fill(is_label, 0).sum(-1, keepdim=True)
    p, log_p = y.exp() / (1 + rest), y - rest.log1p()
    entropy = -(p * log_p).sum(-1, keepdim=True)
    exact = torch.where(is_label, rest / (1 + rest), -p) if used[0] else -p * (log_p + entropy)

    upstream = [torch.ones(5) if use else None for use in used]
    results, (gradient,) = step(lambda x: function(x, lay_out(labels)), [logits], upstream)
    for got, wanted in [(results[0], log_p[is_label]), (results[1], entropy[:, 0]), (gradient, exact)]:
        torch.testing.assert_close(got.double(), wanted, rtol=1e-4, atol=0)


@with_reference(fused_log_probs)
def test_logits_of_minus_infinity_have_no_probability(function):
    logits = randn(3, 30000)
    logits[0, :25000] = logits[1, 5:] = logits[2, ::2] = -math.inf
    check_logits(logits, torch.tensor([29999, 2, 1]), function)
    log_probs, entropy = function(lay_out(logits), lay_out(torch.tensor([0, 5, 2])))
    assert log_probs.cpu().tolist() == [-math.inf] * 3 and entropy.cpu().isfinite().all()


@with_reference(linear_log_probs)
@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_a_bias_of_minus_infinity(function, softcap):
    bias = randn(300).index_fill(0, torch.arange(200, 300), -math.inf)
    check_head([*head_of((9,), 16, 300), bias], labels_of((9,), 200), function, softcap=softcap)


@with_reference(fused_log_probs)
@pytest.mark.parametrize("classes", [9, 20000])
def test_a_row_with_no_softmax_is_nan_unless_it_is_ignored(function, classes):
    logits = randn(7, classes)
    logits[[0, 3], 1], logits[[1, 4], -1], logits[[2, 5]] = math.nan, math.inf, -math.inf
    labels = lay_out(torch.tensor([0, 0, 0, -100, -100, -100, 0]))
    results, (gradient,) = step(lambda x: function(x, labels), [logits], [torch.ones(7)] * 2)
    for result in results:
        assert result[:3].isnan().all() and not result[3:6].any() and result[6].isfinite() and result[6] != 0
    assert not gradient[3:6].any() and gradient[6].isfinite().all()


@pytest.mark.parametrize(("classes", "form"), [(700, {"softcap": 3.0}), (33001, {})])
def test_a_token_has_the_same_bits_in_any_batch(classes, form):
    tokens = 300 if classes < 1000 else 20
    hidden, weight = map(lay_out, head_of((tokens,), 272, classes))
    labels = lay_out(torch.randint(classes, (tokens, 2)))
    expected = linear_log_probs(hidden, weight, labels, return_statistics=True, **form)
    assert expected[0].cpu().all()
    for rows, chunk_size in [(slice(5, 6), 1024), (slice(3, 20), 16), (slice(1, None), 129)]:
        got = linear_log_probs(hidden[rows].requires_grad_(), weight, labels[rows, 1], chunk_size=chunk_size, **form)
        assert_same([result.detach() for result in got], [expected[0][rows, 1], expected[1][rows]])


@with_reference(linear_log_probs)
@pytest.mark.parametrize("tokens", [0, 5])
def test_with_no_label_everything_is_zero(function, tokens):
    labels = lay_out(torch.full((tokens,), 3))
    results, gradients = step(
        lambda hidden, weight, bias: function(hidden, weight, labels, 3, 2, bias=bias, return_statistics=True),
        [*head_of((tokens,), 8, 20), randn(20)],
        [torch.ones(tokens)] * 2,
    )
    assert [tuple(each.shape) for each in results + gradients] == [(tokens,)] * 5 + [(tokens, 8), (20, 8), (20,)]
    assert not any(each.any() for each in results + gradients)


def test_one_token_and_none():
    check_logits(randn(50), torch.tensor(7))
    check_logits(randn(50), torch.tensor([7, 9]))
    labels = lay_out(torch.zeros(0).long())
    results, (gradient,) = step(lambda x: fused_log_probs(x, labels), [randn(0, 8)], [torch.ones(0)] * 2)
    assert [each.shape for each in (*results, gradient)] == [(0,), (0,), (0, 8)]


@pytest.mark.parametrize("trained", [0, 1, 2])
def test_a_frozen_input_changes_nothing_for_the_others(trained):
    values, labels = [*head_of((20,), 16, 50), randn(50)], lay_out(labels_of((20,), 50))

    def gradient(leaves):
        hidden, weight, bias = given = [lay_out(v).requires_grad_(i in leaves) for i, v in enumerate(values)]
        log_probs, _ = linear_log_probs(hidden, weight, labels, chunk_size=8, bias=bias)
        return torch.autograd.grad(log_probs, given[trained], log_probs.detach())

    assert gradient([trained])[0].cpu().any()
    assert_same(gradient([trained]), gradient([0, 1, 2]))


@pytest.mark.parametrize("view", [lambda x: x[:, :-1], lambda x: x[:, -1:], lambda x: x[::2, 1:, 3:900]])
def test_a_slice_of_the_logits_is_not_copied(view):
    logits = view(lay_out(randn(3, 6, 1000, dtype=BF16)))
    labels = lay_out(labels_of(logits.shape[:-1], 800))
    with torch.autograd.profiler.profile() as profile:
        results = fused_log_probs(logits, labels)
    assert "aten::clone" not in {event.name for event in profile.function_events}
    assert_same(results, fused_log_probs(logits.contiguous(), labels))


@on_the_host
@pytest.mark.parametrize(("trained", "products"), [((), 1), ((0,), 3), ((0, 1), 4)])
def test_no_product_is_wasted(trained, products):
    head = [value.requires_grad_(index in trained) for index, value in enumerate(head_of((16,), 16, 16))]
    with sim.profile() as profile:
        log_probs, entropy = linear_log_probs(*head, labels_of((16,), 16))
        if trained:
            (log_probs + entropy).sum().backward()
    assert sum(kernel.instructions.get("M", 0) for kernel in profile.kernels) == products


@on_the_host
@pytest.mark.parametrize("tokens", [128, 512])
def test_memory_does_not_grow_with_the_tokens(tokens):
    classes, chunk = 6144, 64
    head, labels = [value.requires_grad_() for value in head_of((tokens,), 16, classes)], labels_of((tokens,), classes)

    def both_passes():
        return torch.autograd.grad(linear_log_probs(*head, labels, chunk_size=chunk)[0].sum(), head)

    # A chunk in float32, its gradient in bfloat16, and the weight's gradient in float32.
    assert 6 * chunk * classes < peak_bytes(both_passes, "cpu") - 4 * head[1].numel() < 6.2 * chunk * classes


def test_a_label_that_is_no_class():
    logits, bad, ignored = map(lay_out, (randn(3, 20), torch.tensor([1, 20, 2]), torch.tensor([1, -100, 2])))
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match=r"fused_log_probs: labels must be from 0 to 19 or .*, got 20"):
            fused_log_probs(logits, bad)
    else:
        assert_same(fused_log_probs(logits, bad), fused_log_probs(logits, ignored))


def test_too_many_labels_have_no_kernel():
    logits, labels = lay_out(randn(2, 300)), lay_out(torch.zeros(2, 257).long())
    with pytest.raises(RuntimeError, match=r"fused_log_probs has no kernel .* K up to 256"):
        fused_log_probs(logits, labels)
    with pytest.raises(ValueError, match="the kernels take 1 to 256 labels a token, got 257"):
        torch.ops.mindspeed_ops.log_probs_forward(logits, labels, -100, 1.0, False)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": torch.zeros(4).long()}, ValueError, r"labels must have shape \[3\], got \[4\]"),
        ({"labels": torch.zeros(4, 2).long()}, ValueError, r"labels must have shape \[3, K\], got \[4, 2\]"),
        ({"labels": torch.zeros(3, 0).long()}, ValueError, "labels must have K above zero"),
        ({"bias": torch.zeros(19)}, ValueError, r"bias must have shape \[20\], got \[19\]"),
        ({"temperature": 0}, ValueError, "temperature must be finite and above zero, got 0"),
        ({"temperature": torch.ones(3)}, TypeError, "temperature must be a number, got Tensor"),
        ({"temperature": 1e-60}, ValueError, "the scale, and any cap, over the temperature must .* fit float32"),
        ({"logit_scale": math.inf}, ValueError, "logit_scale must be finite and above zero, got inf"),
        ({"softcap": -1.0}, ValueError, "softcap must be finite, and zero or more, got -1.0"),
        ({"softcap": math.nan}, ValueError, "softcap must be finite, and zero or more, got nan"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be above zero, got 0"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = dict(zip(("hidden", "weight"), head_of((3,), 8, 20), strict=True), labels=torch.zeros(3).long())
    with pytest.raises(error, match=f"linear_log_probs: {message}"):
        linear_log_probs(**{k: lay_out(v) if torch.is_tensor(v) else v for k, v in (arguments | changes).items()})
