"""Tiny models under attn_implementation="mindspeed_ops", against their own eager attention."""

import copy
import inspect

import pytest
import torch
import transformers
from attention_oracle import assert_near, batched
from harness import KernelCalls, randn, rms

import mindspeed_ops
from mindspeed_ops.integrations.transformers._attention import attention_forward
from mindspeed_ops.integrations.transformers._masks import attention_mask_for

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.15, "pad_token_id": 0}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 2, "num_experts_per_tok": 2},
}
# In float16, so that the bound lies far below what a lost window, sink or cap would change.
BOUND = 1e-2


@pytest.fixture(scope="module", params=FAMILIES)
def models(request):
    """Ours in float16, and the same weights in float32 with eager attention."""
    torch.manual_seed(0)
    mindspeed_ops.register_transformers_attention()
    config = transformers.AutoConfig.for_model(request.param, **SIZES, **FAMILIES[request.param])
    ours, eager = (
        transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=name, experts_implementation="eager"
        )
        for name in ("mindspeed_ops", "eager")
    )
    for name, parameter in ours.named_parameters():
        if name.endswith("sinks"):
            parameter.data = torch.linspace(0, 3, 4)
    eager.load_state_dict(ours.half().state_dict())
    return ours, eager


def assert_close(got, expected, bound=BOUND):
    assert rms(got.double() - expected) <= bound * rms(expected.double())


def padded(rows, tokens, left):
    mask = (torch.arange(tokens) < torch.tensor([tokens, tokens - 7, 3])[:rows, None]).long()
    return torch.randint(1, 96, (rows, tokens)), mask.flip(1) if left else mask


@pytest.mark.parametrize("padding", [None, "left", "right"])
def test_training(models, padding):
    ids, mask = padded(3, 21, padding == "left")
    real, upstream = mask.bool() | (padding is None), torch.randn(3, 21, 96)
    results = []
    for model in models:
        with KernelCalls() as recorder:
            logits = model.train()(ids, attention_mask=mask if padding else None, use_cache=False).logits[real]
            attention = [parameter for name, parameter in model.named_parameters() if "self_attn" in name]
            results.append([logits, *torch.autograd.grad(logits, attention, upstream[real].to(logits.dtype))])
        assert len(recorder.calls) == (4 if model is models[0] else 0)
    for got, expected in zip(*results, strict=True):
        # The terms of a sink's gradient cancel here, and eager attention in float16 is itself 2% off.
        assert_close(got, expected, 3e-2 if got.shape == (4,) else BOUND)


@pytest.mark.parametrize("given", ["position_ids", "offsets"])
def test_packed_sequences_are_as_if_alone(models, given):
    ours, eager = models
    lengths, offsets = [9, 1, 12], torch.tensor([0, 9, 10, 22], dtype=torch.int32)
    ids, positions = torch.randint(1, 96, (1, 22)), torch.cat([torch.arange(n) for n in lengths])[None]
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 12, "max_length_k": 12}
    logits = ours(ids, position_ids=positions, use_cache=False, **(packing if given == "offsets" else {})).logits
    assert_close(logits, torch.cat([eager(part).logits for part in ids.split(lengths, 1)], 1))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("rows", [1, 3])
def test_generate(models, rows, cache):
    ours, eager = (model.eval() for model in models)
    ids, mask = padded(rows, 11, left=True)
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = ours.generate(ids, attention_mask=mask, cache_implementation=cache, eos_token_id=None, **options)
    mask = torch.nn.functional.pad(mask, (0, 5), value=1)
    expected = eager(result.sequences, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert_close(torch.stack(result.logits, 1), expected[:, 10:-1])


def test_a_static_cache_without_a_mask(models):
    ours, eager = (model.eval() for model in models)
    ids, cache = torch.randint(1, 96, (2, 9)), transformers.StaticCache(ours.config, max_cache_len=20)
    with torch.no_grad():
        logits = [ours(part, past_key_values=cache).logits for part in ids.split([4, 4, 1], 1)]
    assert_close(torch.cat(logits, 1), eager(ids).logits)


def test_a_mask_of_four_dimensions_is_obeyed_without_a_kernel(models, monkeypatch):
    ours, eager = models
    ids = torch.randint(1, 96, (2, 9))
    mask = torch.where((torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9).bool(), 0.0, -6e4)
    with pytest.raises(RuntimeError, match="the kernels take no 4-D mask"):
        ours(ids, attention_mask=mask)
    monkeypatch.setattr(mindspeed_ops._core.dispatch, "warn_once", lambda *_, **__: True)
    monkeypatch.delenv("MINDSPEED_OPS_STRICT")
    assert_close(ours(ids, attention_mask=mask).logits, eager(ids, attention_mask=mask).logits)


def queries_of(count):
    takes_a_length = "q_length" in inspect.signature(transformers.masking_utils.sdpa_mask).parameters
    return {"q_length": count, "device": "cpu"} if takes_a_length else {"cache_position": torch.arange(count)}


def test_a_pattern_that_the_kernels_lack_is_not_dropped():
    chunks = transformers.masking_utils.chunked_causal_mask_function(2, torch.zeros(1, dtype=torch.long))
    mask = attention_mask_for(batch_size=1, kv_length=4, mask_function=chunks, **queries_of(4))
    assert (mask[0, 0] == 0).int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 1]]


def test_cross_attention_keeps_every_query():
    q, k, v = (randn(2, 2, tokens, 16, dtype=torch.bfloat16) for tokens in (7, 4, 4))
    real, everything = (
        torch.tensor([[1, 1, 1, 1], [1, 0, 1, 0]]).bool(),
        transformers.masking_utils.bidirectional_mask_function,
    )
    mask = attention_mask_for(batch_size=2, kv_length=4, mask_function=everything, attention_mask=real, **queries_of(7))
    out, _ = attention_forward(None, q, k, v, mask)
    assert_near(out[1:], batched(*(x[1:].transpose(1, 2) for x in (q, k[:, :, ::2], v[:, :, ::2])))[0])


def test_a_paged_cache_is_appended_to():
    q, k, v = (randn(1, 2, 2, 16, dtype=torch.bfloat16) for _ in range(3))
    caches = {name: randn(3, 16, 2, 16, dtype=torch.bfloat16) for name in ("k_cache", "v_cache")}
    places = {"block_table": torch.tensor([[2], [0]]).int(), "cu_seq_lens_k": torch.tensor([0, 5, 14]).int()}
    out, _ = attention_forward(None, q, k, v, None, **caches, **places)
    assert torch.equal(caches["v_cache"][0, 8], v[0, :, 1])
    assert_near(out[:, 1:], batched(q[:, :, 1:].transpose(1, 2), *(cache[:1, :9] for cache in caches.values()))[0])


def test_the_weights_are_refused_and_not_left_out(models):
    ids = torch.randint(1, 96, (1, 5))
    with pytest.raises(ValueError, match="output_attentions=True cannot be obeyed"):
        models[0](ids, output_attentions=True)
    if models[1].config.model_type != "gemma2":
        with (
            mindspeed_ops.patch_transformers(models[1], attention=True),
            pytest.raises(ValueError, match="output_attentions=True cannot be obeyed"),
        ):
            models[1](ids, output_attentions=True)


@pytest.mark.parametrize("name", ["head_mask", "indices"])
def test_what_would_change_the_result_is_refused(name):
    x = randn(1, 1, 2, 16, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match=f"{name} is not supported"):
        attention_forward(None, x, x, x, None, **{name: torch.zeros(1, 1, 2, 2)})


@pytest.mark.compiler
def test_a_model_compiles_to_one_graph(models):
    ours, ids = models[0], torch.randint(1, 96, (2, 9))
    if ours.config.model_type == "gpt_oss":
        pytest.skip("its eager experts read their counts")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    for mask in (None, padded(2, 9, left=False)[1]):
        assert torch.equal(*(f(ids, attention_mask=mask, use_cache=False).logits for f in (compiled, ours)))
