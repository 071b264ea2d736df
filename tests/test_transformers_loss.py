"""patch_transformers(linear_cross_entropy=True)."""

import pytest
import torch
import transformers.models.qwen3_5.modeling_qwen3_5
from harness import DEVICE
from qwen import HALF, assert_near, build, configure, counting, step, stir, tokens
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from mindspeed_ops import patch_transformers

TAKES_A_MASK = hasattr(transformers.models.qwen3_5.modeling_qwen3_5, "slice_logits_to_keep")


def fused(model):
    return patch_transformers(model, linear_cross_entropy=True, **HALF)


@pytest.mark.parametrize(
    "options",
    [
        lambda labels: {"labels": labels.masked_fill(labels < 20, -100)},
        lambda labels: {"num_items_in_batch": 27},
        lambda labels: {"num_items_in_batch": torch.tensor(50), "shift_labels": labels},
        lambda labels: {"labels": labels.clamp(max=30), "ignore_index": 30},
        lambda labels: {"logits_to_keep": 4, "labels": labels[:, -4:]},
        pytest.param(
            lambda labels: {"logits_to_keep": labels > 20, "shift_labels": labels[labels > 20]},
            marks=pytest.mark.skipif(not TAKES_A_MASK, reason="this version takes no mask there"),
        ),
    ],
    ids=["ignored labels", "items", "shifted", "ignore_index", "last tokens", "masked tokens"],
)
def test_the_loss_is_that_of_transformers(options):
    model, ids, options = build("Qwen3_5", tie_word_embeddings=True), tokens(2, 11), options(tokens(2, 11))
    expected, _ = step(model, ids, **options)
    with fused(model):
        got, kernels = step(model, ids, **options)
    assert kernels["linear_cross_entropy_forward"] == 1
    assert_near(got[:1], expected[:1], 3e-4)
    assert_near(got, expected)


def test_logits_come_only_without_labels():
    model, ids = build("Qwen3_5"), tokens(2, 11)
    with patch_transformers(model, **HALF), counting() as kernels:
        expected = model(ids, labels=ids)
    assert "linear_cross_entropy_forward" not in kernels
    with fused(model):
        output = model(ids, None, None, None, None, ids)
        assert output.logits is None
        assert_near([output.loss, model(ids, labels=ids, return_dict=False)[0]], [expected.loss] * 2, 3e-4)
        with pytest.raises(ValueError, match="labels must have shape"):
            model(ids, labels=ids[:, 1:])
        assert model.lm_head(torch.ones(48).to(DEVICE)).shape == (64,)
        assert torch.equal(model(ids).logits, expected.logits)
        assert torch.equal(model.loss_function(expected.logits, ids, 64), expected.loss)


@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe"])
def test_a_model_with_a_vision_tower(family):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
    config = getattr(transformers, f"{family}Config")(text_config=configure(family).to_dict(), vision_config=vision)
    model, ids = stir(getattr(transformers, f"{family}ForConditionalGeneration")(config)), tokens(2, 11)
    expected = model(ids, labels=ids).loss
    packed = {"cu_seqlens": torch.tensor([0, 11, 22]).to(DEVICE), "labels": ids}
    with fused(model), counting() as kernels:
        assert_near([model(ids, labels=ids).loss, model(ids.view(1, -1), **packed).loss], [expected] * 2, 3e-4)
    assert kernels["linear_cross_entropy_forward"] == kernels["delta_rule_chunks_forward"] == 2


def test_a_head_or_a_loss_that_it_cannot_stand_in_for():
    model, ids = build("Qwen3_5"), tokens(1, 5)
    with pytest.raises(ValueError, match="needs a model with an LM head, got Qwen3_5TextModel"):
        fused(model.model)
    with fused(model):
        model.lm_head = torch.nn.Linear(48, 64).to(DEVICE)
        with pytest.raises(ValueError, match="plain Linear with no bias"):
            model(ids, labels=ids)
        assert model(ids).logits.shape == (1, 5, 64)
    with pytest.raises(ValueError, match="plain Linear with no bias"):
        fused(model)
    model.lm_head.bias, model.loss_function = None, lambda logits, **_: logits.sum()
    with pytest.raises(ValueError, match="needs transformers' own loss_function"):
        fused(model)
    assert not step(model, ids)[1]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_hook_on_the_logits_is_refused_until_it_is_removed(when):
    model, ids, seen = build("Qwen3_5"), tokens(1, 5), []
    patch = fused(model) if when == "after" else None
    with model.lm_head.register_forward_hook(lambda module, inputs, logits: seen.append(logits)):
        with pytest.raises(ValueError, match="no hook on its logits"):
            model(ids, labels=ids) if patch else fused(model)
        assert torch.equal(model(ids).logits, *seen)
    with patch or fused(model):
        assert step(model, ids)[1]["linear_cross_entropy_forward"] == 1


def test_a_head_under_tensor_parallelism_is_refused(tmp_path):
    model = build("Qwen3_5")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        parallelize_module(model, torch.distributed.init_device_mesh("cpu", (1,)), {"lm_head": ColwiseParallel()})
        with pytest.raises(ValueError, match="no tensor parallelism"):
            fused(model)
    finally:
        torch.distributed.destroy_process_group()


def test_embeddings_that_are_resized_after_the_patch():
    model, ids = build("Qwen3_5"), tokens(2, 11) + 6
    with fused(model):
        model.resize_token_embeddings(70, mean_resizing=False)
        got, kernels = step(model, ids)
    assert kernels["linear_cross_entropy_forward"] == 1
    assert_near(got, step(model, ids)[0])


def test_train_keeps_the_logits_in_evaluation():
    model, ids = build("Qwen3_5"), tokens(2, 11)
    with patch_transformers(model, linear_cross_entropy="train", **HALF):
        training, evaluation = model.train().forward(ids, labels=ids), model.eval()(ids, labels=ids)
    assert (training.logits, evaluation.logits.shape) == (None, (2, 11, 64))
    assert_near([training.loss], [evaluation.loss], 3e-4)


class Renamed(transformers.Qwen3_5ForCausalLM):
    pass


class AnswersOnly(transformers.Qwen3_5ForCausalLM):
    def forward(self, *args, labels, **kwargs):
        return super().forward(*args, labels=labels.masked_fill(labels < 30, -100), **kwargs)


@pytest.mark.parametrize("subclass", [Renamed, AnswersOnly])
def test_a_subclass(subclass):
    model, ids = stir(subclass(configure("Qwen3_5"))), tokens(2, 11)
    expected, _ = step(model, ids)
    with fused(model):
        got, kernels = step(model, ids)
    assert kernels["linear_cross_entropy_forward"] == 1
    assert_near(got, expected)


@pytest.mark.parametrize("use", [lambda output: output, lambda output: output.logits.sum()])
def test_a_subclass_that_needs_the_logits_is_told(use):
    class OwnLoss(transformers.Qwen3_5ForCausalLM):
        def forward(self, input_ids, labels):
            return use(super().forward(input_ids))

    model, ids = stir(OwnLoss(configure("Qwen3_5"))), tokens(2, 11)
    with fused(model), pytest.raises(RuntimeError, match="the forward of OwnLoss seems to use the logits itself"):
        model(ids, ids)
