"""The families with Kimi delta attention or hyper-connections."""

import copy

import pytest
import torch
from families import build, with_scales_joined
from harness import DEVICE
from qwen import CACHE, HALF, assert_near, counting, step, tokens

from mindspeed_ops import patch_transformers


@pytest.mark.parametrize("family", ["kimi_linear", pytest.param("glm5_next", marks=pytest.mark.slow)])
def test_it_trains_and_then_generates_as_unpatched(family):
    plain, ids = build(family), tokens(2, 24)
    ours = copy.deepcopy(plain)

    def train(model):
        optimizer, losses = torch.optim.Adam(model.train().parameters(), lr=5e-3), []
        for _ in range(12):
            optimizer.zero_grad()
            losses.append(model(ids, labels=ids, use_cache=False).loss)
            (256 * losses[-1]).backward()
            optimizer.step()
        return torch.stack(losses).detach(), model.eval().generate(ids[:, :8], max_new_tokens=8, pad_token_id=0)

    expected, expected_text = train(plain)
    with patch_transformers(ours, linear_cross_entropy=True, **HALF), counting() as kernels:
        losses, text = train(ours)
    assert losses[-1] < losses[0] / 4
    assert_near([losses], [expected])
    assert torch.equal(text, expected_text)
    assert (kernels["kda_chunks_backward"], kernels["fused_recurrent_kda_kernel"]) == (12, 7)


@pytest.mark.parametrize("family", ["kimi_linear", "glm5_next"])
@torch.no_grad()
def test_a_prefill_in_parts_matches_a_whole_one(family):
    model, ids = build(family).eval(), tokens(2, 30)
    expected, cache, logits = model(ids).logits, None, []
    with patch_transformers(model, **HALF):
        for part in ids.split([17, 1, 12], dim=1):
            output = model(part, use_cache=True, **{CACHE: cache})
            cache, logits = output[CACHE], [*logits, output.logits]
    assert_near([torch.cat(logits, dim=1)], [expected])


@pytest.mark.parametrize("bound", [-5.0, None])
def test_the_forget_gate_with_and_without_a_bound(bound):
    gate = build("glm5_next", linear_lower_bound=bound).get_decoder().layers[0].self_attn.forget_gate
    hidden = 8 * torch.randn(2, 5, 48).to(DEVICE)
    expected = gate(hidden)
    with patch_transformers(gate) as patch:
        assert patch.patched == {"": "fused_kda_gate"}
        assert_near([gate(hidden)], [expected], 1e-5)


def test_other_counts_of_streams_and_iterations():
    model, ids = build("deepseek_v4", hc_mult=3, hc_sinkhorn_iters=2, hc_eps=0.01), tokens(1, 20)
    expected = step(model, ids)[0]
    with patch_transformers(model, **HALF):
        got, kernels = step(model, ids)
    assert (kernels["mhc_pre_backward"], kernels["mhc_head_backward"]) == (4, 1)
    assert_near(with_scales_joined(got), with_scales_joined(expected))


def test_float32_streams_are_not_rounded_unasked():
    connection = build("deepseek_v4").model.layers[0].attn_hc
    with patch_transformers(connection), pytest.raises(RuntimeError, match=r"mhc_pre_sinkhorn.* cube_dtype=torch"):
        connection(torch.randn(1, 3, 4, 48).to(DEVICE))


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
def test_a_layer_that_mixes_otherwise_is_left_alone(family, monkeypatch):
    layer = build(family).get_decoder().layers[1]
    monkeypatch.setattr(torch, "matmul", lambda comb, streams: comb.mT @ streams)
    with patch_transformers(layer) as patch:
        assert patch.left[""] == "its maths differs from mhc_post"


@pytest.mark.parametrize(("patch_first", "reentrant"), [(True, True), (False, False)])
def test_checkpointing_in_layers_whose_class_is_swapped_as_fully_shard_does(patch_first, reentrant):
    model, ids = build("deepseek_v4").train(), tokens(1, 20)
    expected = step(model, ids)[0]
    getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)({"use_reentrant": reentrant})

    def subclass():
        for layer in model.model.layers:
            layer.__class__ = type("Sharded", (type(layer),), {})

    steps = [lambda: patch_transformers(model, **HALF), subclass]
    for each in steps if patch_first else reversed(steps):
        each()
    with counting() as kernels:
        (256 * model(ids, labels=ids).loss).backward()
    assert (kernels["mhc_pre_forward"], kernels["mhc_post_backward"]) == (8, 4)
    got = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    assert_near(with_scales_joined(got), with_scales_joined(expected[1:]))
