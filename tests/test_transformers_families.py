"""Every row of the table of patch_transformers, held to the unpatched model."""

import copy
import functools
import inspect
import pickle
import re
import sys

import pytest
import torch
import transformers
from families import (
    CORE,
    COUNTS_ITS_TOKENS,
    FAMILIES,
    IMAGE_START,
    IMAGE_TOKEN,
    SPARSE_ATTENTION,
    build,
    mixes_sequences,
    with_scales_joined,
)
from harness import DEVICE
from processes import slowly
from qwen import (
    HALF,
    assert_near,
    counting,
    gradients,
    snapshot,
    step,
    tokens,
    with_traceable_models,
)

from mindspeed_ops import auto_patch, patch_transformers
from mindspeed_ops._core.operators import OPERATORS
from mindspeed_ops.integrations.transformers import _table

EACH_FAMILY = [family if family in CORE else slowly(family) for family in FAMILIES]


def test_each_row_has_a_model_here():
    assert set(FAMILIES) == set(_table.FAMILIES)


def assert_launches_what_it_names(patch, kernels):
    """And nothing that it does not name."""
    named = {word for note in patch.patched.values() for word in re.findall(r"\w+", note)} & set(OPERATORS)
    covered = {"loss_scale"}
    for operator in named:
        own = set(OPERATORS[operator].kernels) & set(kernels)
        assert any(kernel.endswith(("_forward", "_kernel")) for kernel in own), operator
        # The loss takes its gradients in the forward, and its backward only scales them. An indexer has none.
        only_chooses = operator in ("lightning_indexer", "compress_kv")
        assert only_chooses or any(kernel.endswith(("_backward", "_scale")) for kernel in own), operator
        covered |= own
    assert set(kernels) <= covered


def generate(model, ids, **options):
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    options |= {"max_new_tokens": 4, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, attention_mask=mask, **options)


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        *((family, True) for family in FAMILIES),
        *((family, False) if family in CORE else slowly(family, False) for family in FAMILIES),
    ],
)
def test_logits_gradients_and_generation_match_and_undo_restores(family, attention):
    model, ids = build(family).eval(), tokens(2, 70)
    expected, logits, generated = step(model, ids)[0], model(ids).logits, generate(model, ids[:, :9])
    before, keys = snapshot(model), list(model.state_dict())

    # In older versions of transformers, Gemma 3 computes its loss itself and trains only with token types, and
    # Qwen2-VL rotates in a way of its own.
    source = inspect.getsource(sys.modules[type(model).__module__])
    fuses, rotates = "self.loss_function" in inspect.getsource(type(model)), "apply_multimodal_rotary" not in source
    patch = patch_transformers(model, linear_cross_entropy=fuses, attention=attention, **HALF)
    got, kernels = step(model.train(fuses), ids)
    assert_launches_what_it_names(patch, kernels)
    pairs = {name: count for name, count in FAMILIES[family][1].items() if rotates or name != "rotary"}
    if attention and family not in SPARSE_ATTENTION:
        pairs = pairs | {"flash_attn": 2 - pairs.get("causal_conv1d", 0)}
    if family == "qwen3_next" or any(name.endswith(".q_conv1d") for name in patch.patched):
        pairs = pairs | {"causal_conv1d": 3}
    wanted = {f"{name}_{way}": count for name, count in pairs.items() for way in ("forward", "backward")}
    if COUNTS_ITS_TOKENS:
        wanted |= SPARSE_ATTENTION.get(family, {})
    if family == "deepseek_v4":
        # Its indexer only chooses, so its norm gets no gradient.
        wanted["norm_backward"] -= 1
    assert kernels == wanted | ({"linear_cross_entropy_forward": 1, "loss_scale": 2} if fuses else {})
    model.eval()
    assert_near(with_scales_joined([*got, model(ids).logits]), with_scales_joined([*expected, logits]))
    with counting() as kernels:
        # Rounding could tip a choice between two tokens, so this follows the first run's.
        output = generate(
            model,
            ids[:, :9],
            prefix_allowed_tokens_fn=lambda row, own: generated.sequences[row, None, len(own)].tolist(),
        )
    assert all(kernels[f"{name}_forward"] > 3 * pairs[name] for name in {"norm", "rotary"} & set(pairs))
    assert_near(output.logits, generated.logits)
    assert list(model.state_dict()) == keys

    patch.undo()
    patch.undo()
    assert snapshot(model) == before
    assert not step(model, ids)[1]


@pytest.mark.parametrize("attention", [False, True], ids=["their attention", "our attention"])
@pytest.mark.parametrize("family", EACH_FAMILY)
@torch.no_grad()
def test_a_packed_batch_is_kept_apart_or_refused(family, attention):
    model, ids = build(family).eval(), tokens(1, 24)
    expected = torch.cat([model(part).logits for part in ids.split([9, 1, 14], dim=1)], dim=1)
    numbers = torch.tensor([[1] * 9 + [2] + [3] * 14]).to(DEVICE)
    ways = [
        {"cu_seqlens": torch.tensor([0, 9, 10, 24]).to(DEVICE)},
        {"position_ids": torch.tensor([[*range(9), 0, *range(14)]]).to(DEVICE), "attention_mask": numbers.sign()},
        {"attention_mask": numbers},
    ]
    with patch_transformers(model, attention=attention, **HALF) as patch:
        assert ("packed batches" not in patch.patched.values()) == mixes_sequences(family, attention)
        if mixes_sequences(family, attention):
            for packed in ways:
                with pytest.raises(ValueError, match="would mix packed sequences"):
                    model(ids, **packed)
        else:
            assert_near([model(ids, **packed).logits for packed in ways], [expected] * 3)


@pytest.mark.parametrize("family", EACH_FAMILY)
@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
def test_sixteen_bit_types_come_out_as_unpatched(family, autocast):
    model, ids = build(family).to(torch.float32 if autocast else torch.bfloat16), tokens(1, 20)

    @torch.autocast(DEVICE, torch.bfloat16, enabled=autocast)
    def results():
        output = model(ids, use_cache=False, output_hidden_states=True)
        return [output.logits, *output.hidden_states]

    expected = results()
    with patch_transformers(model):
        assert_near(results(), expected, 0.1)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_our_attention_with_a_static_cache_leaves_the_config_alone(family):
    model, ids = build(family).eval(), tokens(2, 9)
    expected = generate(model, ids, cache_implementation="static")
    with patch_transformers(model, attention=True, **HALF), counting() as kernels:
        got = generate(model, ids, cache_implementation="static")
        assert model.config._attn_implementation == "sdpa"
    assert sum(count for name, count in kernels.items() if name.startswith("flash_attn")) == 8
    assert_near(got.logits, expected.logits)


def test_the_handle_tells_what_was_patched_and_what_was_left():
    model = build("llama", hidden_act="gelu")
    model.model.layers[1].input_layernorm = torch.nn.RMSNorm(48)
    with patch_transformers(model) as patch:
        assert [" ".join(line.split()) for line in str(patch).splitlines()] == [
            "Patched:",
            "1 LlamaModel packed batches",
            "2 LlamaAttention apply_rotary",
            "4 LlamaRMSNorm rms_norm",
            "Left as it was:",
            "1 LlamaForCausalLM its LM head and loss are fused with linear_cross_entropy=True",
            "2 LlamaMLP its maths differs from swiglu",
            "1 RMSNorm it is not in the table",
        ]
        assert patch.patched["model.norm"] == "rms_norm"
        assert "model.layers.0.mlp" in patch.left


def override(model, monkeypatch):
    norm = model.model.norm
    norm.__class__ = type("Doubled", (type(norm),), {"forward": lambda self, x: 2 * x})
    return "model.norm", "it overrides the forward of Qwen3MoeRMSNorm"


def wrap(model, monkeypatch):
    router = model.model.layers[1].mlp.gate
    theirs = router.forward
    router.forward = lambda hidden: theirs(-hidden)
    return "model.layers.1.mlp.gate", f"{__name__} has replaced its forward"


def recentre(model, monkeypatch):
    norm = type(model.model.norm)
    monkeypatch.setattr(norm, "forward", lambda self, x, theirs=norm.forward: theirs(self, x) + x)
    return "model.norm", f"{__name__} has replaced its forward"


def turn_back(model, monkeypatch):
    file = sys.modules[type(model).__module__]
    monkeypatch.setattr(file, "rotate_half", lambda x, theirs=file.rotate_half: -theirs(x))
    return "model.layers.0.self_attn", "its rotary embedding differs from apply_rotary"


def activate_otherwise(model, monkeypatch):
    model.model.layers[1].mlp.experts.act_fn = torch.nn.GELU()
    return "model.layers.1.mlp.experts", "its activation differs from clipped_swiglu"


def replace_the_rotary_embedding(model, monkeypatch):
    monkeypatch.setattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb", lambda q, k, *_: (q, k))
    return "model.layers.0.self_attn", f"{__name__} has replaced apply_rotary_pos_emb"


def replace_the_experts(model, monkeypatch):
    experts = type(model.model.layers[1].mlp.experts)
    monkeypatch.setattr(experts, "forward", functools.wraps(experts.forward)(lambda self, hidden, *_: -hidden))
    return "model.layers.1.mlp.experts", f"{__name__} has replaced its forward"


def hook_the_activation(model, monkeypatch):
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, inputs, output: -output)
    return "model.layers.0.mlp", "its act_fn has a hook, or another forward"


CHANGES = [override, wrap, recentre, turn_back, activate_otherwise]
CHANGES += [replace_the_rotary_embedding, replace_the_experts, hook_the_activation]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_what_others_change_before_or_after_the_patch_is_obeyed_and_named(change, when, monkeypatch):
    model, ids = build("qwen3_moe"), tokens(1, 20)
    unchanged = model(ids).logits
    if when == "after":
        patch = patch_transformers(model, **HALF)
        model(ids)
    name, reason = change(model, monkeypatch)
    with patch if when == "after" else patch_transformers(model, **HALF) as patch:
        got = model(ids).logits
        assert patch.left[name] == reason
    expected = model(ids).logits
    assert not torch.allclose(expected, unchanged, atol=0.03)
    assert_near([got], [expected])


def test_a_family_that_is_not_in_the_table_is_refused():
    config = transformers.HeliumConfig(**FAMILIES["qwen3"][0])
    with pytest.raises(ValueError, match=r"a family that it knows \(llama, mistral, .*\), got HeliumForCausalLM"):
        patch_transformers(transformers.HeliumForCausalLM(config))


def test_a_family_that_only_borrows_a_class_is_refused():
    model = transformers.HeliumForCausalLM(transformers.HeliumConfig(**FAMILIES["qwen3"][0]))
    model.model.layers[0].mlp = build("qwen2").model.layers[0].mlp
    with pytest.raises(ValueError, match="a family that it knows"):
        patch_transformers(model)


def test_the_exact_gelu_is_not_taken_for_the_tanh_form():
    with patch_transformers(build("gemma2", hidden_activation="gelu")) as patch:
        assert patch.left["model.layers.0.mlp"] == "its maths differs from geglu"


def test_dropout_after_the_mlp_stays():
    mlp, x = build("seed_oss", residual_dropout=0.5).model.layers[0].mlp, torch.ones(99, 48).to(DEVICE)
    with patch_transformers(mlp) as patch:
        assert patch.patched == {"": "swiglu"}
        assert 0.4 < (mlp(x) == 0).float().mean() < 0.6 and mlp.eval()(x).all()


@pytest.mark.parametrize("family", ["granite", "gemma2"])
def test_logits_that_are_scaled_or_capped_are_not_returned_either(family):
    model, ids = build(family), tokens(2, 9)
    expected = model(ids, labels=ids).loss
    with patch_transformers(model, linear_cross_entropy=True, **HALF):
        output, (loss,) = (model(ids, labels=ids, use_cache=False, return_dict=each) for each in (True, False))
    assert output.logits is None and list(output) == ["loss"]
    assert_near([output.loss, loss], [expected] * 2, 1e-3)
    model.__class__ = type("Own", (type(model),), {"forward": lambda self, **_: None})
    with pytest.raises(ValueError, match="own forward, since it scales or caps"):
        patch_transformers(model, linear_cross_entropy=True)


@torch.no_grad()
def test_gemma_as_an_encoder_sees_both_ways_and_refuses_packing():
    model, ids = build("gemma3_text", use_bidirectional_attention=True, sliding_window=64), tokens(1, 9)
    expected = model(ids).logits
    with auto_patch(), torch.autocast(DEVICE, torch.float16):
        assert_near([model(ids).logits.float()], [expected])
    with patch_transformers(model), pytest.raises(ValueError, match="would mix packed sequences"):
        model(ids, cu_seqlens=torch.tensor([0, 4, 9]).to(DEVICE))


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3", "llava"])
@torch.no_grad()
def test_an_image_and_its_text_under_auto_patch(family):
    model, ids = build(family).eval(), tokens(1, 14).clamp(max=60)
    ids[0, 2], ids[0, 3:7] = IMAGE_START, IMAGE_TOKEN
    image = {"pixel_values": torch.randn(1, 3, 4, 4)}
    if family.startswith("qwen"):
        image = {"pixel_values": torch.randn(16, 12), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    kinds = {"token_type_ids", "mm_token_type_ids"} & set(inspect.signature(model.forward).parameters)
    image |= dict.fromkeys(kinds, (ids == IMAGE_TOKEN).long()) | {"attention_mask": torch.ones_like(ids)}
    image = {name: value.to(DEVICE) for name, value in image.items()}
    expected = model(ids, **image).logits
    with auto_patch(), torch.autocast(DEVICE, torch.float16), counting() as kernels:
        assert_near([model(ids, **image).logits.float()], [expected])
    # The tokens of Gemma's images see each other, which takes a 4-D mask.
    assert kernels["flash_attn_forward"] == (0 if family == "gemma3" else 2) and kernels["norm_forward"] >= 5


@torch.no_grad()
def test_gemma_3_takes_our_attention_for_text_and_refuses_to_mix_sequences_beside_images():
    model, ids = build("gemma3").eval(), tokens(1, 9).clamp(max=60)
    numbers = torch.tensor([[1] * 4 + [2] * 5]).to(DEVICE)
    expected = torch.cat([model(part).logits for part in ids.split([4, 5], dim=1)], dim=1)
    with patch_transformers(model, attention=True, **HALF):
        assert_near([model(ids, attention_mask=numbers, token_type_ids=0 * numbers).logits], [expected])
        with pytest.raises(ValueError, match="beside images, Gemma 3 would mix"):
            model(ids, attention_mask=numbers, token_type_ids=numbers - 1)


def test_patching_needs_no_weights_and_draws_no_random_numbers():
    config, state = build("qwen3_next").config, torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"):
        patch = patch_transformers(transformers.Qwen3NextForCausalLM(config), linear_cross_entropy=True)
    patch.undo()
    assert not patch.left
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("family", EACH_FAMILY)
def test_a_copy_with_gradient_checkpointing_runs_each_layer_twice(family):
    model, ids = build(family).train(), tokens(1, 20)
    with patch_transformers(model, attention=True, **HALF):
        expected, once = step(model, ids)
        twin = copy.deepcopy(model)
    twin.gradient_checkpointing_enable({"use_reentrant": False})
    with counting() as kernels:
        got = gradients(twin, twin(input_ids=ids, labels=ids).loss)
    assert kernels["swiglu_forward"] == 2 * once["swiglu_forward"]
    assert_near(got, expected[1:], 1e-5)


@pytest.mark.parametrize("family", EACH_FAMILY)
@torch.no_grad()
def test_a_pickle_and_an_offloaded_model_run_the_same_kernels(family):
    accelerate = pytest.importorskip("accelerate")
    model, ids = build(family).eval(), tokens(1, 20)
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), torch.device(DEVICE))

    def results(model):
        with counting() as kernels:
            logits = model(ids, use_cache=False).logits
        return logits, kernels

    with patch_transformers(model, **HALF):
        pickled = pickle.dumps(model)
        expected, wanted = results(model)
    with patch_transformers(offloaded, **HALF):
        for logits, kernels in map(results, (pickle.loads(pickled), offloaded)):
            assert kernels == wanted
            assert torch.equal(logits, expected)


@pytest.mark.slow
@pytest.mark.compiler
@with_traceable_models
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "kimi_linear", *SPARSE_ATTENTION])
def test_a_training_step_compiles_to_one_graph(family):
    model, ids = build(family).train(), tokens(2, 20)
    with patch_transformers(model, linear_cross_entropy=True, attention=True, **HALF):
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        losses = [run(input_ids=ids, labels=ids, use_cache=False).loss for run in (compiled, model)]
        assert_near(*(with_scales_joined([loss, *gradients(model, loss)]) for loss in losses), 1e-3)
