import math

import pytest
import torch
from harness import DEVICE, assert_same, lay_out, randn, rms

from mindspeed_ops import moe_experts, reference, sim
from mindspeed_ops.ops.moe import mixture

GPT_OSS = {"swiglu_alpha": 1.702, "up_bias": 1.0, "interleaved": True}
host_only = pytest.mark.skipif(DEVICE != "cpu", reason="it sets the simulated chip")


def oracle(hidden, w13, w2, expert_ids, weights, w13_bias=None, w2_bias=None, **options):
    limit, y = options.get("swiglu_limit", math.inf), 0 * hidden
    for expert in range(len(w13)):
        token, choice = (expert_ids == expert).nonzero(as_tuple=True)
        pairs = hidden[token] @ w13[expert].T + (0 if w13_bias is None else w13_bias[expert])
        gate, up = (pairs[:, ::2], pairs[:, 1::2]) if options.get("interleaved") else pairs.chunk(2, 1)
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + options.get("up_bias", 0)
        act = up * gate / (1 + torch.exp(-options.get("swiglu_alpha", 1) * gate))
        output = act @ w2[expert].T + (0 if w2_bias is None else w2_bias[expert])
        y = y.index_add(0, token, weights[token, choice, None] * output)
    return y


def routed(counts, choices, absent=0):
    """Ids in no order, with these counts for the experts, and some that name none."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    absent += -(len(ids) + absent) % choices
    ids = torch.cat([ids, torch.tensor([-1, len(counts)]).repeat(absent)[:absent]])
    return ids[torch.randperm(len(ids))].view(-1, choices)


def inputs(ids, experts, width, channels, dtype=torch.float16, biases=()):
    shapes = {"w13_bias": (experts, 2 * channels), "w2_bias": (experts, width)}
    return {
        "hidden": randn(len(ids), width, dtype=dtype),
        "w13": (randn(experts, 2 * channels, width) / width**0.5).to(dtype),
        "w2": (randn(experts, width, channels) / channels**0.5).to(dtype),
        "expert_ids": ids,
        "weights": torch.rand(ids.shape),
    } | {name: randn(*shapes[name], dtype=dtype) for name in biases}


def step(function, tensors, dy, trained=None, **options):
    trained = trained or [name for name, tensor in tensors.items() if tensor.is_floating_point()]
    given = {name: tensor.detach().requires_grad_(name in trained) for name, tensor in tensors.items()}
    y = function(**given, **options)
    gradients = torch.autograd.grad(y, [given[name] for name in trained], dy)
    return dict(zip(["y", *trained], [y.detach(), *gradients], strict=True))


def on_device(tensors, transposed=False):
    matrices = {name: lay_out(tensors[name].mT.contiguous()).mT for name in ("w13", "w2") if transposed}
    return {name: lay_out(tensor) for name, tensor in tensors.items()} | matrices


def check(tensors, function=moe_experts, transposed=False, trained=None, **options):
    """A result passes through four roundings at most, and each is a fifth to a third of an epsilon."""
    dy, given = randn(*tensors["hidden"].shape, dtype=tensors["hidden"].dtype), on_device(tensors, transposed)
    got = step(function, given, lay_out(dy), trained, **options)
    exact = {name: tensor.double() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}
    for name, expected in step(oracle, exact, dy.double(), trained, **options).items():
        result, like = got[name].cpu(), given.get(name, given["hidden"])
        assert (result.shape, result.dtype) == (like.shape, like.dtype)
        assert rms(result.double() - expected) < torch.finfo(dy.dtype).eps * rms(expected), name
    return got


@pytest.fixture(params=["gathered", "copied"])
def either_way(request, monkeypatch):
    """The sizes that a test can afford would not reach both."""
    monkeypatch.setattr(mixture, "_gathers", lambda *_: request.param == "gathered")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_uneven_empty_and_absent_experts(either_way, dtype):
    check(inputs(routed([140, 0, 1, 17, 0], 3, absent=9), 5, 48, 80, dtype))


@pytest.mark.builtins
@pytest.mark.parametrize(("transposed", "options"), [(True, GPT_OSS), (False, {})])
def test_a_bias_and_gpt_oss_layouts(either_way, transposed, options):
    tensors = inputs(routed([67, 1, 0, 3], 2, absent=3), 4, 32, 208, biases=["w13_bias"])
    got = check(tensors, transposed=transposed, **options)
    assert got["w13"].mT.is_contiguous() == got["w2"].mT.is_contiguous() == transposed


@pytest.mark.builtins
@pytest.mark.parametrize("function", [moe_experts, reference.moe_experts], ids=["kernel", "reference"])
@pytest.mark.parametrize("options", [GPT_OSS, {}])
def test_sizes_that_are_no_multiples_of_16_and_both_biases(function, options):
    check(inputs(routed([20, 5, 9], 2, absent=4), 3, 41, 23, biases=["w13_bias", "w2_bias"]), function, **options)


@pytest.mark.parametrize("options", [GPT_OSS, {}])
def test_the_limit(options):
    """The products are exact, so that no rounding takes one across the limit."""
    tensors = inputs(routed([30, 34], 2), 2, 32, 32)
    tensors |= {name: torch.randint_like(tensors[name], -1, 2) for name in ("hidden", "w13")}
    check(tensors, swiglu_limit=2.5, **options)


@pytest.mark.parametrize("trained", ["hidden", "w13", "w2", "weights"])
def test_each_gradient_alone(either_way, trained):
    check(inputs(routed([20, 0, 30], 2, absent=2), 3, 32, 16), trained=[trained])


@host_only
@pytest.mark.parametrize(
    ("counts", "choices", "width", "channels"),
    [
        # Tiles of each shape, thick strips and several of them, and more tiles than the backlog holds.
        ([270, 3, 530], 1, 64, 400),
        # Several pieces in a tile, and several strips in a weight's gradient.
        ([33, 20], 2, 1040, 16),
        # One expert has every token four times, which overflows its slot.
        ([600, 4], 4, 272, 16),
        pytest.param([257, 0, 700, 1, 140, 290, 30, 1100], 2, 2064, 336, marks=pytest.mark.slow),
    ],
)
def test_how_the_work_is_cut_changes_no_bit(counts, choices, width, channels, monkeypatch):
    tensors = inputs(routed(counts, choices), len(counts), width, channels)
    dy = randn(*tensors["hidden"].shape, dtype=torch.float16)
    monkeypatch.setattr(mixture, "_gathers", lambda *_: True)
    with sim.chip(vector_cores=2):
        check(tensors)
        expected = step(moe_experts, tensors, dy).values()
    with sim.chip("ascend910b3"):
        assert_same(step(moe_experts, tensors, dy).values(), expected)
        monkeypatch.setattr(mixture, "_gathers", lambda *_: False)
        assert_same(step(moe_experts, tensors, dy).values(), expected)


def test_a_token_does_not_depend_on_the_others():
    tensors = inputs(routed([100, 60], 2), 2, 32, 144)
    dy = randn(80, 32, dtype=torch.float16)
    few = tensors | {name: tensors[name][:3] for name in ("hidden", "expert_ids", "weights")}
    whole, part = (step(moe_experts, on_device(x), lay_out(dy[: len(x["hidden"])])) for x in (tensors, few))
    names = ("y", "hidden", "weights")
    assert_same([whole[name].cpu()[:3] for name in names], [part[name] for name in names])
    assert part["y"].cpu().all()


def test_a_slot_with_no_expert_adds_nothing_whatever_its_weight():
    tensors = inputs(torch.tensor([[0, -1], [2, 7], [1, 0], *[[0, 1]] * 20], dtype=torch.int32), 2, 16, 16)
    tensors["weights"][[0, 1, 1], [1, 0, 1]] = math.nan
    got = check(tensors)
    assert not got["y"].cpu()[1].any() and not got["weights"].cpu()[1].any()


@pytest.mark.builtins
@pytest.mark.parametrize(("tokens", "choices", "experts"), [(0, 2, 3), (4, 0, 3), (4, 2, 0)])
def test_no_tokens_no_choices_or_no_experts(either_way, tokens, choices, experts):
    tensors = on_device(inputs(torch.zeros(tokens, choices).long(), experts, 16, 16, biases=["w13_bias"]))
    for name, result in step(moe_experts, tensors, torch.ones_like(tensors["hidden"])).items():
        assert result.shape == tensors.get(name, tensors["hidden"]).shape and not result.cpu().any()


@pytest.mark.builtins
def test_float32_matrices_are_rounded_and_get_float32_gradients():
    tensors = inputs(routed([20, 12], 2), 2, 16, 16)
    check(tensors | {name: tensors[name].float() for name in ("w13", "w2")} | {"weights": tensors["weights"].half()})


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w2": torch.ones(2, 32, 16).half()}, ValueError, r"w2 must have shape \[2, 16, 32\], got \[2, 32, 16\]"),
        ({"w13": torch.ones(2, 64, 16).bfloat16()}, TypeError, "w13 must be float16 or float32, got bfloat16"),
        ({"weights": torch.ones(4, 1)}, ValueError, r"weights must have shape \[4, 2\]"),
        ({"w13_bias": torch.ones(2, 32)}, ValueError, r"w13_bias must have shape \[2, 64\]"),
        ({"swiglu_limit": -1}, ValueError, "swiglu_limit must be zero or more"),
        ({"interleaved": "yes"}, ValueError, "interleaved must be one of False, True"),
    ],
)
def test_bad_arguments(changes, error, message):
    given = inputs(routed([4, 4], 2), 2, 16, 32) | changes
    with pytest.raises(error, match=f"moe_experts: {message}"):
        moe_experts(**{name: lay_out(value) if torch.is_tensor(value) else value for name, value in given.items()})


def test_the_kernel_refuses_sizes_that_it_would_overrun():
    tensors = on_device(inputs(routed([4, 4], 2), 2, 16, 24)).values()
    with pytest.raises(ValueError, match="takes H and I in multiples of 16"):
        torch.ops.mindspeed_ops.moe_experts_forward(*tensors, None, 1.0, math.inf, 0.0, False, True)


@pytest.mark.slow
@pytest.mark.compiler
@pytest.mark.builtins
def test_gpt_oss_layout_compiles(either_way):
    tensors = inputs(routed([20, 5, 9], 2, absent=4), 3, 32, 48, biases=["w13_bias"])
    given, dy = on_device(tensors, transposed=True), lay_out(randn(19, 32, dtype=torch.float16))
    torch.compiler.reset()
    compiled = torch.compile(moe_experts, fullgraph=True, backend="inductor" if DEVICE == "cpu" else "aot_eager")
    assert_same(*(step(function, given, dy, **GPT_OSS).values() for function in (compiled, moe_experts)))
