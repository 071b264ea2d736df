import itertools

import pytest
import torch
from harness import DEVICE, assert_accurate, assert_same, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from token_loop import BF16, assert_close, compare, cube_types, draw, lengths, offsets_of, token_loop

from mindspeed_ops import reference
from mindspeed_ops.api.triton.chunk_gated_delta_rule import chunk_gated_delta_rule
from mindspeed_ops.api.triton.chunk_scaled_dot_kkt import chunk_scaled_dot_kkt_fwd
from mindspeed_ops.api.triton.cumsum import chunk_local_cumsum
from mindspeed_ops.api.triton.solve_tril import solve_tril


@settings(max_examples=30)
@given(
    lengths,
    st.sampled_from([(1, 3), (2, 2), (2, 4)]),
    st.sampled_from([(16, 16), (24, 40), (33, 7), (72, 64)]),
    cube_types,
    st.tuples(st.booleans(), st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([0.0, 0.1, 3.0]),
    layouts,
)
def test_against_the_token_loop(sizes, heads, dims, dtype, options, decay, layout):
    packed, with_state, final, normalise = options
    # With a token or two in all, a gradient is one dot product, whose relative error has no bound.
    sizes = [*sizes, 20]
    batch, tokens = (1, sum(sizes)) if packed else (len(sizes), max(sizes))
    arguments = draw(tokens, heads, dims, dtype, batch, len(sizes) * with_state, decay)
    if packed:
        arguments["cu_seqlens"] = offsets_of(sizes, torch.int64 if final else torch.int32)
    if normalise:
        arguments |= {"q": 3 * arguments["q"], "k": 5 * arguments["k"], "use_qk_l2norm_in_kernel": True, "scale": 0.7}
    compare(arguments, layout=layout, final=final)


@pytest.mark.parametrize("normalise", [False, True])
@pytest.mark.parametrize("dims", [(32, 48), (24, 48)])
def test_skip_recompute_changes_no_bit(dims, normalise):
    arguments = draw(200, (2, 4), dims, states=3) | {"cu_seqlens": offsets_of([130, 0, 70])}
    results = []
    for keep in (False, True):
        torch.manual_seed(1)
        results.append(compare(arguments | {"use_qk_l2norm_in_kernel": normalise, "skip_recompute": keep}))
    assert_same(*results)


@pytest.mark.parametrize("keep", [False, True])
def test_only_skip_recompute_keeps_more_than_the_inputs(keep):
    arguments = {name: lay_out(value).requires_grad_() for name, value in draw(128).items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.nbytes), lambda _: None):
        chunk_gated_delta_rule(**arguments, skip_recompute=keep)
    assert (sum(saved) > sum(value.nbytes for value in arguments.values())) == keep


def test_the_backward_refuses_intermediates_of_another_call():
    inputs = [lay_out(value) for value in draw(128).values()]
    o, *_, gates, inverses, scores, writes, residuals, states = torch.ops.mindspeed_ops.delta_rule_chunks_forward(
        *inputs, None, None, 1.0, False, False, True
    )
    for last in (None, states[:1]):
        with pytest.raises(ValueError, match="all that its forward has kept, or none"):
            torch.ops.mindspeed_ops.delta_rule_chunks_backward(
                o, None, *inputs, None, None, 1.0, False, gates, inverses, scores, writes, residuals, last
            )


def test_a_float32_beta_is_not_rounded_on_its_way_to_the_cube():
    arguments = draw(64, dims=(16, 16)) | {"beta": torch.full((1, 64, 2), 0.7012), "g": torch.zeros(1, 64, 2)}
    o, _ = chunk_gated_delta_rule(**{name: lay_out(value) for name, value in arguments.items()})
    expected, _ = token_loop(**{name: value.double() for name, value in arguments.items()})
    # Rounding it would make every output 0.3% too large.
    assert abs((o.cpu().double() * expected).sum() / expected.square().sum() - 1) < 1e-3


def test_float16_gradients_that_pass_through_large_values():
    arguments = draw(130, dims=(128, 128), dtype=torch.float16) | {"use_qk_l2norm_in_kernel": True}
    arguments |= {
        name: (size * randn(*arguments[name].shape)).half() for name, size in (("q", 30), ("k", 30), ("v", 100))
    }
    arguments["beta"] = arguments["beta"].float()
    compare(arguments, final=False, upstream_size=300)


@pytest.mark.parametrize("dims", [(128, 128), (256, 256), (256, 3), (130, 200)])
def test_wide_heads(dims):
    compare(draw(70, (1, 2), dims, states=1))


@pytest.mark.parametrize(("batch", "tokens"), [(2, 0), (30, 1)])
def test_no_tokens_and_one(batch, tokens):
    compare(draw(tokens, batch=batch, states=batch))


def test_many_short_sequences_outnumber_the_slots():
    sizes = [1] * 40 + [70, 0, 2]
    compare(draw(sum(sizes), (2, 4), (16, 16), states=len(sizes)) | {"cu_seqlens": offsets_of(sizes)})


@pytest.mark.parametrize("states", [0, 1])
@pytest.mark.parametrize(("tokens", "g"), [(8, -20.0), (70, -20.0), (128, 0.0)])
def test_the_strongest_decay_and_none(tokens, g, states):
    compare(draw(tokens, states=states) | {"g": torch.full((1, tokens, 2), g)})


def test_a_gate_of_minus_infinity_clears_the_state_and_spoils_nothing():
    arguments = draw(70, states=1)
    arguments["g"][:, 5] = -torch.inf
    compare(arguments)


@pytest.mark.parametrize("key", [torch.eye(32)[3], torch.full((32,), 32**-0.5), torch.arange(32.0) / 10416**0.5])
def test_one_key_throughout_returns_v(key):
    k, v, ones = key.to(BF16).expand(1, 64, 1, 32), randn(1, 64, 1, 32, dtype=BF16), torch.ones(1, 64, 1)
    o, state = chunk_gated_delta_rule(*map(lay_out, (k, k, v, 0 * ones, ones)), scale=1.0, output_final_state=True)
    assert_close(o, v.double(), "o")
    assert_close(state, k[0, 0, 0, :, None].double() * v[:, -1:].double(), "state")


def test_keys_that_point_much_the_same_way():
    close = {name: (randn(1, 130, 1, 64) + 3).to(BF16) for name in "qk"}
    compare(
        draw(130, dims=(64, 64), decay=0.01) | close | {"beta": torch.ones(1, 130, 2), "use_qk_l2norm_in_kernel": True}
    )


def test_an_empty_sequence_passes_its_state_and_its_gradient_on():
    arguments = draw(5, states=3) | {"cu_seqlens": torch.tensor([0, 3, 3, 5])}
    assert torch.equal(compare(arguments)[1].detach().cpu()[1], arguments["initial_state"][1])


@pytest.mark.builtins
def test_two_parts_give_the_values_and_gradients_of_the_whole():
    def in_parts(initial_state, output_final_state, **tokens):
        head, state = chunk_gated_delta_rule(
            **{name: x[:, :83] for name, x in tokens.items()}, initial_state=initial_state, output_final_state=True
        )
        tail, state = chunk_gated_delta_rule(
            **{name: x[:, 83:] for name, x in tokens.items()}, initial_state=state, output_final_state=True
        )
        return torch.cat([head, tail], dim=1), state

    arguments, results = draw(200, states=1, decay=0.02), []
    for function in (in_parts, chunk_gated_delta_rule):
        torch.manual_seed(1)
        results.append(compare(arguments, function))
    for index, (parts, whole) in enumerate(zip(*results, strict=True)):
        assert_close(parts, whole.detach().cpu().double(), f"result {index}")


def test_head_first_and_another_chunk_size_change_no_bit():
    arguments = {name: lay_out(value) for name, value in draw(70).items()}
    o, state = chunk_gated_delta_rule(**arguments, output_final_state=True)
    swapped = {name: value.transpose(1, 2) for name, value in arguments.items()}
    other = chunk_gated_delta_rule(**swapped, output_final_state=True, chunk_size=16, head_first=True)
    assert_same(other, [o.transpose(1, 2), state])


@pytest.mark.builtins
@pytest.mark.parametrize("g", [0.1, 20.0])
def test_the_reference_matches_the_token_loop(g):
    arguments = draw(80, dtype=torch.float32, states=3) | {"cu_seqlens": torch.tensor([0, 9, 9, 80])}
    compare(arguments | {"g": torch.full((1, 80, 2), -g)}, reference.chunk_gated_delta_rule, limit=1e-4)


@pytest.mark.skipif(DEVICE == "cpu", reason="on CPU tensors these raise")
def test_wild_offsets_are_clamped():
    arguments = {name: lay_out(value) for name, value in draw(70, states=4).items()}
    results = [
        chunk_gated_delta_rule(**arguments, output_final_state=True, cu_seqlens=lay_out(torch.tensor(offsets)))
        for offsets in ([9, 3, -5, 2**40, 1], [0, 3, 3, 70, 70])
    ]
    assert_same(*results)


def blocks_of(sizes, chunk):
    for begin, end in itertools.pairwise(offsets_of(sizes).tolist()):
        yield from ((start, min(start + chunk, end)) for start in range(begin, end, chunk))


@settings(max_examples=20)
@given(lengths, st.sampled_from([16, 32, 64, 7]), cube_types, st.booleans(), st.booleans(), dtypes, layouts)
def test_key_products(sizes, chunk, dtype, gated, weighted, output_dtype, layout):
    heads = 4 if gated or weighted else 2
    k, g, beta = randn(1, sum(sizes), 2, 40, dtype=dtype), randn(1, sum(sizes), heads), randn(1, sum(sizes), heads)
    expected = torch.zeros(1, sum(sizes), heads, chunk, dtype=torch.float64)
    keys = k[0].double().repeat_interleave(heads // 2, dim=1)
    for begin, end in blocks_of(sizes, chunk):
        for i in range(begin, end):
            decay = (gated * (g[0, i].double() - g[0, begin:i])).exp()
            expected[0, i, :, : i - begin] = (
                (keys[i] * keys[begin:i]).sum(-1) * decay * beta[0, i] ** int(weighted)
            ).t()
    optional = [lay_out(x, layout) if wanted else None for x, wanted in ((g, gated), (beta, weighted))]
    got = chunk_scaled_dot_kkt_fwd(
        lay_out(k, layout), optional[0], None, optional[1], lay_out(offsets_of(sizes)), chunk, output_dtype
    )
    assert got.dtype == output_dtype
    assert_accurate(got, expected)


@pytest.mark.builtins
def test_a_gate_for_each_channel_runs_the_reference(monkeypatch):
    monkeypatch.delenv("MINDSPEED_OPS_STRICT")
    k, g = lay_out(randn(2, 20, 2, 8, dtype=BF16)), lay_out(randn(2, 20, 2))
    with pytest.warns(RuntimeWarning, match="no gate for each channel"):
        by_channel = chunk_scaled_dot_kkt_fwd(k, gk=g[..., None].expand(k.shape), chunk_size=16)
    assert_accurate(by_channel, chunk_scaled_dot_kkt_fwd(k, g, chunk_size=16).cpu().double())


@settings(max_examples=20)
@given(lengths, st.sampled_from([16, 32, 64, 7]), dtypes, dtypes, layouts)
def test_solve_tril(sizes, chunk, dtype, output_dtype, layout):
    a = (randn(1, sum(sizes), 3, chunk) / 6).to(dtype)
    expected = torch.zeros(a.shape, dtype=torch.float64)
    for begin, end in blocks_of(sizes, chunk):
        below = a[0, begin:end, :, : end - begin].double().transpose(0, 1).tril(-1)
        expected[0, begin:end, :, : end - begin] = (torch.eye(end - begin) + below).inverse().tril().transpose(0, 1)
    got = solve_tril(lay_out(a, layout), lay_out(offsets_of(sizes)), output_dtype)
    assert got.dtype == output_dtype
    assert_accurate(got, expected)


def test_the_stages_together_invert_identical_keys_exactly():
    k, ones = lay_out(torch.eye(16, dtype=BF16)[2].expand(2, 64, 1, 16)), torch.ones(2, 64, 1)
    sums = chunk_local_cumsum(lay_out(0 * ones), 64)
    inverse = solve_tril(chunk_scaled_dot_kkt_fwd(k, sums, beta=lay_out(ones)))
    assert torch.equal(inverse.cpu()[1, :, 0], torch.eye(64) - torch.ones(63).diag(-1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": torch.ones(1, 5, 1, 31)}, r"k must have shape \[1, 5, 1, 32\], got \[1, 5, 1, 31\]"),
        ({"q": torch.ones(1, 5, 3, 8), "k": torch.ones(1, 5, 3, 8)}, r"\[1, 5, G\*3, V\], got \[1, 5, 2, 32\]"),
        ({"g": torch.ones(1, 2, 5)}, r"g must have shape \[1, 5, 2\], got \[1, 2, 5\]"),
        ({"initial_state": torch.ones(2, 2, 32, 32)}, r"initial_state must have shape \[1, 2, 32, 32\]"),
        ({"chunk_size": 0}, "chunk_size must be above zero, got 0"),
        ({"v": torch.ones(1, 5, 2, 257, dtype=BF16)}, "STRICT is set: the kernels take V from 1 to 256"),
        pytest.param(
            {"cu_seqlens": torch.tensor([0, 4, 3, 5])},
            "cu_seqlens must not decrease, got 4 then 3",
            marks=pytest.mark.skipif(DEVICE != "cpu", reason="checking contents would wait for the device"),
        ),
    ],
)
def test_bad_arguments(changes, message):
    arguments = {name: lay_out(x) if torch.is_tensor(x) else x for name, x in (draw(5) | changes).items()}
    with pytest.raises((ValueError, RuntimeError), match=f"chunk_gated_delta_rule.*{message}"):
        chunk_gated_delta_rule(**arguments)


@pytest.mark.builtins
def test_the_reference_costs_no_more_for_a_large_chunk_size():
    arguments = {name: lay_out(x) if torch.is_tensor(x) else x for name, x in draw(300).items()}
    results = [reference.chunk_gated_delta_rule(**arguments | {"chunk_size": size})[0] for size in (64, 8192)]
    assert torch.equal(*results)
