"""Each stand-in against a float64 oracle, in upstream's own layouts."""

import inspect

import pytest
import torch
from decoding import BF16, FP32, check_values, delta_rule, gates, kda_gate, on_device, recurrent_call
from harness import DEVICE, assert_accurate, assert_same, check, lay_out, randn, rms

import mindspeed_ops
from mindspeed_ops.compat.stand_ins import GROUPS, fla, kda, mindspeed, short_convolution
from mindspeed_ops.compat.stand_ins.causal_conv1d import causal_conv1d_fn, causal_conv1d_update

pytestmark = pytest.mark.builtins
RULE = "q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel"
BY_HEADS = "x, weight, H, bias, residual, initial_state, activation, cu_seqlens, output_final_state"
PARAMETERS = {
    causal_conv1d_fn: "x, weight, bias, seq_idx, initial_states, return_final_states, final_states_out, activation",
    causal_conv1d_update: "x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices",
    fla.chunk_gated_delta_rule: f"{RULE}, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, cu_seqlens, "
    "cu_seqlens_cpu, chunk_indices, cp_context, return_intermediate_states, disable_recompute, use_graph, "
    "max_num_seqs, kwargs",
    fla.fused_recurrent_gated_delta_rule: "q, k, v, g, gk, gv, beta, scale, initial_state, output_final_state, "
    "use_qk_l2norm_in_kernel, use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval, "
    "state_v_first, cu_seqlens, kwargs",
    fla.causal_conv1d: "x, weight, bias, residual, initial_state, output_final_state, activation, backend, "
    "cu_seqlens, cu_seqlens_cpu, chunk_indices, cp_context, kwargs",
    kda.chunk_kda: f"{RULE}, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, safe_gate, lower_bound, "
    "disable_recompute, return_intermediate_states, state_v_first, cu_seqlens, cu_seqlens_cpu, cp_context, use_graph, "
    "max_num_seqs, kwargs",
    kda.mm_chunk_kda: f"{RULE}, use_gate_in_kernel, cu_seqlens, cu_seqlens_cpu, safe_gate, lower_bound, "
    "disable_recompute, return_intermediate_states, transpose_state_layout, skip_recompute, kwargs",
    kda.fused_recurrent_kda: "q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state, "
    "use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound, "
    "state_v_first, cu_seqlens, kwargs",
    short_convolution.causal_conv1d_update: "x, cache, residual, weight, bias, activation",
    short_convolution.ShortConvolution: "hidden_size, kernel_size, bias, activation, backend, device, dtype, kwargs",
    fla.tensor_cache: "fn",
    fla.l2norm: "x, eps, output_dtype",
    fla.FusedRMSNormGated: "hidden_size, elementwise_affine, eps, activation, device, dtype",
    mindspeed.llm_chunk_gated_delta_rule: f"{RULE}, cu_seqlens, chunk_size, head_first",
    mindspeed.mm_chunk_gated_delta_rule: f"{RULE}, cu_seqlens, chunk_size, head_first, skip_recompute",
    mindspeed.mm_flash_gated_delta_rule: f"{RULE}, cu_seqlens, cu_seqlens_list, chunk_indices, chunk_indices_list, "
    "chunk_size, head_first, skip_recompute",
    mindspeed.causal_conv1d_triton: BY_HEADS,
    mindspeed.causal_conv1d_ascendc: BY_HEADS,
    mindspeed.triton_swiglu_with_limit: "x, limit",
    fla.fused_gdn_gate: "g, A_log, dt_bias, output_dtype",
    mindspeed_ops.fused_kda_gate: "g, A_log, dt_bias, lower_bound, output_dtype",
    mindspeed.mm_causal_conv1d: "x, weight, bias, residual, initial_state, activation, cu_seqlens, output_final_state",
}


def test_each_has_upstreams_parameters_and_is_an_object_of_its_own():
    provided = {
        value
        for group in ("fla", "causal_conv1d", "mindspeed")
        for path, names in GROUPS[group].modules.items()
        for value in names.values()
        if callable(value) and not path.startswith("fla.ops.cp")
    }
    assert {inspect.unwrap(each): ", ".join(inspect.signature(each).parameters) for each in provided} == PARAMETERS
    assert not provided & {getattr(mindspeed_ops, name) for name in mindspeed_ops.__all__}


def convolve(inputs, weight, bias, tokens):
    """The last outputs of `[B, D, T]`, with SiLU."""
    return torch.nn.functional.silu(torch.nn.functional.conv1d(inputs, weight[:, None], bias, groups=len(weight)))[
        ..., -tokens:
    ]


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("tokens", [1, 2, 40])
def test_causal_conv1d_fn_with_states(tokens, layout):
    def oracle(x, weight, bias, initial_states, **_):
        inputs = torch.cat([initial_states, x], dim=2)
        return convolve(inputs, weight, bias, tokens), inputs[..., -3:]

    arguments = {
        "x": randn(2, 24, tokens),
        "weight": randn(24, 4),
        "bias": randn(24),
        "initial_states": randn(2, 24, 3),
    }
    options = {"return_final_states": True, "activation": "silu"}
    y, final = check(causal_conv1d_fn, oracle, arguments | options, layout)
    assert y.is_contiguous() or layout != "contiguous"
    out = torch.empty_like(final)
    assert causal_conv1d_fn(**on_device(arguments), **options, final_states_out=out)[1] is out
    assert_same([out], [final.detach()])


def test_causal_conv1d_fn_with_seq_idx():
    ones = lay_out(torch.ones(1, 1, 6))
    y = causal_conv1d_fn(ones, ones[0, :, :4], seq_idx=lay_out(torch.tensor([[0, 0, 0, 1, 1, -1]]).int()))
    assert y.cpu().flatten().tolist() == [1, 2, 3, 1, 2, 0]


@pytest.mark.parametrize("indices", [None, [2, -1, 0]])
@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize(("tokens", "kept"), [((), 3), ((1,), 4), ((5,), 3), ((5,), 13), ((11,), 6)])
def test_causal_conv1d_update(tokens, kept, ring, indices):
    def oracle(x, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices):
        columns, y = x.view(3, 24, -1), torch.zeros(3, 24, x[0, 0].numel(), dtype=x.dtype)
        for row, slot in [(row, slot) for row, slot in enumerate(indices or range(3)) if slot >= 0]:
            for t in range(y.shape[2]):
                oldest = int(cache_seqlens[row] + t) % kept if ring else 0
                inputs = torch.cat([conv_state[slot].roll(-oldest, 1), columns[row, :, t, None]], dim=1)
                y[row, :, t] = convolve(inputs[None], weight, bias, 1)[0, :, 0]
                conv_state[slot] = inputs[:, 1:].roll(oldest + 1 if ring else 0, 1)
        return y.view(x.shape)

    arguments = {
        "x": randn(3, 24, *tokens),
        "conv_state": randn(3, 24, kept),
        "weight": randn(24, 4),
        "bias": randn(24),
    }
    arguments |= {"activation": "silu", "cache_seqlens": torch.tensor([0, 7, 1000]).int() if ring else None}
    arguments |= {"conv_state_indices": indices and torch.tensor(indices).int()}
    check_values(causal_conv1d_update, oracle, arguments, pool="conv_state")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: causal_conv1d_fn(x.mT, w), r"got \[2, 5, 24\], which is \[B, T, D\]. MindSpeed-MM passes that"),
        (lambda x, w: causal_conv1d_update(x.mT, x, w), r"which is \[B, T, D\]"),
        (lambda x, w: causal_conv1d_fn(x, w, initial_states=x), r"initial_states must have shape \[2, 24, 3\]"),
        (lambda x, w: causal_conv1d_update(x, x[..., :2], w), "conv_state must keep at least 3 inputs"),
        (lambda x, w: fla.causal_conv1d(x.mT, w.t()), r"weight must have shape \[24, W\], got \[4, 24\]; transpose"),
    ],
)
def test_the_convolutions_name_a_wrong_layout(call, message):
    with pytest.raises(ValueError, match=message):
        call(lay_out(randn(2, 24, 5)), lay_out(randn(24, 4)))


def test_the_convolutions_of_fla_and_of_mindspeed():
    x, weight, bias, residual, state = (
        lay_out(randn(*shape)) for shape in [(1, 9, 8), (4, 8), (8,), (1, 9, 8), (2, 8, 4)]
    )
    offsets = lay_out(torch.tensor([0, 2, 9]))
    expected = mindspeed_ops.causal_conv1d(x, weight, bias, residual, state, "silu", offsets, True)
    assert_same(
        fla.causal_conv1d(x, weight.t(), bias, residual, state, True, "silu", "cuda", offsets, offsets.cpu()), expected
    )
    assert_same(mindspeed.mm_causal_conv1d(x, weight, bias, residual, state, "silu", offsets, True), expected)


@pytest.mark.parametrize("function", [fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule])
@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"use_beta_sigmoid_in_kernel": True, "state_v_first": True},
        {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True, "transpose_state_layout": True},
        {"use_gate_in_kernel": True, "A_log": randn(4) - 2, "dt_bias": randn(4)},
        {"use_gate_in_kernel": True, "A_log": randn(4) - 2},
    ],
)
def test_the_delta_rules_obey_their_flags(function, flags):
    call = recurrent_call(2, 70, 2, 4, 32, 24, dtype=torch.float16) | {"use_qk_l2norm_in_kernel": True}
    exact = {key: value.double() if torch.is_tensor(value) else value for key, value in call.items()}
    if "A_log" in flags:
        exact["g"] = gates(exact["g"], exact["g"], flags["A_log"], flags.get("dt_bias", 0))[1]
    if "use_beta_sigmoid_in_kernel" in flags:
        exact["beta"] = exact["beta"].sigmoid() * (1 + ("allow_neg_eigval" in flags))
    o, state = delta_rule(**exact)
    if "state_v_first" in flags or "transpose_state_layout" in flags:
        call["initial_state"], state = call["initial_state"].mT.contiguous(), state.mT
    for got, expected in zip(function(**on_device(call | flags)), (o, state), strict=True):
        assert got.is_contiguous() and rms(got.cpu() - expected) < 2e-3 * rms(expected)


def test_the_recurrent_rule_without_gates():
    call = on_device(recurrent_call(1, 5, 2, 2, 16, 8) | {"use_qk_l2norm_in_kernel": True})
    neutral = {"g": torch.zeros_like(call["g"]), "beta": torch.ones_like(call["beta"])}
    expected = mindspeed_ops.fused_recurrent_gated_delta_rule(**call | neutral)
    assert_same(fla.fused_recurrent_gated_delta_rule(**call | {"g": None, "beta": None}), expected)


@pytest.mark.parametrize(
    ("function", "flags", "message"),
    [
        (fla.chunk_gated_delta_rule, {"return_intermediate_states": True}, "return_intermediate_states is not"),
        (fla.chunk_gated_delta_rule, {"use_graph": True}, "use_graph is not supported"),
        (fla.chunk_gated_delta_rule, {"head_first": True}, "head_first is not supported"),
        (fla.chunk_gated_delta_rule, {"allow_neg_eigval": True}, "needs use_beta_sigmoid_in_kernel=True"),
        (fla.chunk_gated_delta_rule, {"use_gate_in_kernel": True}, "needs A_log"),
        (fla.fused_recurrent_gated_delta_rule, {"gk": torch.zeros(1)}, "gk is not supported"),
        (fla.fused_recurrent_gated_delta_rule, {"gv": torch.zeros(1)}, "gv is not supported"),
    ],
)
def test_what_they_cannot_obey_is_refused(function, flags, message):
    with pytest.raises(ValueError, match=message):
        function(**on_device(recurrent_call(1, 5, 1, 1, 16, 8)), **flags)


def test_mindspeeds_delta_rules():
    call = on_device(recurrent_call(1, 70, 2, 2, 16, 8) | {"use_qk_l2norm_in_kernel": True, "scale": 0.5})
    expected = mindspeed_ops.chunk_gated_delta_rule(**call)
    assert_same(mindspeed.llm_chunk_gated_delta_rule(**call, chunk_size=128), expected)
    assert_same(mindspeed.mm_chunk_gated_delta_rule(**call, skip_recompute=True), expected)


def test_the_gated_norm_module():
    norm = fla.FusedRMSNormGated(16, activation="sigmoid", device=0, dtype=BF16)
    assert (list(norm.state_dict()), norm.weight.device.type, norm.weight.dtype) == (["weight"], DEVICE, BF16)
    x, g, residual = (lay_out(randn(3, 16, dtype=BF16)) for _ in range(3))
    got = norm(x, g, residual, True, True)
    assert_same(got, mindspeed_ops.rms_norm_gated(x, g, norm.weight, None, "sigmoid", residual, True, True, 1e-5))
    assert got[1].dtype == FP32 and not list(fla.FusedRMSNormGated(16, False).parameters())


@pytest.mark.parametrize("function", [kda.chunk_kda, kda.mm_chunk_kda, kda.fused_recurrent_kda])
def test_kda_as_kimi_k3_calls_it(function):
    call = recurrent_call(1, 70, 2, 2, 32, 24, [0, 3, 70], torch.float16) | {"use_qk_l2norm_in_kernel": True}
    gate = {"g": randn(1, 70, 2, 32), "A_log": randn(2) - 1, "dt_bias": randn(64) - 3, "lower_bound": -5.0}
    exact = {key: value.double() if key in ("q", "k", "v", "initial_state") else value for key, value in call.items()}
    o, state = delta_rule(**exact | {"g": kda_gate(**gate).double(), "beta": call["beta"].double().sigmoid()})
    flags = dict.fromkeys(["use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "transpose_state_layout"], True)
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    results = compiled(**on_device(call | gate | flags | {"initial_state": call["initial_state"].mT}), safe_gate=True)
    for got, expected in zip(results, (o, state.mT), strict=True):
        assert rms(got.cpu() - expected) < 2e-3 * rms(expected)


def short_convolution_and_oracle():
    module = short_convolution.ShortConvolution(24, 4, bias=True, device=DEVICE)
    weight, bias = (parameter.detach().cpu().double() for parameter in module.parameters())
    return module, lambda x: convolve(torch.nn.functional.pad(x.double().mT, (3, 0)), weight[:, 0], bias, x.shape[1]).mT


def test_the_short_convolution_trains_with_a_mask_and_on_single_tokens():
    module, oracle = short_convolution_and_oracle()
    assert {name: value.shape for name, value in module.state_dict().items()} == {"weight": (24, 1, 4), "bias": (24,)}
    assert module.state_size == 96
    for tokens in (1, 9):
        arguments = {"x": randn(2, tokens, 24), "residual": randn(2, tokens, 24), "mask": randn(2, tokens) > -0.5}
        check(module, lambda x, residual, mask: (oracle(x * mask[..., None]) + residual, None), arguments)
    assert all(g.any() for g in torch.autograd.grad(module(lay_out(randn(2, 1, 24)))[0].sum(), module.parameters()))


@pytest.mark.parametrize("packed", [False, True])
@torch.no_grad()
def test_the_short_convolution_decodes_in_its_cache(packed):
    module, oracle = short_convolution_and_oracle()
    x, residual = randn(3, 8, 24), randn(3, 8, 24)
    first, cache = module(lay_out(x[:, :5]), lay_out(residual[:, :5]), output_final_state=True)
    outputs, offsets = [first], lay_out(torch.arange(4)) if packed else None
    for t in range(5, 8):
        token = [lay_out(each[None, :, t] if packed else each[:, t, None]) for each in (x, residual)]
        y, returned = module(*token, cache=cache, output_final_state=t > 5, cu_seqlens=offsets)
        assert returned is (cache if t > 5 else None)
        outputs.append(y.view(3, 1, 24))
    assert_accurate(torch.cat(outputs, 1), oracle(x) + residual)
    assert_same([cache], [x[:, 4:].mT])
    assert_accurate(module.step(lay_out(x[:, :1]), None, None)[0], oracle(x[:, :1]))


@torch.no_grad()
def test_as_many_packed_tokens_as_sequences_need_not_be_one_each():
    module, oracle = short_convolution_and_oracle()
    x, cache, offsets = randn(1, 2, 24), torch.zeros(2, 24, 4), torch.tensor([0, 0, 2])
    assert_accurate(module(lay_out(x), cache=lay_out(cache), cu_seqlens=lay_out(offsets))[0], oracle(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: type(m)(8, 4, activation="relu"), "activation must be one of"),
        (lambda m, x: type(m)(8, 4, dilation=2), "dilation is not supported"),
        (lambda m, x: m(x[0]), r"x must have shape \[B,T,D\]"),
        (lambda m, x: m(x, mask=x[..., 0], cu_seqlens=x), "mask marks padding"),
        (lambda m, x: m.step(x, None, x.new_zeros(2, 24, 4)), "one token for each of the 2 rows of cache"),
        (lambda m, x: m.step(x[:, :1], None, x.new_zeros(2, 24, 3)), r"cache must have shape \[N, 24, 4\]"),
    ],
)
def test_the_short_convolution_names_a_bad_argument(call, message):
    with pytest.raises(ValueError, match=message):
        call(short_convolution_and_oracle()[0], lay_out(randn(2, 5, 24)))


def test_tensor_cache_gives_no_stale_result():
    total, x = fla.tensor_cache(lambda x, start=0: x.sum() + start), torch.ones(3)
    first = total(x)
    assert total(x, start=1) == 4 and total(x.clone()) is not first and total(x) is first
    assert total(x.add_(1)) == 6
    with torch.inference_mode():
        x = torch.ones(3)
        assert total(x) == 3 and total(x.add_(1)) == 6
