import signal

import pytest
import torch
from harness import DEVICE, DTYPES, KernelCalls, assert_accurate, assert_same, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from measure import peak_bytes
from softmax_oracle import assert_gradient, logits_of

from mindspeed_ops import linear_cross_entropy, reference, sim

BF16, FP16, FP32 = DTYPES
REFERENCE = pytest.param(reference.linear_cross_entropy, id="reference", marks=pytest.mark.builtins)
both = pytest.mark.parametrize("function", [pytest.param(linear_cross_entropy, id="kernel"), REFERENCE])


def oracle(hidden, weight, labels, reduction="mean", chunk_size=None, **form):
    logits, kept = logits_of(hidden, weight, **form), labels >= 0
    losses = (logits.logsumexp(-1) - logits.gather(-1, (labels.long() * kept)[..., None])[..., 0]) * kept
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / max(int(kept.sum()), 1)}[reduction]


def inputs(leading, width, classes, dtype=BF16):
    labels = torch.randint(classes, leading).masked_fill(torch.rand(leading) < 0.2, -100)
    return randn(*leading, width, dtype=dtype), (randn(classes, width) / max(width, 1) ** 0.5).to(dtype), labels


def check(hidden, weight, labels, reduction="mean", layout="contiguous", function=linear_cross_entropy, **options):
    ours = [lay_out(value, layout).requires_grad_() for value in (hidden, weight)]
    exact = [value.to(hidden.dtype).double().requires_grad_() for value in (hidden, weight)]
    loss, exact_loss = (
        function(*ours, lay_out(labels, layout), reduction=reduction, **options),
        oracle(*exact, labels, reduction, **options),
    )
    assert loss.dtype == FP32
    assert_accurate(loss, exact_loss.detach())
    upstream = 16 * (1 + torch.rand(loss.shape))
    gradients = torch.autograd.grad(loss, ours, lay_out(upstream, layout))
    expected = torch.autograd.grad(exact_loss, exact, upstream.double())
    for got, wanted, given_value, value in zip(gradients, expected, ours, (hidden, weight), strict=True):
        assert got.dtype == value.dtype
        assert_gradient(got, wanted, hidden.dtype)
        assert torch.equal(given_value.detach().cpu(), value)


@both
@settings(max_examples=25)
@given(
    leading=st.sampled_from([(37,), (3, 21), (150,)]),
    width=st.integers(16, 70),
    classes=st.sampled_from([10, 64, 257, 700]),
    chunk_size=st.sampled_from([7, 37, 128, 1024]),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    dtype=st.sampled_from([BF16, FP16]),
    wide_weight=st.booleans(),
    layout=layouts,
)
def test_against_the_oracle(function, leading, width, classes, chunk_size, reduction, dtype, wide_weight, layout):
    hidden, weight, labels = inputs(leading, width, classes, dtype)
    if wide_weight:
        weight, labels = weight.float() * 1.001, labels.int()
    check(hidden, weight, labels, reduction, layout, function, chunk_size=chunk_size)


def test_the_largest_vocabulary():
    check(*inputs((12,), 16, 248320), chunk_size=8)


@both
@pytest.mark.parametrize(
    ("classes", "width", "reduction", "dtype", "form"),
    [
        (300, 16, "mean", BF16, {"logit_scale": 0.25}),
        (300, 16, "none", BF16, {"logit_scale": 2.0, "softcap": 3.0}),
        (4096, 16, "mean", FP16, {"softcap": 3.0}),
        (5000, 16, "sum", FP16, {"logit_scale": 3.0, "softcap": 30.0}),
        (33001, 32, "mean", FP16, {"logit_scale": 3.0}),
        (33001, 32, "mean", BF16, {"logit_scale": 2.0, "softcap": 3.0}),
        (33001, 16, "none", BF16, {"softcap": 3.0}),
    ],
)
def test_a_scale_and_a_cap(function, classes, width, reduction, dtype, form):
    """In float16, the scale of 3 would take a wrong label's gradient past the largest number."""
    check(*inputs((9,), width, classes, dtype), reduction, function=function, chunk_size=5, **form)


@pytest.mark.skipif(DEVICE != "cpu", reason="needs sim/'s counters")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_cube_loads_no_wide_gradient_row_by_row(reduction):
    def copies(classes):
        hidden, weight, labels = inputs((32,), 16, classes)
        with sim.checked(False), sim.profile() as profile:
            loss = linear_cross_entropy(hidden.requires_grad_(), weight.requires_grad_(), labels, reduction=reduction)
            loss.sum().backward()
        return sum(kernel.instructions.get("cube MTE2", 0) for kernel in profile.kernels)

    assert 0 < copies(66000) < 1.1 * copies(65000)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_long_rows_get_their_gradient_in_the_launch_that_measures_them(dtype):
    check(*inputs((150,), 16, 8200, dtype), chunk_size=140)


@pytest.mark.parametrize(
    ("tokens", "classes", "dtype", "weight_type"),
    [(40, 8200, BF16, BF16), (40, 8200, FP16, FP16), (21, 4100, FP16, FP32)],
)
def test_few_tokens_leave_the_weights_product_to_the_backward(tokens, classes, dtype, weight_type):
    hidden, weight, labels = inputs((tokens,), -(-(2**20) // classes), classes, dtype)
    with KernelCalls() as recorder:
        check(hidden, weight.to(weight_type), labels, chunk_size=16)
    assert any("weight_backward" in str(kernel) for kernel, *_ in recorder.calls)


@pytest.mark.parametrize(("tokens", "trains_hidden"), [(0, True), (3, False)])
def test_a_deferred_product_of_no_counted_tokens_is_zero(tokens, trains_hidden):
    hidden, weight, labels = inputs((tokens,), 256, 4100)
    hidden, weight = lay_out(hidden).requires_grad_(trains_hidden), lay_out(weight).requires_grad_()
    loss = linear_cross_entropy(hidden, weight, lay_out(labels.fill_(-100)))
    assert_same(torch.autograd.grad(loss, weight), [torch.zeros(4100, 256, dtype=BF16)])


@pytest.mark.parametrize("width", [16, 256], ids=["summed", "deferred"])
def test_the_backward_of_a_mean_works_after_the_weight_is_freed_as_fsdp_frees_it(width):
    hidden, weight, labels = map(lay_out, inputs((5,), width, 4100))
    leaves = [hidden.requires_grad_(), weight.requires_grad_()]
    expected = torch.autograd.grad(linear_cross_entropy(*leaves, labels), leaves)
    loss = linear_cross_entropy(*leaves, labels)
    weight.untyped_storage().resize_(0)
    assert_same(torch.autograd.grad(loss, leaves), expected)


@pytest.mark.builtins
def test_a_deferred_product_has_no_second_derivative():
    hidden, weight, labels = map(lay_out, inputs((5,), 256, 4100))
    leaves = [hidden.requires_grad_(), weight.requires_grad_()]
    gradients = torch.autograd.grad(linear_cross_entropy(*leaves, labels), leaves, create_graph=True)
    with pytest.raises(RuntimeError, match="there is no double backward"):
        gradients[1].sum().backward()


@pytest.mark.compiler
@pytest.mark.builtins
def test_one_graph_serves_few_tokens_and_many():
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    check(*inputs((5,), 16, 2**16), function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(*inputs((40,), 16, 2**16), function=compiled)


@pytest.mark.skipif(DEVICE != "cpu", reason="reads the CPU allocator's events")
def test_a_deferred_product_needs_no_float32_sum():
    tokens, classes, chunk = 64, 8200, 32
    hidden, weight, labels = inputs((tokens,), 128, classes)

    def step():
        loss = linear_cross_entropy(hidden.requires_grad_(), weight.requires_grad_(), labels, chunk_size=chunk)
        return torch.autograd.grad(loss, [hidden, weight])

    with sim.chip("ascend910b1", vector_cores=2):
        assert peak_bytes(step, "cpu") < 4 * weight.numel()


@both
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("tokens", [0, 5])
def test_with_no_label_everything_is_zero(function, tokens, reduction):
    leaves = [lay_out(value).requires_grad_() for value in inputs((tokens,), 8, 20)[:2]]
    loss = function(*leaves, lay_out(torch.full((tokens,), 3)), 3, reduction, 2)
    results = [loss.detach(), *torch.autograd.grad(loss, leaves, lay_out(torch.ones(loss.shape)))]
    assert_same(results, [torch.zeros(result.shape, dtype=result.dtype) for result in results])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", [0, 1])
def test_a_frozen_input_changes_nothing_for_the_other(trained, reduction):
    values = inputs((20,), 16, 50)

    def gradient(leaves):
        arguments = [lay_out(value).requires_grad_(index in leaves) for index, value in enumerate(values)]
        loss = linear_cross_entropy(*arguments, reduction=reduction, chunk_size=8)
        return torch.autograd.grad(loss, arguments[trained], loss.detach())

    assert_same(gradient([trained]), gradient([0, 1]))


def test_a_graph_that_is_kept_can_run_again_with_another_scale():
    hidden, weight, labels = map(lay_out, inputs((20,), 16, 50))
    loss = linear_cross_entropy(hidden.requires_grad_(), weight, labels)
    first, second = (
        torch.autograd.grad(loss, hidden, lay_out(torch.tensor(s)), retain_graph=True)[0].cpu() for s in (2.0, 1.0)
    )
    assert first.any()
    assert_same([first], [2 * second])


def test_a_direct_caller_who_asked_for_no_sums_still_gets_gradients():
    hidden, weight, labels = inputs((20,), 16, 50)
    ours, exact = lay_out(hidden).requires_grad_(), hidden.double().requires_grad_()
    loss = torch.ops.mindspeed_ops.linear_cross_entropy_forward(
        ours, lay_out(weight), lay_out(labels), -100, "mean", 8, False, False
    )[0]
    (gradient,) = torch.autograd.grad(loss, ours, lay_out(torch.tensor(1.0)))
    assert_gradient(gradient, torch.autograd.grad(oracle(exact, weight.double(), labels), exact)[0], BF16)


@pytest.mark.skipif(DEVICE != "cpu", reason="needs sim/'s counters")
@pytest.mark.parametrize(
    ("reduction", "trains", "products"), [("mean", True, 3), ("none", True, 4), ("mean", False, 1)]
)
def test_no_product_is_wasted(reduction, trains, products):
    hidden, weight, labels = inputs((16,), 16, 16)
    with sim.profile() as profile, torch.set_grad_enabled(trains):
        loss = linear_cross_entropy(hidden.requires_grad_(), weight.requires_grad_(), labels, reduction=reduction)
        if trains:
            loss.sum().backward()
    assert sum(kernel.instructions.get("M", 0) for kernel in profile.kernels) == products


@pytest.mark.skipif(DEVICE != "cpu", reason="reads the CPU allocator's events")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_one_chunk_of_logits_is_held_at_a_time(reduction):
    tokens, classes, chunk = 256, 6144, 64
    hidden, weight, labels = inputs((tokens,), 16, classes)

    def step():
        loss = linear_cross_entropy(hidden.requires_grad_(), weight.requires_grad_(), labels, -100, reduction, chunk)
        return torch.autograd.grad(loss.sum(), [hidden, weight])

    # A chunk in float32, its gradient in bfloat16, and the weight's gradient in float32.
    assert 6 * chunk * classes < peak_bytes(step, "cpu") - 4 * weight.numel() < 6.5 * chunk * classes


def test_a_label_that_is_no_class():
    hidden, weight, _ = map(lay_out, inputs((3,), 8, 20))
    bad, ignored = lay_out(torch.tensor([1, 20, 2])), lay_out(torch.tensor([1, -100, 2]))
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match=r"linear_cross_entropy: labels must be from 0 to 19 or .*, got 20"):
            linear_cross_entropy(hidden, weight, bad)
    else:
        assert_same(*([linear_cross_entropy(hidden, weight, labels)] for labels in (bad, ignored)))


@pytest.mark.builtins
def test_float32_runs_the_reference(monkeypatch):
    hidden, weight, labels = inputs((9,), 8, 20, FP32)
    monkeypatch.delenv("MINDSPEED_OPS_STRICT")
    monkeypatch.setattr("mindspeed_ops._core.dispatch._warned", set())
    with pytest.warns(RuntimeWarning, match="linear_cross_entropy runs its PyTorch reference: .* float32"):
        loss = linear_cross_entropy(*map(lay_out, (hidden, weight, labels)))
    assert_accurate(loss, oracle(hidden.double(), weight.double(), labels))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weight": torch.zeros(20, 9)}, ValueError, r"weight must have shape \[V, 8\], got \[20, 9\]"),
        ({"weight": torch.zeros(20, 8).half()}, TypeError, "weight must be bfloat16 or float32, got float16"),
        ({"labels": torch.zeros(4).long()}, ValueError, r"labels must have shape \[3\], got \[4\]"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be above zero, got 0"),
        ({"chunk_size": None}, TypeError, "chunk_size must be an integer, got NoneType"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = dict(zip(("hidden", "weight", "labels"), inputs((3,), 8, 20), strict=True)) | changes
    with pytest.raises(error, match=f"linear_cross_entropy: {message}"):
        linear_cross_entropy(**{k: lay_out(v) if torch.is_tensor(v) else v for k, v in arguments.items()})


@pytest.mark.builtins
def test_under_autocast_a_float32_hidden_goes_with_a_16_bit_head():
    hidden, weight, labels = map(lay_out, inputs((9,), 24, 50))
    wide = hidden.float().requires_grad_()
    with torch.autocast(DEVICE, BF16):
        loss = linear_cross_entropy(wide, weight, labels)
    expected = linear_cross_entropy(hidden.requires_grad_(), weight, labels)
    assert torch.equal(loss, expected)
    assert torch.equal(torch.autograd.grad(loss, wide)[0], torch.autograd.grad(expected, hidden)[0].float())


def test_small_probabilities_do_not_underflow_in_float16_before_the_loss_is_scaled():
    hidden, weight = randn(8, 48, dtype=torch.float16), (randn(24832, 48) / 2).half()
    labels, exact = torch.randint(24832, (8,)), weight.double().requires_grad_()
    leaf = lay_out(weight).requires_grad_()
    loss = linear_cross_entropy(lay_out(hidden), leaf, lay_out(labels))
    (got,) = torch.autograd.grad(loss, leaf, lay_out(torch.tensor(65536.0)))
    (expected,) = torch.autograd.grad(65536 * oracle(hidden.double(), exact, labels), exact)
    assert got.cpu().isfinite().all()
    assert got.cpu().any(1)[expected.half().any(1)].all()


@pytest.mark.skipif(DEVICE != "cpu", reason="an NPU only queues the chunks")
def test_a_signal_handler_runs_between_chunks_and_may_stop_the_call():
    def interrupt(*_):
        raise KeyboardInterrupt

    hidden, weight, labels = inputs((40000,), 8, 2000)
    earlier = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with sim.profile() as profile, pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
            linear_cross_entropy(hidden, weight, labels, chunk_size=4)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)
    assert len(profile.kernels) < 2 * 10000
