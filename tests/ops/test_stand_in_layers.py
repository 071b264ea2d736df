"""The stand-ins for MindSpeed's own modules, called as its layers call them, against float64."""

from types import SimpleNamespace

import pytest
import torch
from attention_oracle import assert_near
from decoding import BF16, FP32, delta_rule, gates, in_float64, kda_gate, on_device
from harness import check, lay_out, randn
from torch.nn.functional import conv1d, silu

from mindspeed_ops.compat.stand_ins import GROUPS

pytestmark = pytest.mark.builtins
GDN, LLM = "mindspeed_mm.fsdp.ops.gdn", "mindspeed_llm"
CONVOLUTIONS = {
    "triton": f"{GDN}.triton_core.causal_conv1d.causal_conv1d_triton",
    "ascendc": f"{GDN}.causal_conv1d_ascendc.causal_conv1d_ascendc",
}
FLASH_RULE = f"{GDN}.flash_gated_delta_rule.flash_gated_delta_rule"
KIMI = GROUPS["mindspeed"].amends["mindspeed_mm.fsdp.models.kimi_k3.modeling_kimi_linear"]


def provided(path):
    module, _, name = path.rpartition(".")
    return next(group.modules[module][name] for group in GROUPS.values() if module in group.modules)


def convolve(x, weight, before):
    return conv1d(torch.cat([before, x.mT], 2), weight[:, None], groups=len(weight))[..., -x.shape[1] :].mT


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_the_convolutions_by_heads_add_the_residual_each_in_its_own_place(kind):
    def oracle(x, weight, H, bias, residual, initial_state, **_):
        y = convolve(x, weight, initial_state) + bias
        y = silu(y + residual) if kind == "ascendc" else silu(y) + residual
        return y.view(2, 9, H, 8).transpose(1, 2), x[:, -4:].mT

    shapes = {"x": (2, 9, 24), "weight": (24, 4), "bias": (24,), "residual": (2, 9, 24), "initial_state": (2, 24, 4)}
    arguments = {name: randn(*shape, dtype=BF16) for name, shape in shapes.items()}
    check(provided(CONVOLUTIONS[kind]), oracle, arguments | {"H": 3, "activation": "silu", "output_final_state": True})


def chunked_oracle(q, k, v, g, beta, offsets):
    """The recurrence without writes in place, so that it has a gradient."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    outputs = []
    for t in range(q.shape[1]):
        if t in offsets:
            state = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3])
        state, key = state * g[:, t, :, None, None].exp(), k[:, t, :, None]
        state = state + key.mT @ (beta[:, t, :, None, None] * (v[:, t, :, None] - key @ state))
        outputs.append((q[:, t, :, None] @ state)[:, :, 0] * k.shape[3] ** -0.5)
    return torch.stack(outputs, 1)


@pytest.mark.parametrize(("kind", "offsets"), [("ascendc", None), ("triton", [0, 5, 70])])
def test_a_qwen3_5_layer_of_mindspeed_mm(kind, offsets):
    def heads_of(mixed):
        q, k, v = mixed.split([1, 1, 2], dim=1)
        return q.repeat_interleave(2, dim=1), k.repeat_interleave(2, dim=1), v

    def layer(x, weight, g, beta):
        packing = {"cu_seqlens": offsets and lay_out(torch.tensor(offsets))}
        mixed, _ = provided(CONVOLUTIONS[kind])(x=x, weight=weight, H=4, bias=None, activation="silu", **packing)
        options = {"initial_state": None, "output_final_state": False, "use_qk_l2norm_in_kernel": True}
        o, state = provided(FLASH_RULE)(*heads_of(mixed), g=g, beta=beta, skip_recompute=True, **options, **packing)
        assert state is None
        return o

    def oracle(x, weight, g, beta):
        parts = x.tensor_split(offsets[1:-1] if offsets else [], 1)
        mixed = silu(torch.cat([convolve(part, weight, x.new_zeros(len(x), 64, 3)) for part in parts], 1))
        q, k, v = (each.transpose(1, 2) for each in heads_of(mixed.unflatten(2, (4, 16)).transpose(1, 2)))
        return chunked_oracle(q, k, v, g, beta, offsets or [0])

    batch = 1 if offsets else 2
    inputs = [randn(batch, 70, 64), randn(64, 4) / 2, -randn(batch, 70, 2).abs() / 9, randn(batch, 70, 2).sigmoid()]
    ours = [lay_out(each.half()).requires_grad_() for each in inputs]
    exact = [each.half().double().requires_grad_() for each in inputs]
    got, expected, upstream = layer(*ours), oracle(*exact), randn(batch, 70, 2, 16).half()
    assert_near(got, expected, 3e-3)
    gradients = torch.autograd.grad(got, ours, lay_out(upstream))
    for gradient, wanted in zip(gradients, torch.autograd.grad(expected, exact, upstream.double()), strict=True):
        assert_near(gradient, wanted, 5e-3)


@pytest.mark.parametrize(
    ("path", "extra"),
    [
        (FLASH_RULE, {"head_first": True, "cu_seqlens_list": [0, 70], "chunk_indices": {}}),
        (f"{GDN}.flash_chunk_gated_delta_rule.chunk_gated_delta_rule", {"skip_recompute": True}),
        (f"{LLM}.tasks.models.transformer.flash_gated_delta_rule.flash_gated_delta_rule", {"chunk_size": 128}),
    ],
)
def test_the_flash_rules_with_states(path, extra):
    call = {name: randn(1, 70, 2, width).half() for name, width in zip("qkv", (32, 32, 16), strict=True)}
    call |= {"g": -randn(1, 70, 2).abs() / 9, "beta": randn(1, 70, 2).sigmoid(), "initial_state": randn(1, 2, 32, 16)}
    call |= {"scale": 0.5, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    expected = delta_rule(**in_float64(call))
    if path == FLASH_RULE:
        call |= {name: call[name].transpose(1, 2).contiguous() for name in "qkv"}
    for got, wanted in zip(provided(path)(**on_device(call), **extra), expected, strict=True):
        assert_near(got, wanted, 2e-3)


def test_the_swiglu_with_a_limit():
    def oracle(x, limit):
        return silu(x[..., :20].clamp(max=limit)) * x[..., 20:].clamp(-limit, limit)

    function = provided(f"{LLM}.ops.triton.triton_swiglu_with_limit.triton_swiglu_with_limit")
    check(function, oracle, {"x": randn(7, 2, 40, dtype=BF16), "limit": 0.7})
    assert function(lay_out(randn(0, 1, 40)), 10).shape == (0, 1, 20)


@pytest.mark.parametrize("linear_beta", [None, 2.5])
def test_kimi_k3s_activation(linear_beta):
    def oracle(x):
        gate, up = x.chunk(2, -1)
        return 4 * (gate / 4).tanh() * gate.sigmoid() * (linear_beta * (up / linear_beta).tanh() if linear_beta else up)

    module = SimpleNamespace(beta=4.0, linear_beta=linear_beta)
    check(lambda x: KIMI["SituAndMul.forward"](None)(module, x), oracle, {"x": 3 * randn(9, 48, dtype=BF16)})


def test_kimi_k3s_attention_over_residuals():
    def layer(last, blocks, proj, gain):
        modules = SimpleNamespace(weight=proj), SimpleNamespace(weight=gain, variance_epsilon=0.1)
        return KIMI["_apply_attn_res"](None)(last, blocks, *modules)

    def oracle(last, blocks, proj, gain):
        sources = torch.cat([blocks, last[:, None]], 1)
        return ((torch.rms_norm(sources, [40], gain, 0.1) @ proj.t()).softmax(1) * sources).sum(1)

    check(layer, oracle, {"last": randn(9, 40), "blocks": randn(9, 2, 40), "proj": randn(1, 40) / 6, "gain": randn(40)})


def test_a_deepseek_v4_hyper_connection():
    def layer(x, phi, alpha, bias):
        rows = x.permute(1, 0, 2, 3).contiguous()
        h_in, post, mix = provided("cann_ops_transformer.ops.mhc_pre_sinkhorn")(rows, phi, alpha, bias, 4, 5, 1e-6, 0.1)
        y = provided("cann_ops_transformer.ops.mhc_post")(rows, mix.view(2, 7, 4, 4), h_in, post.view(2, 7, 4))
        return y.permute(1, 0, 2, 3)

    def oracle(x, phi, alpha, bias):
        mixes = torch.rms_norm(x.flatten(2), [128], None, 0.1) @ phi.t()
        pre, post, mix = (mixes * alpha.repeat_interleave(torch.tensor([4, 4, 16])) + bias).split([4, 4, 16], -1)
        mix = mix.unflatten(-1, (4, 4)).softmax(-1) + 1e-6
        for axis in [-2, -1] * 4 + [-2]:
            mix = mix / (mix.sum(axis, keepdim=True) + 1e-6)
        return 2 * post.sigmoid()[..., None] * ((pre.sigmoid() + 1e-6)[..., None, :] @ x) + mix.mT @ x

    inputs = [randn(7, 2, 4, 32).half(), randn(24, 128) / 11, randn(3), randn(24)]
    ours, exact = ([move(each).requires_grad_() for each in inputs] for move in (lay_out, torch.Tensor.double))
    got, expected, upstream = layer(*ours), oracle(*exact), randn(7, 2, 4, 32).half()
    assert_near(got, expected, 1e-3)
    gradients = torch.autograd.grad(got, ours, lay_out(upstream))
    for gradient, wanted in zip(gradients, torch.autograd.grad(expected, exact, upstream.double()), strict=True):
        assert_near(gradient, wanted, 5e-3)


@pytest.mark.parametrize(("biased", "dtype"), [(True, FP32), (False, BF16)])
def test_the_gates_of_fla(biased, dtype):
    arguments = {"g": randn(2, 9, 4), "A_log": randn(4), "dt_bias": randn(4) if biased else None}
    function = provided("fla.ops.gated_delta_rule.gate.fused_gdn_gate")
    (decay,) = check(
        function,
        lambda g, A_log, dt_bias, **_: gates(g, g, A_log, dt_bias if biased else 0)[1],
        arguments | {"output_dtype": dtype},
    )
    assert decay.dtype == dtype
    arguments = {"g": randn(2, 9, 4, 8), "A_log": randn(4), "dt_bias": randn(32) if biased else None}
    check(provided("fla.ops.kda.gate.fused_kda_gate"), kda_gate, arguments | {"output_dtype": dtype})


@pytest.mark.parametrize(
    ("path", "call", "message"),
    [
        (CONVOLUTIONS["triton"], lambda f, x: f(x[0], x[0, 0].t(), 3), "H must divide the 16 channels of x, got 3"),
        (CONVOLUTIONS["ascendc"], lambda f, x: f(x[0], x[0, 0], 2), r"weight must have shape \[16, W\].*transpose"),
        (CONVOLUTIONS["ascendc"], lambda f, x: f(x[0], x, 2, None, x[0], None, "relu"), "activation must be one of"),
        (FLASH_RULE, lambda f, x: f(x, x, x, x[..., 0], x[..., 0]), r"v must be \[B, H, T, V\] and g \[B, T, H\]"),
        (f"{LLM}.ops.triton.triton_swiglu_with_limit.triton_swiglu_with_limit", lambda f, x: f(x, 0), "above zero"),
    ],
)
def test_a_bad_argument_is_named(path, call, message):
    with pytest.raises(ValueError, match=message):
        call(provided(path), lay_out(randn(1, 5, 4, 16, dtype=BF16)))
