import inspect

import pytest
import torch
from decoding import kda_gate
from harness import assert_same, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from token_loop import BF16, assert_close, compare, cube_types, lengths, offsets_of, token_loop
from token_loop import draw as draw_for_delta_rule

from mindspeed_ops import chunk_gated_delta_rule, chunk_kda, reference


def draw(tokens, heads=(1, 2), dims=(32, 32), dtype=BF16, batch=1, states=0, decay=0.1):
    arguments = draw_for_delta_rule(tokens, heads, dims, dtype, batch, states)
    return arguments | {"g": -decay * torch.rand(batch, tokens, heads[1], dims[0])}


def on_device(arguments):
    return {name: lay_out(value) if torch.is_tensor(value) else value for name, value in arguments.items()}


@settings(max_examples=24)
@given(
    lengths,
    st.sampled_from([(1, 3), (2, 2), (2, 4)]),
    st.sampled_from([(16, 16), (24, 40), (33, 7), (80, 64)]),
    cube_types,
    st.tuples(*[st.booleans()] * 5),
    st.sampled_from([0.0, 0.1, 3.0]),
    layouts,
)
def test_against_the_token_loop(sizes, heads, dims, dtype, options, decay, layout):
    packed, with_state, final, normalise, keep = options
    # With a token or two in all, a gradient is one dot product, whose relative error has no bound.
    sizes = [*sizes, 20]
    batch, tokens = (1, sum(sizes)) if packed else (len(sizes), max(sizes))
    arguments = draw(tokens, heads, dims, dtype, batch, len(sizes) * with_state, decay)
    arguments |= {"cu_seqlens": offsets_of(sizes)} if packed else {}
    arguments |= {"k": 5 * arguments["k"], "use_qk_l2norm_in_kernel": True, "scale": 0.7} if normalise else {}
    compare(arguments | {"disable_recompute": keep}, chunk_kda, layout, final)


@pytest.mark.parametrize("dims", [(128, 128), (256, 256), (144, 200)])
def test_wide_heads(dims):
    compare(draw(70, (1, 1), dims, states=1), chunk_kda)


@pytest.mark.parametrize(("batch", "tokens"), [(2, 0), (30, 1)])
def test_no_tokens_and_one(batch, tokens):
    compare(draw(tokens, batch=batch, states=batch), chunk_kda)


@pytest.mark.parametrize("g", [-5.0, -20.0])
def test_a_strong_decay_everywhere(g):
    compare(draw(130, states=1) | {"g": torch.full((1, 130, 2, 32), g)}, chunk_kda)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_gates_far_below_minus_five_among_mild_ones(dtype):
    arguments = draw(130, dtype=dtype, states=1)
    strong = torch.tensor([-40.0, -500.0, -torch.inf])[torch.randint(3, arguments["g"].shape)]
    compare(arguments | {"g": arguments["g"].where(torch.rand(strong.shape) > 0.1, strong)}, chunk_kda)


def test_keys_that_point_much_the_same_way():
    close = {name: (randn(1, 130, 1, 64) + 3).to(BF16) for name in "qk"}
    arguments = draw(130, dims=(64, 64), decay=0.01) | close | {"beta": torch.ones(1, 130, 2)}
    compare(arguments | {"use_qk_l2norm_in_kernel": True}, chunk_kda)


def test_float16_gradients_that_pass_through_large_values():
    arguments = draw(70, dims=(128, 128), dtype=torch.float16) | {"use_qk_l2norm_in_kernel": True}
    sizes = {"q": 30, "k": 30, "v": 100}
    arguments |= {name: (size * randn(*arguments[name].shape)).half() for name, size in sizes.items()}
    compare(arguments | {"beta": arguments["beta"].float()}, chunk_kda, final=False, upstream_size=300)


@pytest.mark.parametrize("token", [1, 17, 40, 63, 64, 100])
def test_no_output_depends_on_a_later_gate(token):
    arguments = draw(130, decay=2.0)
    changed = arguments["g"].clone()
    changed[:, token:] = -90 * torch.rand(changed[:, token:].shape)
    before, after = (chunk_kda(**on_device(arguments | {"g": g}))[0].cpu() for g in (arguments["g"], changed))
    assert torch.equal(before[:, :token], after[:, :token]) and not torch.equal(before[:, token], after[:, token])


@pytest.mark.builtins
def test_one_decay_for_all_channels_is_the_delta_rule():
    def spread(g, **others):
        return chunk_kda(g=g[..., None].expand(*g.shape, 32), **others)

    arguments, results = draw_for_delta_rule(150, (2, 4), states=1), []
    for function in (spread, chunk_gated_delta_rule):
        torch.manual_seed(1)
        results.append(compare(arguments, function))
    for index, (ours, theirs) in enumerate(zip(*results, strict=True)):
        assert_close(ours, theirs.detach().cpu().double(), f"result {index}")


@pytest.mark.parametrize("cut", [128, 83])
def test_two_parts_equal_the_whole(cut):
    arguments = draw(200, decay=0.05)

    def run(tokens, state=None):
        part = {name: lay_out(value[:, tokens]) for name, value in arguments.items()}
        return chunk_kda(**part, initial_state=state, output_final_state=True)

    head, state = run(slice(cut))
    tail, state = run(slice(cut, None), state)
    parts = [torch.cat([head.cpu(), tail.cpu()], dim=1), state.cpu()]
    for name, got, whole in zip(("o", "state"), parts, run(slice(None)), strict=True):
        assert_close(got, whole.cpu().double(), name, 1e-2 if cut % 64 else 0)


@pytest.mark.builtins
@pytest.mark.parametrize(("lower_bound", "negative"), [(None, False), (-5.0, True)])
def test_the_gates_inside_and_their_parameters_gradients(lower_bound, negative):
    def oracle(g, beta, A_log, dt_bias, **others):
        gate = kda_gate(g, A_log, dt_bias, lower_bound)
        return token_loop(g=gate, beta=(1 + negative) * beta.sigmoid(), **others)

    arguments = draw(300, (4, 8)) | {"g": randn(1, 300, 8, 32, dtype=BF16), "beta": randn(1, 300, 8, dtype=BF16)}
    arguments |= {"A_log": torch.linspace(-2, 2.5, 8).view(1, 1, 8, 1), "dt_bias": randn(256) - 2}
    flags = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": negative}
    compare(arguments | flags | {"lower_bound": lower_bound}, chunk_kda, oracle=oracle)


@pytest.mark.builtins
@pytest.mark.parametrize("flag", ["state_v_first", "transpose_state_layout"])
def test_states_with_the_values_first(flag):
    def oracle(initial_state, **others):
        o, state = token_loop(initial_state=initial_state.mT, **others)
        return o, state.mT

    compare(draw(70, dims=(16, 32)) | {"initial_state": randn(1, 2, 32, 16), flag: True}, chunk_kda, oracle=oracle)


@pytest.mark.builtins
def test_use_graph_gives_zeros_past_the_last_sequence_whatever_lies_there():
    arguments = draw(70, states=2) | {"cu_seqlens": offsets_of([5, 65])}
    padded = {
        name: torch.cat([arguments[name], torch.nan * arguments[name][:, :9]], 1)
        for name in ["q", "k", "v", "g", "beta"]
    }
    results = []
    for tensors, options in ((padded, {"use_graph": True, "max_num_seqs": 2}), ({}, {})):
        inputs = on_device(arguments | tensors)
        leaves = [inputs[name].requires_grad_() for name in padded]
        o, state = chunk_kda(**inputs, **options, output_final_state=True)
        results.append([state, o, *torch.autograd.grad(o.sum() + state.sum(), leaves)])
    (state, *long), expected = results
    assert_same([state, *(x[:, :70] for x in long)], expected)
    assert not any(x[:, 70:].any() for x in long)


@pytest.mark.builtins
def test_the_reference_gives_each_chunks_entering_state(monkeypatch):
    monkeypatch.delenv("MINDSPEED_OPS_STRICT")
    arguments = draw(70, batch=2, states=2)
    with pytest.warns(RuntimeWarning, match="do not return each chunk's state"):
        _, final, states = chunk_kda(**on_device(arguments), return_intermediate_states=True, chunk_size=32)
    assert final is None and states.dtype == BF16 and states.shape == (2, 3, 2, 32, 32)
    first = {name: (x if name == "initial_state" else x[:, :64]).double() for name, x in arguments.items()}
    assert_close(states[:, 2], token_loop(**first)[1], "the third")


@pytest.mark.builtins
@pytest.mark.parametrize("decay", [0.1, 20.0])
def test_the_reference_matches_the_token_loop(decay):
    arguments = draw(80, dtype=torch.float32, states=3, decay=decay) | {"cu_seqlens": torch.tensor([0, 9, 9, 80])}
    compare(arguments, reference.chunk_kda, limit=1e-4)


def test_the_positional_arguments_are_in_the_order_that_callers_know():
    expected = """q k v g beta scale initial_state output_final_state use_qk_l2norm_in_kernel use_gate_in_kernel
        use_beta_sigmoid_in_kernel allow_neg_eigval safe_gate lower_bound disable_recompute return_intermediate_states
        state_v_first cu_seqlens cu_seqlens_cpu cp_context use_graph max_num_seqs"""
    assert list(inspect.signature(chunk_kda).parameters)[:22] == expected.split()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"g": torch.ones(1, 5, 2)}, r"g must have shape \[1, 5, 2, 32\], got \[1, 5, 2\]"),
        ({"A_log": torch.ones(3), "use_gate_in_kernel": True}, "A_log must have 2 elements"),
        ({"allow_neg_eigval": True}, "needs use_beta_sigmoid_in_kernel"),
        ({"cp_context": object()}, "cp_context"),
        ({"chunk_size": 16}, "chunk_size must be"),
        ({"v": torch.ones(1, 5, 2, 257, dtype=BF16)}, "STRICT is set: the kernels take V from 1 to 256"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((ValueError, RuntimeError), match=f"chunk_kda.*{message}"):
        chunk_kda(**on_device(draw(5) | changes))
