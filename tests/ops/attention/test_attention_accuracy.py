"""Gradients on the inputs that trained models have, and the gradient of lse."""

import attention_oracle as oracle
import pytest
import torch
from attention_oracle import GRADIENT_ERROR, assert_near, offsets_of, on_device, packed_inputs
from harness import DEVICE, lay_out, randn, rms

import mindspeed_ops as ops
from mindspeed_ops import reference
from mindspeed_ops.ops.attention.attention import gradients_from_results
from mindspeed_ops.ops.attention.bands import Scoring

BF16 = torch.bfloat16


def eager(q, k, v):
    """Causal attention on `[T, H, D]` as models write it: each product is rounded, and the softmax is float32."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1).to(wide) for x in (q, k, v))
    scores = (q @ k.mT).to(dtype) * q.shape[2] ** -0.5
    hidden = torch.ones(scores.shape[1:], dtype=torch.bool).triu(1)
    weights = scores.masked_fill(hidden, -torch.inf).to(wide).softmax(2).to(dtype)
    return (weights.to(wide) @ v).to(dtype).transpose(0, 1)


def dense(q, k, v):
    return ops.flash_attn_func(q[None], k[None], v[None], causal=True).squeeze(0)


def packed(q, k, v, function=ops.flash_attn_varlen_func, **options):
    offsets = lay_out(offsets_of([len(q), 0, 0]))
    return function(q, k, v, offsets, offsets, len(q), len(k), causal=True, **options)


def block_sparse(q, k, v):
    every_block = torch.arange(len(k) // 64).int().repeat(k.shape[1], len(q), 1)
    return packed(q, k, v, ops.infllmv2_attn_varlen_func, topk_idx=lay_out(every_block))


def gradients(function, tensors, upstream, place=lambda x: x):
    leaves = [place(x).detach().requires_grad_() for x in tensors]
    return [x.cpu().double() for x in torch.autograd.grad(function(*leaves), leaves, place(upstream))]


def assert_as_good_as_eager(found, tensors, upstream):
    """Each head's gradients may have twice eager's error."""
    exact, plain = gradients(eager, tensors, upstream, torch.Tensor.double), gradients(eager, tensors, upstream)
    for name, *results in zip(("dq", "dk", "dv"), found, plain, exact, strict=True):
        for ours, theirs, wanted in zip(*(x.cpu().unbind(1) for x in results), strict=True):
            assert rms(ours - wanted) <= 2 * rms(theirs - wanted) < rms(wanted), name


def hard_inputs(case, dtype, tokens=512):
    """With an offset, all keys and values share a part. With a sink, the first key takes most of the weight."""
    q, k, v, upstream = torch.randn(4, tokens, 2, 128)
    if case == "sink":
        q[..., 0], k[..., 0], k[0] = 4, 0, 0
        k[0, :, 0] = 3 * 128**0.5
    else:
        k, v = k + case, v + case
    return [x.to(dtype) for x in (q, k, v)], upstream.to(dtype)


@pytest.mark.parametrize("case", [pytest.param(4, marks=pytest.mark.slow), 8, "sink"])
@pytest.mark.parametrize(
    ("form", "dtype", "tokens"),
    [
        (dense, BF16, 512),
        (packed, BF16, 256),
        (block_sparse, BF16, 128),
        pytest.param(packed, BF16, 512, marks=pytest.mark.slow),
        pytest.param(block_sparse, BF16, 512, marks=pytest.mark.slow),
        pytest.param(dense, torch.float16, 512, marks=pytest.mark.slow),
    ],
)
def test_what_the_keys_share_does_not_spoil_the_gradients(form, dtype, tokens, case):
    tensors, upstream = hard_inputs(case, dtype, tokens)
    assert_as_good_as_eager(gradients(form, tensors, upstream, lay_out), tensors, upstream)


def test_split_keys_keep_their_residual_too():
    q, k, v = (x.to(BF16) for x in (randn(1, 9, 2, 64), randn(1, 2100, 1, 64), randn(1, 2100, 1, 64) + 8))
    out, _, residual = torch.ops.mindspeed_ops.flash_attn_forward(*map(lay_out, (q, k, v)), None, 0.125, -1, -1, 0.0)
    wanted, _ = oracle.batched(q, k, v)
    assert rms(out.cpu().double() + residual.cpu() - wanted) < rms(out.cpu() - wanted) / 30


@pytest.mark.builtins
def test_a_backward_from_out_and_lse_alone():
    tensors, upstream = hard_inputs(8, BF16, 128)
    q, k, v, d_out = (lay_out(x[None]) for x in (*tensors, upstream))
    out, lse, _ = ops.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    found = gradients_from_results(d_out, out, lse, q, k, v, Scoring(128**-0.5, -1, 0, 0.0))
    assert_as_good_as_eager([x[0] for x in found], tensors, upstream)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="the model runs on the CPU")
def test_the_activations_of_smollm2(monkeypatch):
    transformers, name, layers = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct", []
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
    except OSError as error:
        pytest.skip(f"the hub cannot be reached: {error}")

    def record(module, q, k, v, *_, **__):
        tensors = [x[0].transpose(0, 1) for x in (q, k, v)]
        out = eager(*tensors)
        out.register_hook(lambda upstream: layers.append(([x.detach().to(BF16) for x in tensors], upstream.to(BF16))))
        return out[None], None

    monkeypatch.setattr(transformers.models.llama.modeling_llama, "eager_attention_forward", record)
    # The text is prose and code, and then padding.
    ids = tokenizer(torch.nn.Linear.__doc__ + torch.nn.LayerNorm.__doc__).input_ids[:384]
    ids = torch.tensor([ids + [tokenizer.pad_token_id] * (512 - len(ids))])
    embeddings = model.requires_grad_(False).get_input_embeddings()(ids).requires_grad_()
    model(inputs_embeds=embeddings, labels=ids).loss.backward()
    assert len(layers) == 30
    for tensors, upstream in layers:
        assert_as_good_as_eager(gradients(dense, tensors, upstream), tensors, upstream)


@pytest.mark.builtins
@pytest.mark.parametrize("function", [ops.flash_attn_func, reference.flash_attn_func])
def test_a_gate_made_of_lse(function):
    q, k, v = (lay_out(torch.full((1, 1, 1, 1), value, dtype=BF16)).requires_grad_() for value in (1, 1, 2))
    out, lse, _ = function(q, k, v, return_attn_probs=True)
    (dq,) = torch.autograd.grad((out * lse.sigmoid()).sum(), q)
    assert dq.item() == pytest.approx(0.393, abs=2e-3)


@pytest.mark.builtins
@pytest.mark.parametrize("function", [ops.flash_attn_func, reference.flash_attn_func])
def test_halves_of_the_keys_merge_by_lse(function):
    """The first half of the queries sees nothing of the second half of the keys."""

    def merged(q, k, v):
        first, second = (
            function(q[None], k[None, keys], v[None, keys], window_size=(-1, right), return_attn_probs=True)
            for keys, right in [(slice(40), 40), (slice(40, None), 0)]
        )
        weights = torch.stack([first[1], second[1]]).softmax(0).mT[..., None]
        return (weights[0] * first[0] + weights[1] * second[0])[0].to(BF16)

    *tensors, upstream = randn(4, 80, 2, 32, dtype=BF16)
    assert_near(merged(*map(lay_out, tensors)), eager(*(x.double() for x in tensors)))
    exact = gradients(eager, tensors, upstream, torch.Tensor.double)
    for found, wanted in zip(gradients(merged, tensors, upstream, lay_out), exact, strict=True):
        assert_near(found, wanted, GRADIENT_ERROR)


@pytest.mark.builtins
@pytest.mark.parametrize(
    ("function", "options"),
    [
        (ops.flash_attn_varlen_func, {}),
        (ops.flash_attn_varlen_func, {"s_aux": torch.linspace(-1, 3, 4), "softcap": 4.0}),
        (ops.infllmv2_attn_varlen_func, {"topk_idx": torch.tensor([0, 2]).int().repeat(2, 42, 1)}),
    ],
)
def test_the_gradient_of_lse_alone(function, options):
    """A merge of rows that are all empty gives their lse a gradient of NaN, which must go no further."""
    arguments = packed_inputs([9, 30], [4, 150], spare=3) | {"causal": True} | options
    names = [name for name in ("q", "k", "s_aux") if name in arguments]
    ours, exact = on_device(arguments), arguments | {name: arguments[name].double() for name in names}
    leaves, exact_leaves = ([given[name].requires_grad_() for name in names] for given in (ours, exact))
    lse, wanted = function(**ours, return_attn_probs=True)[1], oracle.packed(**exact)[1]
    upstream = torch.rand(lse.shape)
    found = torch.autograd.grad(lse, leaves, lay_out(upstream.masked_fill(wanted.isinf(), torch.nan)))
    for gradient, expected in zip(found, torch.autograd.grad(wanted, exact_leaves, upstream.double()), strict=True):
        assert_near(gradient, expected, GRADIENT_ERROR)
