"""The operators that work on a pool of states, and the q/k map."""

import decoding as oracle
import pytest
import torch
from decoding import BF16, FP16, FP32, beside, check_values, conv_call, on_device, packed_call, pools
from harness import DEVICE, assert_accurate, assert_same, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

import mindspeed_ops as ops
from mindspeed_ops import causal_conv1d_update, gdn_packed_decode, gdn_qk_map, reference

# For each operator on a pool: its oracle, the pool's name, and a call for some rows, slots and indices.
POOLED = {
    "causal_conv1d_update": (oracle.conv_update, "conv_state", lambda n, s, i: conv_call(n, s, 40, 4, i)),
    "gdn_packed_decode": (oracle.packed_decode, "state", lambda n, s, i: packed_call(n, s, 1, 2, 8, 12, i)),
}
pooled = pytest.mark.parametrize("name", POOLED)
both_forms = pytest.mark.parametrize("module", [ops, pytest.param(reference, marks=pytest.mark.builtins)])


def check_pooled(name, arguments, layout="contiguous", module=ops):
    exact, pool, _ = POOLED[name]
    return check_values(getattr(module, name), exact, arguments, layout, pool)[0]


@st.composite
def conv_calls(draw):
    dtype, taps = draw(dtypes), draw(st.integers(1, 8))
    kept = draw(st.one_of(st.just(taps), st.integers(max(taps - 1, 1), 32)))
    tokens = draw(st.sampled_from([(), (), (0,), (1,), (3,), (9,), (20,)]))
    channels = draw(st.one_of(st.integers(3, 70), st.sampled_from([256, 257, 1030, 2100])))
    rows, slots, indices = draw(pools(60 if channels < 300 else 9))
    return conv_call(rows, slots, channels, taps, indices, dtype) | {
        "x": randn(rows, *tokens, channels, dtype=dtype),
        "conv_state": randn(slots, channels, kept, dtype=draw(beside(dtype))),
        "weight": randn(taps, channels, dtype=draw(beside(dtype))),
        "bias": randn(channels, dtype=draw(beside(dtype))) if draw(st.booleans()) else None,
        "activation": draw(st.sampled_from([None, "silu", "swish"])),
    }


@both_forms
@settings(max_examples=90)
@given(conv_calls(), layouts)
def test_causal_conv1d_update(module, arguments, layout):
    assert check_pooled("causal_conv1d_update", arguments, layout, module).dtype == arguments["x"].dtype


@st.composite
def packed_calls(draw):
    dtype, key_heads, group = draw(dtypes), draw(st.integers(1, 2)), draw(st.integers(1, 3))
    sizes = st.one_of(st.integers(2, 70), st.sampled_from([128, 129, 200, 256]))
    key_dim, value_dim = draw(sizes), draw(sizes)
    rows, slots, indices = draw(pools(30 if key_dim * value_dim < 3000 else 4))
    return packed_call(rows, slots, key_heads, key_heads * group, key_dim, value_dim, indices, dtype) | {
        name: randn(key_heads * group, dtype=draw(beside(dtype))) for name in ("A_log", "dt_bias")
    }


@both_forms
@settings(max_examples=30)
@given(packed_calls(), layouts)
def test_gdn_packed_decode(module, arguments, layout):
    assert check_pooled("gdn_packed_decode", arguments, layout, module).dtype == arguments["packed_qkv"].dtype


POOLS = {
    "a layer of a larger pool": lambda pool: torch.stack([pool, pool], 1).to(DEVICE)[:, 1],
    "transposed slots": lambda pool: pool.mT.contiguous().to(DEVICE).mT,
    "the slots innermost": lambda pool: lay_out(pool, "transposed"),
    "gaps within a slot": lambda pool: lay_out(pool, "padded"),
    "transposed slots of a larger pool": lambda pool: torch.stack([pool.mT] * 2, 1).to(DEVICE)[:, 1].mT,
}


@pytest.mark.builtins
@pytest.mark.parametrize("indices", [[4001], [-1], [7, -1, 0]])
@pytest.mark.parametrize("layout", POOLS)
@pytest.mark.parametrize("name", ["causal_conv1d_update", "gdn_packed_decode"])
def test_a_step_on_a_strided_pool_touches_only_its_own_slots(name, layout, indices):
    indices, pool = torch.tensor(indices), POOLED[name][1]
    call = (
        conv_call(len(indices), 4096, 24, 4, indices)
        if "conv" in name
        else packed_call(len(indices), 4096, 1, 2, 8, 8, indices)
    )
    dense, strided = on_device(call), on_device(call) | {pool: POOLS[layout](call[pool])}
    with torch.autograd.profiler.profile(profile_memory=True, record_shapes=True) as profile:
        got = getattr(ops, name)(**strided)
    # torch_npu would first copy the whole of a tensor that it indexes, unless that is dense.
    indexed = [event for event in profile.function_events if event.name.startswith("aten::index")]
    assert all(len(event.input_shapes[0]) <= 2 or event.input_shapes[0][0] < 4096 for event in indexed)
    assert max(event.cpu_memory_usage for event in profile.function_events) < call[pool].nbytes / 100
    assert_same([got, strided[pool]], [getattr(ops, name)(**dense), dense[pool]])


def test_the_slots_of_a_layer_of_a_larger_pool_are_changed_where_they_lie():
    call = conv_call(2, 5, 24, 4, torch.tensor([3, 0]))
    dense, layers = on_device(call), lay_out(torch.stack([call["conv_state"]] * 2, 1))
    assert_same([causal_conv1d_update(**dense | {"conv_state": layers[:, 1]})], [causal_conv1d_update(**dense)])
    assert_same(layers.cpu().unbind(1), [call["conv_state"], dense["conv_state"]])


def test_model_shapes():
    indices = torch.tensor([2, -1, 0])
    check_pooled("gdn_packed_decode", packed_call(3, 3, 16, 32, 128, 128, indices))
    check_pooled("causal_conv1d_update", conv_call(3, 3, 8192, 4, indices))


@pytest.mark.parametrize("taps", [2, 8])
def test_the_widest_strips_of_the_convolution(taps):
    check_pooled("causal_conv1d_update", conv_call(49, 49, 4608, taps, dtype=FP32))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("taps", "channels"), [(4, 2100), (3, 70), (1, 257)])
def test_a_step_on_four_inputs_has_the_bits_of_the_general_kernel(taps, channels, dtype):
    call = conv_call(70, 80, channels, taps, torch.randperm(80)[:70].index_fill(0, torch.tensor([3, 69]), -1), dtype)
    call |= {"conv_state": randn(80, channels, 4, dtype=dtype)}
    step, general = on_device(call), on_device(call | {"conv_state": call["conv_state"].float()})
    assert_same([causal_conv1d_update(**step)], [causal_conv1d_update(**general)])
    assert_same([step["conv_state"].cpu().float()], [general["conv_state"]])


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_step_moves_every_bit_pattern_unchanged(dtype):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16).view(8, 8192)
    before = torch.stack([patterns.roll(shift, 1) for shift in range(1, 5)], dim=2)
    state = lay_out(before.view(dtype))
    causal_conv1d_update(lay_out(patterns.view(dtype)), state, lay_out(torch.ones(4, 8192)))
    assert_same([state.cpu().view(torch.int16)], [torch.cat([before[..., 1:], patterns[..., None]], dim=2)])


def test_float32_gate_inputs_beside_16_bit_tokens():
    arguments = packed_call(3, 3, 1, 2, 16, 24, dtype=FP16) | {"a": randn(3, 2), "dt_bias": randn(2, dtype=BF16)}
    assert check_pooled("gdn_packed_decode", arguments).dtype == FP16


@pooled
@both_forms
@pytest.mark.parametrize(("slots", "indices"), [(3, []), (0, []), (0, [-1, -1]), (2, [-1, -1, -1])])
def test_no_rows_no_slots_or_only_padding(name, module, slots, indices):
    call = POOLED[name][2](len(indices), slots, torch.tensor(indices, dtype=torch.int32))
    assert not check_pooled(name, call, module=module).cpu().any()


def test_no_channels():
    assert check_pooled("causal_conv1d_update", conv_call(2, 2, 0)).shape == (2, 0)
    assert check_pooled("gdn_packed_decode", packed_call(2, 2, 1, 2, 8, 0)).shape == (2, 2, 0)


@pooled
@both_forms
def test_a_padding_row_gives_zero_whatever_it_holds_and_spares_the_last_slot(name, module):
    _, pool, make = POOLED[name]
    arguments = make(2, 3, torch.tensor([0, -1]))
    for token in arguments.keys() & {"x", "packed_qkv", "a", "b"}:
        arguments[token][1] = float("nan")
    ours = on_device(arguments)
    output = getattr(module, name)(**ours).cpu()
    assert output[0].isfinite().all() and output[0].any() and not output[1].any()
    assert [torch.equal(*slot) for slot in zip(ours[pool].cpu(), arguments[pool], strict=True)] == [False, True, True]


@pytest.mark.skipif(DEVICE != "cpu", reason="only CPU tensors have their contents checked")
@pooled
@both_forms
@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0, 3], "hold -1 or one of the 3 slots, got 3"),
        ([0, -2], "hold -1 or one of the 3 slots, got -2"),
        ([0, 2**32 + 1], "hold -1 or one of the 3 slots, got 4294967297"),
        ([1, -1, -1, 1], "name each slot at most once, got 1"),
    ],
)
def test_bad_indices_raise_on_the_cpu(name, module, indices, message):
    _, pool, make = POOLED[name]
    arguments = make(len(indices), 3, torch.tensor(indices))
    before = arguments[pool].clone()
    with pytest.raises(ValueError, match=f"{name}: state_indices must {message}"):
        getattr(module, name)(**arguments)
    assert torch.equal(arguments[pool], before)


@pytest.mark.skipif(DEVICE != "npu", reason="CPU tensors raise instead")
@pooled
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_bad_indices_are_padding_on_the_npu(name, dtype):
    exact, pool, make = POOLED[name]
    limits = torch.iinfo(dtype)
    indices = torch.tensor([3, 1, -2, 4, limits.max, limits.min, (limits.max >> 30) + 3], dtype=dtype)
    arguments = make(len(indices), 7, indices)
    ours, wanted = on_device(arguments), oracle.in_float64(arguments)
    # The pool is three slots with two more on either side.
    output = getattr(ops, name)(**ours | {pool: ours[pool][2:5]})
    assert_accurate(output, exact(**wanted | {pool: wanted[pool][2:5]}))
    assert_accurate(ours[pool], wanted[pool])
    idle = [0, 1, 2, 4, 5, 6]
    assert torch.equal(ours[pool].cpu()[idle], arguments[pool][idle])


@pytest.mark.slow
@pooled
def test_the_last_slot_of_a_huge_pool(name):
    _, pool, make = POOLED[name]
    compact = on_device(make(1, 1, None))
    slot = compact[pool][0]
    slots = 2**31 // slot.numel() + 2
    # Unlike torch.empty in deterministic mode, this leaves the memory untouched.
    storage = torch.UntypedStorage(slots * slot.nbytes, device=DEVICE)
    huge = slot.new_empty(0).set_(storage).view(slots, *slot.shape)
    huge[-1] = slot
    last = lay_out(torch.tensor([slots - 1], dtype=torch.int32))
    output = getattr(ops, name)(**compact | {pool: huge, "state_indices": last})
    assert_same([output, huge[-1]], [getattr(ops, name)(**compact), slot])


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("prompt", [0, 2, 9])
def test_a_conv_prefill_and_then_updates_equal_one_long_prefill(dtype, prompt):
    x, weight, bias = (lay_out(randn(*shape, dtype=dtype)) for shape in [(3, 15, 300), (4, 300), (300,)])
    whole, final = ops.causal_conv1d(x, weight, bias, activation="silu", output_final_state=True)
    _, state = ops.causal_conv1d(x[:, :prompt], weight, bias, activation="silu", output_final_state=True)
    for t in range(prompt, 15):
        assert_same([causal_conv1d_update(x[:, t], state, weight, bias, "silu")], [whole[:, t]])
    assert_same([state], [final])


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_recurrent_prefill_and_then_packed_steps_equal_the_token_loop(dtype):
    batch, prompt, length, heads = 2, 7, 20, (4, 40, 72)
    call = packed_call(batch * length, 0, 2, *heads, dtype=dtype)
    packed, b, a = (call[name].unflatten(0, (batch, length)) for name in ("packed_qkv", "b", "a"))
    beta, g = oracle.gates(b.double(), a.double(), call["A_log"].double(), call["dt_bias"].double())
    wanted, final = oracle.delta_rule(*oracle.split_heads(packed.double(), *heads), g, beta, None, None, True, True)

    parameters = [lay_out(call["A_log"]), lay_out(call["dt_bias"])]
    packed, b, a = map(lay_out, (packed, b, a))
    beta, g = ops.gdn_beta_decay(b[:, :prompt].float(), a[:, :prompt], *parameters)
    prefill = oracle.split_heads(packed[:, :prompt], *heads)
    o, state = ops.fused_recurrent_gated_delta_rule(*prefill, g, beta, None, None, True, True)
    steps = [gdn_packed_decode(state, packed[:, t], b[:, t], a[:, t], *parameters) for t in range(prompt, length)]
    assert_accurate(torch.cat([o.cpu(), *(step.cpu()[:, None] for step in steps)], dim=1), wanted)
    assert_accurate(state, final)


def qk_map(q, k, num_v_heads):
    key_head = torch.arange(num_v_heads) // (num_v_heads // q.shape[-2])
    return oracle.unit(q)[..., key_head, :], oracle.unit(k)[..., key_head, :]


@both_forms
@settings(max_examples=40)
@given(
    st.sampled_from([(), (0,), (5,), (2, 70)]),
    st.integers(1, 3),
    st.sampled_from([1, 2, 3, 11, 16]),
    st.one_of(st.integers(0, 70), st.sampled_from([128, 256])),
    dtypes,
    layouts,
    st.booleans(),
)
def test_gdn_qk_map(module, leading, key_heads, group, key_dim, dtype, layout, mixed):
    q, k = (randn(*leading, key_heads, key_dim, dtype=type_) for type_ in (dtype, FP16 if mixed else dtype))
    outputs = check_values(module.gdn_qk_map, qk_map, {"q": q, "k": k, "num_v_heads": key_heads * group}, layout)
    assert [output.dtype for output in outputs] == [q.dtype, k.dtype]


@pytest.mark.parametrize("shape", [(900, 16, 128), (400, 1, 512), (3, 2, 1000), (3, 2, 4096)])
def test_gdn_qk_map_on_full_tiles_and_heads_near_zero(shape):
    q, k = randn(*shape), randn(*shape) * 1e-4
    q[0] = 0
    check_values(gdn_qk_map, qk_map, {"q": q, "k": k, "num_v_heads": 2 * shape[1]})


CALLS = {
    "causal_conv1d_update": lambda: conv_call(2, 2, 8),
    "gdn_packed_decode": lambda: packed_call(2, 2, 2, 4, 8, 6),
    "gdn_qk_map": lambda: {"q": randn(5, 2, 8), "k": randn(5, 2, 8), "num_v_heads": 4},
}


@pytest.mark.parametrize(
    ("name", "argument"), [("causal_conv1d_update", "weight"), ("gdn_packed_decode", "A_log"), ("gdn_qk_map", "k")]
)
def test_a_backward_raises(name, argument):
    arguments = on_device(CALLS[name]())
    arguments[argument].requires_grad_()
    output = getattr(ops, name)(**arguments)[-1]
    with pytest.raises(RuntimeError, match=f"derivative for mindspeed_ops::{name} is not implemented"):
        output.backward(output.detach())


@pooled
def test_a_pool_that_requires_a_gradient_is_refused(name):
    pool, arguments = POOLED[name][1], on_device(CALLS[name]())
    arguments[pool].requires_grad_()
    with pytest.raises(RuntimeError, match=f"{name} has no gradient, and {pool} requires one"):
        getattr(ops, name)(**arguments)
    with torch.no_grad():
        assert not getattr(ops, name)(**arguments).requires_grad


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("causal_conv1d_update", {"x": randn(8)}, ValueError, r"x must have shape \[N,D\] or \[N,T,D\], got \[8\]"),
        ("causal_conv1d_update", {"conv_state": randn(2, 8, 2)}, ValueError, "conv_state must keep at least 3 inputs"),
        ("causal_conv1d_update", {"x": randn(2, 8)}, TypeError, "conv_state must be float32, got bfloat16"),
        ("causal_conv1d_update", {"conv_state": randn(2, 4, 8)}, ValueError, r"conv_state must have shape \[S, 8, L\]"),
        ("causal_conv1d_update", {"conv_state": randn(3, 8, 4)}, ValueError, "without state_indices, .* the 2 rows"),
        ("causal_conv1d_update", {"weight": randn(8, 4)}, ValueError, r"weight .* got \[8, 4\]; transpose it"),
        ("causal_conv1d_update", {"activation": "relu"}, ValueError, "activation must be one of None"),
        ("causal_conv1d_update", {"state_indices": randn(2)}, TypeError, "state_indices must be int32 or int64"),
        ("gdn_packed_decode", {"state": randn(2, 4, 8, 6, dtype=BF16)}, TypeError, "state must be float32"),
        ("gdn_packed_decode", {"state": randn(2, 4, 0, 6)}, ValueError, "state must have K above zero"),
        ("gdn_packed_decode", {"packed_qkv": randn(2, 57)}, ValueError, r"packed_qkv .*8\+4\*6\], got \[2, 57\]"),
        ("gdn_packed_decode", {"packed_qkv": randn(2, 72)}, ValueError, "packed_qkv .* Hk a divisor of 4"),
        ("gdn_packed_decode", {"packed_qkv": randn(2, 24)}, ValueError, "packed_qkv .* Hk a divisor of 4"),
        ("gdn_packed_decode", {"b": randn(2, 2)}, ValueError, r"b must have shape \[2, 4\], got \[2, 2\]"),
        ("gdn_packed_decode", {"state_indices": torch.tensor([0])}, ValueError, r"state_indices must have shape \[2\]"),
        ("gdn_qk_map", {"q": randn(8)}, ValueError, r"q must have shape \[...,Hk,K\], got \[8\]"),
        ("gdn_qk_map", {"num_v_heads": 3}, ValueError, "num_v_heads must be a multiple of the 2 key heads, got 3"),
        ("gdn_qk_map", {"num_v_heads": 0}, ValueError, "num_v_heads must be above zero, got 0"),
        ("gdn_qk_map", {"num_v_heads": 4.0}, TypeError, "num_v_heads must be an integer, got float"),
    ],
)
def test_bad_arguments(name, changes, error, message):
    with pytest.raises(error, match=f"{name}: {message}"):
        getattr(ops, name)(**on_device(CALLS[name]() | changes))


def test_a_pool_that_overlaps_itself_or_an_input():
    arguments = on_device(conv_call(2, 2, 8))
    pool = arguments["conv_state"]
    with pytest.raises(ValueError, match="conv_state changes in place, and its elements must not share memory"):
        causal_conv1d_update(**arguments | {"conv_state": pool[:1].expand(2, 8, 4)})
    with pytest.raises(ValueError, match="conv_state changes in place, and must share no memory with weight"):
        causal_conv1d_update(**arguments | {"weight": pool[0].view(4, 8)})


@pytest.mark.builtins
@pytest.mark.parametrize(
    ("name", "arguments", "limit"),
    [
        ("causal_conv1d_update", conv_call(2, 2, 8) | {"conv_state": randn(2, 8, 33)}, "L from 1 to 32"),
        ("causal_conv1d_update", conv_call(2, 2, 8, taps=9), "W from 1 to 8"),
        ("gdn_packed_decode", packed_call(2, 2, 1, 1, 257, 8), "K from 1 to 256"),
    ],
)
def test_past_a_limit_the_reference_runs_and_says_why(name, arguments, limit, monkeypatch):
    monkeypatch.setattr(ops._core.dispatch, "_warned", set())
    monkeypatch.setenv("MINDSPEED_OPS_STRICT", "0")
    with pytest.warns(RuntimeWarning, match=f"{name} runs its PyTorch reference: the kernels take {limit}"):
        check_pooled(name, arguments)


@pytest.mark.parametrize(("key_dim", "width"), [(257, 2 * 257 + 24), (8, 57), (8, 72), (8, 24), (8, 8), (0, 24)])
def test_the_packed_kernel_refuses_heads_that_do_not_fit(key_dim, width):
    arguments = on_device(packed_call(2, 2, 1, 4, key_dim, 6) | {"packed_qkv": randn(2, width, dtype=BF16)})
    with pytest.raises((RuntimeError, ValueError), match=r"tiling refused|packed_qkv must have shape"):
        torch.ops.mindspeed_ops.gdn_packed_decode_kernel(**arguments)
