"""What the delta rule and KDA promise alike: accuracy on hard keys, and the same bits however a call is laid out."""

import pytest
import torch
from harness import DEVICE, assert_same, lay_out, randn, rms
from token_loop import BF16, compare, draw, offsets_of, token_loop

from mindspeed_ops import chunk_gated_delta_rule, chunk_kda, sim

rules = pytest.mark.parametrize("rule", [chunk_gated_delta_rule, chunk_kda], ids=["delta_rule", "kda"])
slow = pytest.mark.slow
on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="it asks the simulator")


def draw_for(rule, tokens, heads, dims, decay=0.1, **options):
    arguments = draw(tokens, heads, dims, decay=decay, **options)
    return arguments | ({"g": -decay * torch.rand(*arguments["g"].shape, dims[0])} if rule is chunk_kda else {})


def results_of(rule, arguments, **options):
    """o, the final state if there is an initial one, and every gradient."""
    leaves = {name: value.detach().requires_grad_() for name, value in arguments.items()}
    outputs = [x for x in rule(**leaves, output_final_state="initial_state" in leaves, **options) if x is not None]
    upstream = [lay_out(torch.arange(x.numel()).sin().view(x.shape).to(x.dtype)) for x in outputs]
    results = [*outputs, *torch.autograd.grad(outputs, list(leaves.values()), upstream)]
    assert all(x.cpu().any() for x in results)
    return results


def on_device(arguments):
    return {name: lay_out(value) for name, value in arguments.items()}


@rules
@pytest.mark.parametrize(
    ("spread", "beta", "beta_type", "normalise", "heads", "limits"),
    [
        (0.025, 1.8, torch.float32, True, 2, (0.01, 0.03)),
        pytest.param(0.025, 1.0, BF16, True, 4, (0.01, 0.03), marks=slow),
        pytest.param(0.025, 1.8, BF16, True, 4, (0.01, 0.03), marks=slow),
        pytest.param(0.025, 1.8, torch.float32, False, 4, (0.01, 0.03), marks=slow),
        pytest.param(0.1, 1.8, torch.float32, True, 4, (0.01, 0.03), marks=slow),
        pytest.param(0.01, 1.99, BF16, True, 8, (0.04, 0.06), marks=slow),
        pytest.param(0.01, 1.99, torch.float32, True, 8, (0.04, 0.06), marks=slow),
    ],
)
def test_keys_that_all_but_repeat_keep_the_documented_bounds(rule, spread, beta, beta_type, normalise, heads, limits):
    arguments = draw_for(rule, 256, (heads, heads), (128, 128), decay=0.002 * (rule is chunk_kda))
    q, k = randn(1, 256, heads, 128), randn(heads, 128) + spread * randn(1, 256, heads, 128)
    if not normalise:
        q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
    arguments |= {"q": q.to(BF16), "k": k.to(BF16), "beta": torch.full((1, 256, heads), beta, dtype=beta_type)}
    upstream, sides = randn(1, 256, heads, 128, dtype=BF16), []
    for function, convert in ((rule, lay_out), (token_loop, torch.Tensor.double)):
        leaves = [convert(value).requires_grad_() for value in arguments.values()]
        o = function(*leaves, use_qk_l2norm_in_kernel=normalise)[0]
        sides.append([x.detach().cpu().double() for x in (o, *torch.autograd.grad(o, leaves, convert(upstream)))])
    for name, got, expected in zip(["o", *arguments], *sides, strict=True):
        assert rms(got - expected) <= limits[name != "o"] * rms(expected), name


@rules
@pytest.mark.builtins
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_the_norm_takes_tokens_of_any_length_and_of_none(rule, dtype):
    lengths = 2.0 ** torch.randint(-6, 11, (2, 1, 70, 1, 1))
    lengths[:, :, 40:44] = 0

    def stretched(function):
        """The gradients are those of the unit vectors, so that a long token's count as much as a short one's."""

        def call(q, k, **others):
            q, k = (x * length.to(x) for x, length in zip((q, k), lengths, strict=True))
            return function(q, k, **others, use_qk_l2norm_in_kernel=True)

        return call

    arguments = draw_for(rule, 70, (1, 3), (32, 32), dtype=dtype, states=1)
    compare(arguments, stretched(rule), oracle=stretched(token_loop))


@rules
@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_queries_and_keys_outside_the_range_of_float16(rule, size):
    arguments = draw_for(rule, 70, (1, 1), (32, 32))
    scaled = {"q": arguments["q"] / size, "k": arguments["k"] * size, "beta": arguments["beta"] / size**2}
    compare(arguments | scaled, rule, final=False)


@rules
@pytest.mark.parametrize("batch", [1, 2])
def test_columns_of_one_tensor_are_read_in_place(rule, batch):
    arguments = on_device(draw_for(rule, 70, (2, 4), (32, 48), batch=batch))
    joined = lay_out(torch.cat([arguments[name].cpu().flatten(2) for name in "qkv"], dim=2))
    parts = joined.split([64, 64, 192], dim=2)
    columns = {name: part.view(arguments[name].shape) for name, part in zip("qkv", parts, strict=True)}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        leaves = [x.detach().requires_grad_() for x in (arguments | columns).values()]
        o = rule(*leaves, use_qk_l2norm_in_kernel=True)[0]
        torch.autograd.grad(o, leaves, o.detach())
    called = {event.name for event in profile.events()}
    assert any(name.endswith("chunks_backward") for name in called) and "aten::clone" not in called
    assert_same(*(results_of(rule, x, use_qk_l2norm_in_kernel=True) for x in (arguments | columns, arguments)))


@rules
@on_the_host
@pytest.mark.parametrize("dims", [(32, 48), pytest.param((128, 128), marks=slow), pytest.param((256, 80), marks=slow)])
def test_no_bit_depends_on_how_many_scans_share_a_block(rule, dims):
    arguments = draw_for(rule, 130, (1, 2), dims, states=3)
    options = {"cu_seqlens": offsets_of([100, 0, 30]), "use_qk_l2norm_in_kernel": True}
    expected = results_of(rule, arguments, **options)
    for soc, cubes in (("ascend910b1", 1), ("ascend910b1", 2), ("ascend910b1", 3), ("ascend910b3", 20)):
        with sim.chip(soc, vector_cores=2 * cubes):
            assert_same(results_of(rule, arguments, **options, skip_recompute=cubes == 2), expected)


@rules
@on_the_host
def test_offsets_padded_with_empty_sequences_cost_no_instruction(rule):
    arguments, runs = draw_for(rule, 130, (1, 2), (16, 64)), []
    for empty in (200, 400):
        with sim.checked(False), sim.profile() as profile:
            results = results_of(rule, arguments, cu_seqlens=offsets_of([100, 30] + [0] * empty))
        runs.append([kernel.instructions for kernel in profile.kernels])
    assert runs[0] == runs[1]
    assert_same(results, results_of(rule, arguments, cu_seqlens=offsets_of([100, 30])))
