import inspect
import math

import pytest
import torch
from harness import DEVICE, DTYPES, assert_accurate, assert_same, check, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

import mindspeed_ops
from mindspeed_ops import fused_cross_entropy, reference
from mindspeed_ops.api.triton.fused_cross_entropy_loss import FusedCrossEntropyLossFunction

BF16, FP16, FP32 = DTYPES
REDUCTIONS = ["mean", "sum", "none"]
REFERENCE = pytest.param(reference.fused_cross_entropy, id="reference", marks=pytest.mark.builtins)
both = pytest.mark.parametrize("function", [pytest.param(fused_cross_entropy, id="kernel"), REFERENCE])


def oracle(logits, labels, ignore_index=-100, reduction="mean"):
    kept = labels != ignore_index
    picked = logits.gather(-1, (labels.long() * kept)[..., None])[..., 0]
    losses = (logits.logsumexp(-1) - picked) * kept
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / max(int(kept.sum()), 1)}[reduction]


def labels_for(shape, classes, ignored=0.3, ignore_index=-100):
    return torch.randint(classes, shape).masked_fill(torch.rand(shape) < ignored, ignore_index)


def loss_and_gradient(logits, labels, upstream, function=fused_cross_entropy, **options):
    logits = lay_out(logits).requires_grad_()
    loss = function(logits, lay_out(labels), **options)
    return [loss.detach().cpu(), torch.autograd.grad(loss, logits, lay_out(torch.tensor(upstream)))[0].cpu()]


@both
@settings(max_examples=30)
@given(
    leading=st.lists(st.integers(2, 9), min_size=1, max_size=2),
    classes=st.one_of(st.integers(10, 200), st.sampled_from([512, 513, 1089, 5000])),
    ignore_index=st.sampled_from([-100, 3, -1]),
    reduction=st.sampled_from(REDUCTIONS),
    index_type=st.sampled_from([torch.int32, torch.int64]),
    dtype=dtypes,
    layout=layouts,
)
def test_against_the_oracle(function, leading, classes, ignore_index, reduction, index_type, dtype, layout):
    arguments = {
        "logits": (2 * randn(*leading, classes)).to(dtype),
        "labels": labels_for(leading, classes, 0.3, ignore_index).to(index_type),
        "ignore_index": ignore_index,
        "reduction": reduction,
    }
    (loss,) = check(function, oracle, arguments, layout)
    assert loss.dtype == FP32


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(
    ("rows", "classes"), [(3, 248320), (1, 600001), (5, 16385), (4, 8192), (4, 8193), (20000, 7), (400, 600)]
)
def test_long_rows_and_many_rows(rows, classes, dtype):
    labels = labels_for([rows], classes, 0.02)
    labels[0], labels[-1] = 0, classes - 1
    # A rising row raises the running maximum in every strip.
    logits = (randn(rows, classes) + torch.linspace(0, 8, classes)).to(dtype)
    check(fused_cross_entropy, oracle, {"logits": logits, "labels": labels})


@pytest.mark.parametrize("offset", [-1e6, 1e6])
def test_logits_far_from_zero(offset):
    check(fused_cross_entropy, oracle, {"logits": randn(4, 20000) + offset, "labels": labels_for([4], 20000, 0)})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("masked", [-math.inf, "lowest"])
def test_masked_classes_even_in_whole_strips(masked, dtype):
    logits = randn(3, 40000, dtype=dtype)
    logits[0, :35000] = logits[1, 100:] = logits[2, ::2] = torch.finfo(dtype).min if masked == "lowest" else masked
    check(fused_cross_entropy, oracle, {"logits": logits, "labels": torch.tensor([39999, 5, 7]), "reduction": "none"})


@both
def test_rows_that_are_not_finite_harm_no_other(function):
    logits = torch.zeros(5, 4)
    logits[0, 1], logits[1, 0], logits[2], logits[3] = math.nan, -math.inf, -math.inf, math.nan
    loss, gradient = loss_and_gradient(logits, torch.tensor([0, 0, 0, -100, 0]), [1.0] * 5, function, reduction="none")
    torch.testing.assert_close(loss, torch.tensor([math.nan, math.inf, math.nan, 0, math.log(4)]), equal_nan=True)
    assert_same([gradient[3:]], [torch.tensor([[0, 0, 0, 0], [-0.75, 0.25, 0.25, 0.25]])])


def test_only_rows_with_an_upstream_gradient_get_one():
    logits, labels = lay_out(torch.zeros(2, 4)).requires_grad_(), lay_out(torch.tensor([1, 2]))
    loss = fused_cross_entropy(logits, labels, reduction="none")
    (gradient,) = torch.autograd.grad(loss, logits, lay_out(torch.tensor([0.0, 1.0])))
    assert gradient.cpu().tolist() == [[0, 0, 0, 0], [0.25, 0.25, -0.75, 0.25]]
    assert logits.detach().cpu().eq(0).all()


@both
@pytest.mark.parametrize("shape", [(3, 20000), (0, 8), (2, 0)])
def test_with_no_label_the_mean_is_zero(function, shape):
    results = loss_and_gradient(randn(*shape), torch.full(shape[:1], -100), 1.0, function)
    assert_same(results, [torch.zeros(()), torch.zeros(shape)])


def test_one_token():
    check(fused_cross_entropy, oracle, {"logits": randn(50), "labels": torch.tensor(7), "reduction": "none"})


@pytest.mark.skipif(DEVICE != "cpu", reason="needs sim/'s counters")
def test_an_ignored_row_is_not_read():
    with mindspeed_ops.sim.profile() as profile:
        fused_cross_entropy(randn(10, 20000), torch.tensor([0, -100] * 5))
    assert profile.kernels[0].read_bytes == pytest.approx(5 * 20000 * 4, rel=0.01)


@both
@pytest.mark.parametrize("label", [9, -1, 2**31 - 1, 2**32, 2**32 - 100, -(2**63)])
def test_a_label_that_is_no_class(function, label):
    """2**32 would be class 0 in 32 bits, and 2**32 - 100 the ignore_index."""
    logits, labels = randn(3, 9), torch.tensor([1, label, 8])
    if DEVICE == "cpu":
        with pytest.raises(
            ValueError, match=f"fused_cross_entropy: labels must be from 0 to 8 or .* -100, got {label}"
        ):
            function(logits, labels)
    else:
        assert_same(loss_and_gradient(logits, labels, 1.0), loss_and_gradient(logits, torch.tensor([1, -100, 8]), 1.0))


def test_the_backward_kernel_takes_a_label_that_is_no_class_as_ignored():
    """The backward checks no labels, so this reaches the kernel on any device, and in checked mode."""
    logits, labels = lay_out(randn(4, 9)), lay_out(torch.tensor([1, -100, -100, -100]))
    stats = torch.ops.mindspeed_ops.cross_entropy_forward(logits, labels, None, -100, "sum")[3]
    gradients = [
        torch.ops.mindspeed_ops.cross_entropy_backward(logits, given, stats, None, None, None, -100)
        for given in (labels, lay_out(torch.tensor([1, 9, -1, 2**32])))
    ]
    assert gradients[0].cpu().ne(0).any(1).tolist() == [True, False, False, False]
    assert_same(gradients[:1], gradients[1:])


@pytest.mark.parametrize("layout", ["contiguous", "strided"])
@pytest.mark.parametrize(("dtype", "weight_type"), [(BF16, FP32), (FP16, FP16), (FP32, FP32)])
@pytest.mark.parametrize("weight_shape", [(3, 1500), pytest.param((), marks=pytest.mark.builtins)])
def test_the_weighted_sum(weight_shape, dtype, weight_type, layout):
    def weighted(logits, loss_weight, labels):
        return (oracle(logits, labels, reduction="none") * loss_weight).sum()

    arguments = {
        "logits": randn(3, 1500, 20, dtype=dtype),
        "loss_weight": torch.rand(weight_shape).to(weight_type),
        "labels": labels_for([3, 1500], 20),
    }
    check(FusedCrossEntropyLossFunction.apply, weighted, arguments, layout)


def test_the_weighted_sum_has_its_upstream_signature_and_takes_constant_weights():
    assert list(inspect.signature(FusedCrossEntropyLossFunction.apply).parameters) == [
        "logits",
        "loss_weight",
        "labels",
    ]
    logits, labels = randn(6, 30), labels_for([6], 30, 0)
    loss, gradient = loss_and_gradient(
        logits, labels, 1.0, lambda x, y: FusedCrossEntropyLossFunction.apply(x, lay_out(torch.tensor(0.5)), y)
    )
    assert_accurate(loss, oracle(logits.double(), labels, reduction="sum") / 2)
    assert_accurate(gradient, (logits.double().softmax(1) - torch.eye(30)[labels]) / 2)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"labels": torch.zeros(4).long()}, ValueError, r"labels must have shape \[3\], got \[4\]"),
        ({"labels": torch.zeros(3)}, TypeError, "labels must be int32 or int64, got float32"),
        ({"logits": torch.zeros(())}, ValueError, "logits must have shape"),
        ({"reduction": "max"}, ValueError, "reduction must be one of 'mean', 'sum', 'none', got 'max'"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer, got NoneType"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"logits": randn(3, 5), "labels": torch.zeros(3).long()} | changes
    with pytest.raises(error, match=f"fused_cross_entropy: {message}"):
        fused_cross_entropy(**{k: lay_out(v) if torch.is_tensor(v) else v for k, v in arguments.items()})


def test_shapes_that_would_lead_a_kernel_astray():
    logits, labels, short = lay_out(randn(3, 5)), lay_out(torch.zeros(3).long()), lay_out(randn(2))
    with pytest.raises(ValueError, match=r"fused_cross_entropy_loss: loss_weight must have shape \[3\], got \[2\]"):
        FusedCrossEntropyLossFunction.apply(logits, short, labels)
    with pytest.raises(ValueError, match=r"weights must have shape \[3\], got \[2\]"):
        torch.ops.mindspeed_ops.cross_entropy_forward(logits, labels, short, -100, "sum")
    with pytest.raises(ValueError, match=r"stats must have shape \[2, tokens\], got \[2\]"):
        torch.ops.mindspeed_ops.cross_entropy_backward(logits, labels, short, None, None, None, -100)
    with pytest.raises(ValueError, match=r"upstream must have shape \[\], got \[0\]"):
        torch.ops.mindspeed_ops.loss_scale(logits, short[:0], short[0], FP32)


@pytest.mark.slow
def test_the_tail_of_logits_past_4_gib():
    classes, tail = 248320, 4
    rows = 2**31 // classes + 2 * tail
    compact, labels = randn(tail, classes, dtype=BF16), labels_for([rows], classes, 0)
    huge = torch.ones(rows, classes, dtype=BF16)
    huge[-tail:] = compact
    results = loss_and_gradient(huge, labels, [1.0] * rows, reduction="none")
    assert_same(
        [r[-tail:] for r in results], loss_and_gradient(compact, labels[-tail:], [1.0] * tail, reduction="none")
    )
