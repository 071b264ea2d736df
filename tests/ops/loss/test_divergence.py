import math

import pytest
import softmax_oracle as oracle
import torch
from harness import DEVICE, DTYPES, assert_accurate, assert_same, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from measure import peak_bytes
from softmax_oracle import assert_within, head_of, labels_of, step, with_reference

from mindspeed_ops import linear_divergence, sim

BF16, FP16, FP32 = DTYPES
both = with_reference(linear_divergence)
every_beta = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="needs sim/'s counters, or the CPU allocator's events")


def both_ways(student, teacher, beta, labels=None, function=linear_divergence, layout="contiguous", **options):
    """Ours and the oracle's results and gradients. Each model is hidden, weight and perhaps a bias."""
    upstream, counts = [1 + torch.rand(student[0].shape[:-1])], 1 if labels is None else labels != -100
    form, teacher_form = (
        {key: options[prefix + key] for key in ("logit_scale", "softcap") if prefix + key in options}
        for prefix in ("", "teacher_")
    )

    def ours(hidden, weight, bias=None):
        *head, teacher_bias = [*(lay_out(value, layout) for value in teacher), None][:3]
        mask = None if labels is None else lay_out(labels, layout)
        return function(hidden, weight, *head, mask, beta, bias=bias, teacher_bias=teacher_bias, **options)

    def exactly(*head):
        logits = oracle.logits_of(*head, **form), oracle.logits_of(*(v.double() for v in teacher), **teacher_form)
        return [each * counts for each in oracle.divergence(*logits, beta, options.get("temperature", 1.0))]

    return *step(ours, student, upstream, layout), *step(exactly, [value.double() for value in student], upstream)


def check(student, *arguments, **options):
    results, gradients, expected, exact = both_ways(student, *arguments, **options)
    for got, wanted in zip(results, expected, strict=True):
        assert got.dtype == FP32
        assert_accurate(got, wanted)
    for got, wanted, leaf in zip(gradients, exact, student, strict=True):
        assert got.dtype == leaf.dtype
        assert_within(got, wanted, torch.finfo(student[0].dtype).eps)


FORMS = [
    {},
    {"softcap": 4.0, "logit_scale": 1.5, "temperature": 2.0},
    {"teacher_softcap": 3.0, "teacher_logit_scale": 0.5},
    {"softcap": 6.0, "teacher_softcap": 3.0, "temperature": 0.8},
]


@both
@settings(max_examples=24)
@given(
    leading=st.sampled_from([(37,), (3, 11)]),
    classes=st.sampled_from([10, 257, 700]),
    beta=st.sampled_from([0.0, 0.1, 0.5, 1.0]),
    dtypes=st.tuples(*[st.sampled_from([BF16, FP16])] * 2),
    biases=st.tuples(st.booleans(), st.booleans()),
    masks=st.booleans(),
    layout=layouts,
    chunk_size=st.sampled_from([7, 1024]),
    form=st.sampled_from(FORMS),
)
def test_against_the_oracle(function, leading, classes, beta, dtypes, biases, masks, layout, chunk_size, form):
    student, teacher = (
        [*head_of(leading, width, classes, dtype), *[randn(classes)] * has_bias]
        for width, dtype, has_bias in zip((24, 40), dtypes, biases, strict=True)
    )
    # Labels only mask, so they need not be classes.
    labels = labels_of(leading, 10 * classes) if masks else None
    check(student, teacher, beta, labels, function, layout, chunk_size=chunk_size, **form)


@pytest.mark.parametrize(("beta", "has_all"), [(0.0, False), (0.5, True), (1.0, False)])
def test_long_rows_in_slabs(beta, has_all):
    student, teacher = ([*head_of((4,), 16, 33001), *[randn(33001)] * has_all] for _ in range(2))
    check(student, teacher, beta, torch.tensor([0, -100, 1, 2]), chunk_size=3, **FORMS[3 * has_all])


@both
@every_beta
def test_a_teacher_equal_to_the_student(function, beta):
    head = head_of((6,), 16, 9000)
    results, gradients, expected, _ = both_ways(head, head, beta, function=function)
    assert results[0].abs().max() < 1e-6 and max(gradient.abs().max() for gradient in gradients) < 1e-5
    assert_accurate(results[1], expected[1])


@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_a_small_kl_loses_nothing_to_the_normalisers_rounding(beta):
    head = head_of((16,), 16, 9000)
    results, _, expected, _ = both_ways(head, [*head, randn(9000) / 30], beta)
    assert expected[0].max() < 1e-3
    assert_within(results[0], expected[0], 1e-4)


@every_beta
def test_two_confident_models_keep_their_relative_accuracy(beta):
    student, teacher = (
        [*head_of((5,), 16, 300), torch.zeros(300).index_fill(0, torch.tensor(9), 30)] for _ in range(2)
    )
    results, gradients, expected, exact = both_ways(student, teacher, beta)
    assert expected[0].max() < 1e-6
    assert_within(results[0], expected[0], 1e-4)
    assert_within(gradients[0], exact[0], 1e-2)


def masked_head(first, end):
    return [*head_of((4,), 16, 9000), torch.zeros(9000).index_fill(0, torch.arange(first, end), -math.inf)]


@both
@every_beta
def test_classes_that_both_models_rule_out_add_nothing(function, beta):
    check(masked_head(0, 6000), masked_head(0, 6000), beta, function=function)


@both
def test_a_kl_is_infinite_where_only_its_second_distribution_is_zero(function):
    narrow, wide = masked_head(0, 20), masked_head(0, 10)
    for student, teacher, beta in [(narrow, wide, 1.0), (wide, narrow, 0.0), (narrow, wide, 0.5), (wide, narrow, 0.5)]:
        check(student, teacher, beta, function=function)
    for student, teacher, beta in [(narrow, wide, 0.0), (wide, narrow, 1.0)]:
        assert both_ways(student, teacher, beta, function=function)[0][0].tolist() == [math.inf] * 4


@both
@every_beta
@pytest.mark.parametrize("model", [0, 2])
def test_nan_in_either_model_reaches_its_token_alone(function, beta, model):
    heads = [*head_of((3,), 16, 50), *head_of((3,), 16, 50)]
    heads[model][:2, 0] = math.nan
    divergence = function(*map(lay_out, heads), lay_out(torch.tensor([0, -100, 0])), beta)[0].cpu()
    assert divergence[0].isnan() and divergence[1] == 0 and divergence[2] > 0


@both
def test_the_teacher_and_the_entropy_have_no_gradient(function):
    hidden, *others = (lay_out(value).requires_grad_() for value in [*head_of((3,), 8, 20), *head_of((3,), 8, 20)])
    divergence, entropy = function(hidden, *others)
    divergence.backward(lay_out(torch.ones(3)))
    assert hidden.grad.cpu().any() and others[1].grad is None and others[2].grad is None
    assert not entropy.requires_grad
    assert not function(hidden.detach(), others[0].detach(), *others[1:])[0].requires_grad


@both
def test_no_tokens(function):
    teacher = [lay_out(value) for value in head_of((0,), 8, 20)]
    results, gradients = step(lambda *head: function(*head, *teacher), head_of((0,), 8, 20), [torch.ones(0)])
    assert_same(results + gradients, [torch.zeros(0)] * 2 + [torch.zeros(n, 8, dtype=BF16) for n in (0, 20)])


def test_a_token_has_the_same_bits_in_any_batch():
    hidden, weight, other, other_weight = map(lay_out, [*head_of((60,), 16, 9000), *head_of((60,), 24, 9000)])
    expected = linear_divergence(hidden, weight, other, other_weight)
    assert expected[0].cpu().all()
    got = linear_divergence(hidden[3:9], weight, other[3:9], other_weight, chunk_size=5)
    assert_same(got, [result[3:9] for result in expected])


@on_the_host
@pytest.mark.parametrize(("trained", "products"), [((), 2), ((0,), 5), ((0, 1), 6)])
def test_no_product_is_wasted(trained, products):
    head = [value.requires_grad_(index in trained) for index, value in enumerate(head_of((16,), 16, 16))]
    with sim.profile() as profile:
        divergence, _ = linear_divergence(*head, *head_of((16,), 16, 16))
        if trained:
            divergence.sum().backward()
    assert sum(kernel.instructions.get("M", 0) for kernel in profile.kernels) == products


@on_the_host
def test_one_chunk_of_each_models_logits_is_held_at_a_time():
    tokens, classes, chunk = 192, 6144, 64
    head, teacher = (
        [value.requires_grad_() for value in head_of((tokens,), 16, classes)],
        head_of((tokens,), 16, classes),
    )

    def both_passes():
        return torch.autograd.grad(linear_divergence(*head, *teacher, chunk_size=chunk)[0].sum(), head)

    assert 10 * chunk * classes < peak_bytes(both_passes, "cpu") - 4 * head[1].numel() < 10.2 * chunk * classes


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"beta": 1.5}, "beta must be from 0 to 1, got 1.5"),
        ({"beta": math.nan}, "beta must be from 0 to 1, got nan"),
        ({"teacher_weight": torch.zeros(21, 8)}, r"teacher_weight must have shape \[20, 8\], got \[21, 8\]"),
        ({"teacher_hidden": torch.zeros(4, 8).bfloat16()}, r"teacher_hidden must have shape \[3, Ht\], got \[4, 8\]"),
        ({"labels": torch.zeros(4).long()}, r"labels must have shape \[3\], got \[4\]"),
        ({"teacher_softcap": -1}, "teacher_softcap must be finite, and zero or more, got -1"),
        ({"teacher_logit_scale": 0}, "teacher_logit_scale must be finite and above zero, got 0"),
    ],
)
def test_bad_arguments(changes, message):
    names = "hidden", "weight", "teacher_hidden", "teacher_weight"
    arguments = dict(zip(names, [*head_of((3,), 8, 20), *head_of((3,), 8, 20)], strict=True)) | changes
    with pytest.raises(ValueError, match=f"linear_divergence: {message}"):
        linear_divergence(**{k: lay_out(v) if torch.is_tensor(v) else v for k, v in arguments.items()})
