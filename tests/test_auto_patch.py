"""`auto_patch()`: models are patched at their call, nothing is refused, and others' patches are obeyed."""

import copy
import functools
import pickle
import re
import sys
import types

import pytest
import torch
import transformers
from families import LLAMA as LLAMA_KERNELS
from families import build
from harness import DEVICE
from qwen import assert_near, counting, step, tokens, with_traceable_models
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mindspeed_ops import auto_patch, patch_transformers

LLAMA = {f"{name}_forward": count for name, count in LLAMA_KERNELS.items()}
ATTENTION, LOGITS_LOSS, HEAD_LOSS = "flash_attn_forward", "cross_entropy_forward", "linear_cross_entropy_forward"


def half_step(model, ids, **options):
    with torch.autocast(DEVICE, torch.float16):
        results, kernels = step(model, ids, **options)
    return results, {name: count for name, count in kernels.items() if name.endswith("_forward")}


@pytest.fixture
def handle():
    with auto_patch() as handle:
        yield handle


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "qwen3_5_moe"])
def test_a_model_that_was_loaded_earlier_trains_alike_and_is_restored(family):
    model, ids = build(family), tokens(2, 21)
    expected, _ = step(model, ids)
    with auto_patch() as handle:
        got, kernels = half_step(model, ids)
    assert_near(got, expected, 2e-2)
    assert kernels[ATTENTION] >= 1 and kernels[LOGITS_LOSS] == 1 and kernels["norm_forward"] >= 5
    assert str(handle).startswith(f"mindspeed_ops: summary\nModel {family}\n  Patched:")
    assert re.search(r"\d+ rms_norm.* norm_backward\n", str(handle))
    assert not step(model, ids)[1] and not step(build(family), ids)[1]
    assert not any("forward" in vars(module) and "Swap" in repr(module.forward) for module in model.modules())


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.resize_token_embeddings(80) and model,
        functools.partial(with_lora, target_modules=["q_proj", "lm_head"]),
        lambda model: model.gradient_checkpointing_enable() or model,
    ],
    ids=["a copy", "a pickle", "resized", "lora", "checkpointing"],
)
@pytest.mark.parametrize("was_called", [False, True])
def test_what_a_trainer_does_after_loading(handle, change, was_called):
    model, ids = build("llama"), tokens(1, 9)
    if was_called:
        half_step(model, ids)
    model = change(model).train()
    kernels = half_step(model, ids)[1]
    assert kernels[LOGITS_LOSS] == 1
    assert all(kernels[name] >= count for name, count in (LLAMA | {ATTENTION: 2}).items())
    assert str(handle).count("\nModel ") == 1


def test_a_call_of_the_stack_alone_patches_its_owner(handle):
    model = build("llama")
    with counting() as kernels:
        model.model(tokens(1, 9))
    assert kernels["norm_forward"] == 5
    assert "1 LlamaForCausalLM" in str(handle) and str(handle).count("\nModel ") == 1


def test_float32_is_not_rounded_and_runs_no_reference():
    model, ids = build("llama"), tokens(2, 9)
    expected, _ = step(model, ids)
    with auto_patch() as handle:
        got, kernels = step(model, ids)
    assert_near(got, expected, 1e-5)
    assert ATTENTION not in kernels and kernels["norm_forward"] == 5
    assert "attention stays transformers' own: the call has torch.float32" in str(handle)


@pytest.mark.parametrize(("part", "kernel"), [("attention", ATTENTION), ("loss", LOGITS_LOSS)])
def test_a_part_can_be_left(part, kernel):
    model, ids = build("llama"), tokens(1, 9)
    with auto_patch(leave=[part]) as handle:
        kernels = half_step(model, ids)[1]
    assert kernels == {
        name: count for name, count in (LLAMA | {ATTENTION: 2, LOGITS_LOSS: 1}).items() if name != kernel
    }
    assert "to be left" in str(handle)
    with pytest.raises(ValueError, match="each part to leave"):
        auto_patch(leave=["norms"])


def test_an_unknown_family_trains_unpatched_and_is_named_once(handle, capsys):
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2)
    for _ in range(2):
        assert not step(transformers.GPT2LMHeadModel(config).to(DEVICE), tokens(1, 9))[1]
    assert len(re.findall(r"gpt2.*unpatched", capsys.readouterr().err)) == 1
    assert "Model gpt2, unpatched" in str(handle)


def test_a_model_that_the_user_patches_stays_as_it_is(handle):
    model, ids = build("llama"), tokens(1, 9)
    for _ in range(2):
        with patch_transformers(model):
            assert half_step(model, ids)[1] == LLAMA
        assert ATTENTION in half_step(model, ids)[1]


def four_dimensions(ids):
    return {"attention_mask": torch.ones(9, 9, dtype=torch.bool, device=DEVICE).tril().expand(1, 1, 9, 9)}


def packed(ids):
    return {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]], device=DEVICE)}


@pytest.mark.parametrize(
    ("settings", "options", "reason"),
    [
        ({"attention_dropout": 1e-9}, lambda _: {}, "no dropout"),
        ({}, lambda _: {"output_attentions": True}, "asks for its weights"),
        ({}, four_dimensions, "no 4-D mask"),
        ({}, lambda ids: packed(ids) | {"use_cache": True}, "a cache holds one sequence"),
    ],
)
def test_what_patch_transformers_refuses_runs_as_it_did(settings, options, reason):
    model, ids = build("llama", **settings), tokens(1, 9)
    expected, _ = step(model, ids, **options(ids))
    with auto_patch() as handle:
        got, kernels = half_step(model, ids, **options(ids))
    assert_near(got, expected, 2e-2)
    assert not any("flash_attn" in name for name in kernels) and kernels["norm_forward"] >= 5
    assert reason in str(handle)


def test_beside_linear_attention_that_is_left_a_packed_call_stays_as_it_is():
    """In float32, since the delta rule of older versions of transformers overflows float16."""
    model, ids = build("qwen3_5", hidden_act="gelu"), tokens(1, 9)
    expected, _ = step(model, ids, **packed(ids))
    with auto_patch() as handle:
        got, kernels = step(model, ids, **packed(ids))
    assert_near(got, expected, 1e-4)
    assert kernels["norm_forward"] == 8
    assert "hidden_act" in str(handle) and "a layer that mixes tokens is not ours" in str(handle)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
@pytest.mark.parametrize("is_half", [False, True])
def test_packed_sequences_stay_apart(family, is_half, monkeypatch):
    model, ids = build(family), tokens(1, 9)
    expected = torch.cat([model(part, use_cache=False).logits for part in ids.split([4, 5], 1)], 1)
    # In float32 the delta rule runs its reference.
    monkeypatch.setenv("MINDSPEED_OPS_STRICT", str(int(is_half or family == "llama")))
    with auto_patch(), torch.autocast(DEVICE, torch.float16, enabled=is_half), counting() as kernels:
        got = model(ids, **packed(ids)).logits
    assert_near([got.float()], [expected])
    assert ("flash_attn_varlen_forward" in kernels) == is_half


def test_attention_that_others_wrap_for_one_step_is_theirs_in_its_recomputation_too(handle, monkeypatch):
    model, ids, calls = build("llama"), tokens(1, 9), []
    model.gradient_checkpointing_enable()
    theirs = ALL_ATTENTION_FUNCTIONS["sdpa"]
    assert half_step(model, ids)[1][ATTENTION] == 4
    with monkeypatch.context() as changes:
        ulysses = functools.wraps(theirs)(lambda *args, **kwargs: calls.append(1) or theirs(*args, **kwargs))
        changes.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", ulysses)
        assert ATTENTION not in half_step(model, ids)[1]
    assert len(calls) == 4
    assert half_step(model, ids)[1][ATTENTION] == 4
    assert f"{__name__} has replaced the attention function 'sdpa'" in str(handle)


def test_one_foreign_layer_of_attention_leaves_all_with_their_own_masks():
    model, ids = build("llama"), tokens(2, 9)
    mask = torch.tensor([[0, 0] + [1] * 7, [1] * 9], device=DEVICE)
    options = {"attention_mask": mask, "labels": ids.masked_fill(mask.cumsum(1) < 2, -100)}
    expected, _ = step(model, ids, **options)
    layer = model.model.layers[1].self_attn

    def foreign(self, *args, attention_mask, **kwargs):
        assert type(attention_mask) is torch.Tensor
        return type(self).forward(self, *args, attention_mask=attention_mask, **kwargs)

    with auto_patch() as handle:
        assert "flash_attn_varlen_forward" in half_step(model, ids, **options)[1]
        layer.forward = types.MethodType(foreign, layer)
        got, kernels = half_step(model, ids, **options)
        assert f"its attention stays: in a LlamaAttention, {__name__} has replaced its forward" in str(handle)
        del layer.forward
        assert "flash_attn_varlen_forward" in half_step(model, ids, **options)[1]
    assert_near(got, expected)
    assert kernels == LLAMA | {"rotary_forward": 2, LOGITS_LOSS: 1}


def test_others_norms_rotary_and_loss_are_obeyed(handle, monkeypatch):
    model, ids = build("llama"), tokens(1, 9)
    half_step(model, ids)
    file = sys.modules[type(model).__module__]
    rotate, norm = file.apply_rotary_pos_emb, file.LlamaRMSNorm.forward
    monkeypatch.setattr(file, "apply_rotary_pos_emb", lambda *args: rotate(*args))
    monkeypatch.setattr(file.LlamaRMSNorm, "forward", lambda self, x: norm(self, x))
    model.loss_function = lambda logits, **_: logits.float().square().mean()
    results, kernels = half_step(model, ids)
    assert kernels == {name: count for name, count in LLAMA.items() if "swiglu" in name} | {ATTENTION: 2}
    assert_near(results[:1], [model(ids).logits.square().mean()])


class Wrapper(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, labels):
        output = self.model(input_ids, labels=labels)
        return {"loss": output.loss + 0 * output.logits.float().mean()}


@pytest.mark.parametrize(
    ("prepare", "options", "kernel"),
    [
        (lambda model: model, {}, HEAD_LOSS),
        (functools.partial(with_lora, target_modules=["q_proj"]), {}, HEAD_LOSS),
        (functools.partial(with_lora, target_modules=["lm_head"]), {}, LOGITS_LOSS),
        (lambda model: model, {"return_outputs": True}, LOGITS_LOSS),
        (Wrapper, {}, LOGITS_LOSS),
        (
            lambda model: model.register_forward_hook(lambda *hooked: hooked[2].logits.shape and None) and model,
            {},
            LOGITS_LOSS,
        ),
    ],
    ids=["plain", "lora", "lora on the head", "outputs", "a wrapper", "a hook"],
)
def test_the_logits_are_spared_only_where_nobody_can_see_them(prepare, options, kernel, tmp_path):
    pytest.importorskip("accelerate")
    model, ids = prepare(build("llama")), tokens(2, 9)
    expected = model(input_ids=ids, labels=ids)["loss"]
    with auto_patch():
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=DEVICE == "cpu"))
        with torch.autocast(DEVICE, torch.float16), counting() as kernels:
            got = trainer.compute_loss(model=model, inputs={"input_ids": ids, "labels": ids}, **options)
    assert_near([got[0] if options else got], [expected], 1e-3)
    assert {HEAD_LOSS, LOGITS_LOSS} & set(kernels) == {kernel}


def test_accelerate_can_take_its_mixed_precision_off_again(handle):
    utils = pytest.importorskip("accelerate.utils")
    model, ids = build("llama"), tokens(1, 9)
    model._original_forward = model.forward
    mixed = utils.convert_outputs_to_fp32(torch.autocast(DEVICE, torch.float16)(model.forward.__func__))
    model.forward = types.MethodType(mixed, model)
    assert step(model, ids)[1][ATTENTION] == 2
    kernels = step(utils.extract_model_from_parallel(model, keep_fp32_wrapper=False), ids)[1]
    assert ATTENTION not in kernels and kernels[LOGITS_LOSS] == 1


def test_generation_gives_the_same_logits():
    model, ids = build("llama").half().eval(), tokens(2, 5)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with auto_patch(), counting() as kernels:
        got = model.generate(ids, **options)
    assert_near([torch.stack(got.logits, 1)], [model(got.sequences[:, :-1]).logits[:, -3:].float()])
    assert kernels[ATTENTION] == 6


@with_traceable_models
@pytest.mark.compiler
def test_the_first_call_may_be_compiled(handle):
    model, ids, graphs = build("llama").half(), tokens(1, 9), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_near([compiled(ids, labels=ids, use_cache=False).loss], [model(ids, labels=ids).loss], 1e-3)
    assert all(kernel in graphs[0] for kernel in (*LLAMA, "flash_attn", LOGITS_LOSS))
