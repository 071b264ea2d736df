"""Qwen's DeltaNet layers run a forward of ours, and keep the rule's intermediates where that costs little."""

import pytest
import torch
from harness import KernelCalls, assert_same
from qwen import HALF, build, step, tokens

from mindspeed_ops import patch_transformers


def joins_in(model):
    with torch.autograd.profiler.profile() as profile:
        model.model.layers[0].linear_attn(torch.randn(1, 9, 48, device=model.device, dtype=model.dtype))
    return [event.name for event in profile.function_events if event.name in ("aten::cat", "aten::repeat_interleave")]


@pytest.mark.parametrize("family", ["Qwen3Next", "Qwen3_5"])
def test_the_forward_joins_and_repeats_nothing(family):
    model = build(family).bfloat16()
    with patch_transformers(model):
        assert not joins_in(model)


def test_a_layer_that_orders_its_heads_otherwise_keeps_its_own_forward(monkeypatch):
    model, ids = build(), tokens(1, 9)
    kind = type(model.model.layers[0].linear_attn)
    order = kind.fix_query_key_value_ordering
    monkeypatch.setattr(kind, "fix_query_key_value_ordering", lambda *args: [x.flip(2) for x in order(*args)])
    expected = model(ids).logits
    with patch_transformers(model, **HALF):
        assert joins_in(model)
        torch.testing.assert_close(model(ids).logits, expected, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("option", "checkpoints", "keeps"),
    [(None, False, False), (None, True, True), (True, False, True), (False, True, False)],
)
def test_intermediates_are_kept_under_checkpointing_unless_the_user_decides(option, checkpoints, keeps):
    model, ids = build("Qwen3_5"), tokens(1, 70)
    with patch_transformers(model, skip_recompute=False, **HALF):
        expected, _ = step(model, ids)
    with patch_transformers(model, skip_recompute=option, **HALF):
        if checkpoints:
            model.gradient_checkpointing_enable()
        with KernelCalls() as recorder:
            got, _ = step(model, ids)
    assert_same(got, expected)
    (kernel, args, kwargs), *_ = (call for call in recorder.calls if call[0]._opname == "delta_rule_chunks_forward")
    given = dict(zip((argument.name for argument in kernel._schema.arguments), args, strict=False)) | kwargs
    assert given.get("keep", False) == keeps
