"""The gated DeltaNet layers of a patched model: the delta rule, packed batches and decoding."""

import inspect
import itertools

import pytest
import torch
import transformers
from harness import DEVICE, randn, rms
from qwen import (
    CACHE,
    FAMILIES,
    HALF,
    MOE_FAMILIES,
    PREFILLS_IN_PARTS,
    SPARSE,
    assert_near,
    build,
    counting,
    for_each_value_head,
    gradients,
    tokens,
    with_general_caches,
)
from transformers.models.qwen3_next import modeling_qwen3_next

from mindspeed_ops import chunk_gated_delta_rule, patch_transformers

# Unwrapped, so that no installed kernel package stands in for it.
their_rule = inspect.unwrap(modeling_qwen3_next.torch_chunk_gated_delta_rule)


@pytest.mark.parametrize(
    ("offsets", "key_dim", "value_dim", "dtype"),
    [
        ([0, 200], 128, 128, torch.bfloat16),
        ([0, 1, 66, 130, 133, 300], 128, 128, torch.bfloat16),
        ([0, 75, 140], 40, 72, torch.float16),
    ],
)
def test_the_delta_rule_and_its_six_gradients_match_the_fallback(offsets, key_dim, value_dim, dtype):
    length, count = offsets[-1], len(offsets) - 1
    packed = randn(1, length, 4 * key_dim + 4 * value_dim, dtype=dtype)
    others = [-torch.rand(1, length, 4) / 4, randn(1, length, 4, dtype=dtype).sigmoid()]
    others.append(randn(count, 4, key_dim, value_dim) / 4)
    upstream = [randn(1, length, 4, value_dim, dtype=dtype), randn(count, 4, key_dim, value_dim) / 8]

    def inputs(packed, others):
        q, k, v = packed.split([2 * key_dim, 2 * key_dim, 4 * value_dim], dim=-1)
        heads = [q.unflatten(2, (2, -1)), k.unflatten(2, (2, -1)), v.unflatten(2, (4, -1))]
        return [x.detach().requires_grad_() for x in (*heads, *others)]

    ours = inputs(packed.to(DEVICE), [x.to(DEVICE) for x in others])
    with counting() as kernels:
        outputs = chunk_gated_delta_rule(*ours[:5], None, ours[5], True, True, torch.tensor(offsets).to(DEVICE))
        got = [*outputs, *torch.autograd.grad(outputs, ours, [x.to(DEVICE) for x in upstream])]
    assert (kernels["delta_rule_chunks_forward"], kernels["delta_rule_chunks_backward"]) == (1, 1)

    theirs = inputs(packed.float(), [x.float() for x in others])
    parts = [
        their_rule(*for_each_value_head(*(x[:, begin:end] for x in theirs[:5])), 64, theirs[5][index, None], True, True)
        for index, (begin, end) in enumerate(itertools.pairwise(offsets))
    ]
    outputs = [torch.cat([o for o, _ in parts], dim=1), torch.cat([state for _, state in parts])]
    expected = [*outputs, *torch.autograd.grad(outputs, theirs, [x.float() for x in upstream])]

    limits = {"o": 1e-2, "state": 1e-2, "dq": 1e-2, "dk": 1e-2, "dv": 1e-2, "dg": 2e-2, "dbeta": 2e-2, "dstate": 1e-2}
    for (name, limit), first, second in zip(limits.items(), got, expected, strict=True):
        error = first.cpu().float() - second
        assert rms(error) < limit * rms(second), name
        assert error.abs().max() < 2 * limit * second.abs().max(), name


def packing(keyword, lengths, rows):
    lengths = torch.tensor(lengths)
    if keyword == "seq_idx":
        return {keyword: torch.arange(len(lengths)).repeat_interleave(lengths).view(rows, -1).int().to(DEVICE)}
    return {keyword: torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().to(DEVICE)}


@pytest.mark.parametrize(
    ("family", "keyword", "rows"),
    [
        ("Qwen3Next", "cu_seqlens", 1),
        ("Qwen3Next", "seq_idx", 2),
        ("Qwen3_5", "cu_seq_lens_q", 1),
        ("Qwen3_5", "cu_seqlens", 2),
        ("Qwen3_5Moe", "seq_idx", 1),
    ],
)
def test_a_packed_batch_equals_its_sequences_one_at_a_time(family, keyword, rows):
    model, lengths = build(family), [2, 1, 67, 1, 39, 30]
    ids, upstream = tokens(1, 140), torch.randn(1, 140, 64).to(DEVICE)

    def results(logits):
        return [logits, *gradients(model, (logits * upstream).mean())]

    expected = results(torch.cat([model(part).logits for part in ids.split(lengths, dim=1)], dim=1))
    with patch_transformers(model, **HALF), counting() as kernels:
        output = model(ids.view(rows, -1), max_length_q=67, stray="keyword", **packing(keyword, lengths, rows))
        got = results(output.logits.view(1, 140, 64))
    assert (kernels["delta_rule_chunks_backward"], kernels["causal_conv1d_backward"]) == (
        1,
        3 if family == "Qwen3Next" else 1,
    )
    assert_near(got, expected)


def test_a_batch_from_the_flattening_collator():
    model, samples = build("Qwen3_5"), [tokens(length) for length in (5, 9, 3)]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = transformers.BatchEncoding(collator([{"input_ids": ids.tolist()} for ids in samples]))
    expected = torch.cat([model(ids[None]).logits for ids in samples], dim=1)
    with patch_transformers(model, **HALF):
        assert_near([model(**batch.to(DEVICE)).logits], [expected])


@pytest.mark.parametrize("keyword", ["cu_seqlens", "cu_seq_lens_q", "seq_idx"])
def test_a_layer_by_itself_takes_a_packed_batch(keyword):
    layer, hidden = build().model.layers[0].linear_attn, torch.randn(1, 10, 48).to(DEVICE)
    expected = torch.cat([layer(part) for part in hidden.split([2, 5, 3], dim=1)], dim=1)
    with patch_transformers(layer, **HALF):
        assert_near([layer(hidden, **packing(keyword, [2, 5, 3], 1))], [expected])


def test_packing_that_would_mix_sequences_is_refused():
    model, ids, packed = build(), tokens(1, 10), packing("seq_idx", [4, 6], 1)
    with patch_transformers(model, **HALF):
        for cached in ({"use_cache": True}, {CACHE: model(ids)[CACHE]}):
            with pytest.raises(ValueError, match="seq_idx packs several: pass use_cache=False"):
                model(ids, **cached, **packed)
        with pytest.raises(ValueError, match="attention_mask has zeros within one of them"):
            model(ids, (torch.arange(10) != 7).long()[None].to(DEVICE), **packed)
        with pytest.raises(ValueError, match=r"seq_idx must have shape \[1, 9\], got \[1, 10\]"):
            model(ids[:, 1:], **packed)
        with pytest.raises(TypeError, match="cu_seqlens must be a tensor, got list"):
            model(ids, cu_seqlens=[0, 10])
        for offsets in ([0, 4, 9], [0, 4, 11], [0, 7, 4, 10]):
            with pytest.raises(ValueError, match="cu_seqlens must"):
                model(ids, cu_seqlens=torch.tensor(offsets))


def in_parts(model, ids, lengths):
    cache, parts = None, []
    for part in ids.split(lengths, dim=1):
        output = model(input_ids=part, use_cache=True, **{CACHE: cache})
        cache = output[CACHE]
        parts.append(output.logits)
    return torch.cat(parts, dim=1)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_prefill_in_chunks_and_then_decoding_match_one_long_prefill(family):
    model, ids, prefills = build(family).eval(), tokens(2, 80), [2, 67, 5] if PREFILLS_IN_PARTS else [74]
    unpatched = model(ids).logits
    with patch_transformers(model, **HALF):
        whole = model(ids).logits
        with counting() as kernels:
            got = in_parts(model, ids, [*prefills, *[1] * 6])
    assert kernels["delta_rule_chunks_forward"] == kernels["causal_conv1d_forward"] == len(prefills)
    assert kernels["fused_recurrent_gated_delta_rule_kernel"] == kernels["causal_conv1d_update_kernel"] == 6
    for expected in (whole, unpatched):
        assert_near(got.unbind(1), expected.unbind(1))


def test_gradients_flow_through_cached_steps():
    model, ids = build(), tokens(2, 9)
    whole = model(ids).logits
    with patch_transformers(model, **HALF), counting() as kernels:
        parts = in_parts(model, ids, [4, 3, 1, 1] if PREFILLS_IN_PARTS else [6, 1, 1, 1])
        got = gradients(model, parts[:, -1].square().mean())
    assert kernels["delta_rule_chunks_backward"] == kernels["causal_conv1d_backward"] == 4
    assert_near([parts, *got], [whole, *gradients(model, whole[:, -1].square().mean())])


def generate(model, ids, **options):
    return model.generate(
        ids, max_new_tokens=6, pad_token_id=0, output_logits=True, return_dict_in_generate=True, **options
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_with_a_left_padded_batch(family):
    model, ids, padding = build(family, **SPARSE).eval(), tokens(3, 9), [0, 8, 3]
    mask = (torch.arange(9) >= torch.tensor(padding)[:, None]).long().to(DEVICE)
    with patch_transformers(model, **HALF), counting() as kernels:
        output = generate(model, ids, attention_mask=mask)
    assert kernels["fused_recurrent_gated_delta_rule_kernel"] == kernels["causal_conv1d_update_kernel"] == 5
    assert kernels["moe_w13_kernel"] == kernels["moe_w2_reduce_kernel"] == 10 * (family in MOE_FAMILIES)
    for row, start in enumerate(padding):
        alone = model(output.sequences[row, None, start:-1]).logits[0, -6:]
        assert_near([logits[row] for logits in output.logits], alone)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        *(
            pytest.param(options, marks=with_general_caches)
            for options in ({"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3})
        ),
    ],
    ids=["beams", "static cache", "rolled-back guesses"],
)
def test_other_ways_to_generate(options):
    model, ids = build().eval(), tokens(1, 4).repeat(1, 3)
    if "prompt_lookup_num_tokens" in options and getattr(model, "_is_stateful", False):
        pytest.skip("this version cannot roll a DeltaNet back")
    expected = generate(model, ids, **options)
    with patch_transformers(model, **HALF), counting() as kernels:
        got = generate(model, ids, **options)
    assert kernels["fused_recurrent_gated_delta_rule_kernel"] >= 3
    assert torch.equal(got.sequences, expected.sequences)
    assert_near(got.logits, expected.logits)


@torch.no_grad()
def test_a_cache_filled_under_autocast_serves_steps_outside_it():
    model, ids = build().eval(), tokens(2, 9)
    expected = model(ids).logits[:, -1:]
    with patch_transformers(model):
        with torch.autocast(DEVICE, torch.float16):
            cache = model(ids[:, :-1])[CACHE]
        assert_near([model(ids[:, -1:], **{CACHE: cache}).logits], [expected])


@with_general_caches
@pytest.mark.compiler
@torch.no_grad()
def test_a_decoding_step_compiles_to_one_graph():
    model, ids = build().eval(), tokens(2, 9)
    expected = model(ids).logits
    with patch_transformers(model, **HALF):
        cache = transformers.StaticCache(model.config, max_cache_len=9)
        model(ids[:, :7], **{CACHE: cache})
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        for index in (7, 8):
            assert_near([compiled(ids[:, index, None], **{CACHE: cache}).logits[:, 0]], [expected[:, index]])
