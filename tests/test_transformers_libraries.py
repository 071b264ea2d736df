"""A patched model in the hands of accelerate, peft and Trainer."""

import copy
import inspect

import pytest
import torch
import transformers
from families import build
from harness import DEVICE
from qwen import HALF, assert_near, counting, step, tokens

from mindspeed_ops import patch_transformers

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")


@pytest.mark.parametrize("patch_first", [True, False])
@torch.no_grad()
def test_offloading_before_or_after_the_patch(patch_first):
    model, ids = build("qwen3_next").eval(), tokens(1, 20)
    expected = model(ids, labels=ids)
    if not patch_first:
        accelerate.cpu_offload(model, torch.device(DEVICE))
    with patch_transformers(model, linear_cross_entropy=True, **HALF), counting() as kernels:
        if patch_first:
            accelerate.cpu_offload(model, torch.device(DEVICE))
        assert_near([model(ids, labels=ids).loss], [expected.loss], 1e-3)
    assert [
        kernels[name] for name in ("norm_forward", "delta_rule_chunks_forward", "linear_cross_entropy_forward")
    ] == [
        8,
        1,
        1,
    ]
    with counting() as kernels:
        assert torch.equal(model(ids, labels=ids).logits, expected.logits)
    assert not kernels


def with_lora(model, **options):
    torch.manual_seed(1)
    targets = ["q_proj", "gate_proj", "up_proj", "out_proj"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}], ids=["frozen head", "trained head"])
def test_lora_with_the_fused_loss(patch_first, options):
    model, ids = build("qwen3_next"), tokens(1, 20)
    expected, _ = step(with_lora(copy.deepcopy(model), **options), ids)
    if patch_first:
        patch = patch_transformers(model, linear_cross_entropy=True, **HALF)
    adapted = with_lora(model, **options)
    with patch if patch_first else patch_transformers(adapted, linear_cross_entropy=True, **HALF):
        got, kernels = step(adapted, ids)
    assert kernels["linear_cross_entropy_forward"] == 1
    assert_near(got, expected)
    assert not any("forward" in vars(module) for module in adapted.modules())


def test_lora_on_the_head_is_refused_and_not_skipped():
    model = peft.get_peft_model(build("llama"), peft.LoraConfig(target_modules=["lm_head"]))
    with pytest.raises(ValueError, match="no adapter"):
        patch_transformers(model, linear_cross_entropy=True)


def test_trainer_with_metrics_and_mixed_precision(tmp_path):
    model, data = build("llama"), [{"input_ids": row, "labels": row, "unused": 0} for row in tokens(4, 12).cpu()]
    signature = inspect.signature(model.forward)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, bf16=True, use_cpu=DEVICE == "cpu", eval_strategy="epoch", save_strategy="no"
    )
    with patch_transformers(model, linear_cross_entropy="train"), counting() as kernels:
        assert inspect.signature(model.forward) == signature
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, eval_dataset=data, compute_metrics=lambda p: {"n": p.predictions.size}
        )
        trainer.train()
    assert kernels["linear_cross_entropy_forward"] == 2
    # The trainer has wrapped the patched forward, and goes on with it.
    with counting() as kernels:
        assert trainer.evaluate()["eval_n"] == 4 * 12 * 64
        assert trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)(tokens(1, 3)).logits.shape == (1, 3, 64)
    assert not kernels
