import copy
import sys
from collections import Counter

import pytest
import torch
import transformers
from harness import DEVICE, KernelCalls, rms

from mindspeed_ops import patch_transformers

SMALL = {
    "vocab_size": 64,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
FAMILIES = {
    "Qwen3Next": ("Qwen3NextConfig", EXPERTS),
    "Qwen3_5": ("Qwen3_5TextConfig", {"intermediate_size": 32}),
    "Qwen3_5Moe": ("Qwen3_5MoeTextConfig", EXPERTS),
}


def build(family="Qwen3Next"):
    config, extra = FAMILIES[family]
    model = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, config)(**SMALL, **extra))
    # Fresh norm weights are all alike, and would hide a wrong use of them.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.to(DEVICE)


def tokens(*shape):
    return torch.randint(64, shape).to(DEVICE)


def step(model, ids):
    with KernelCalls() as recorder:
        output = model(input_ids=ids, labels=ids, use_cache=False)
        results = [output.logits, *torch.autograd.grad(output.loss, list(model.parameters()))]
    return results, Counter(kernel.__name__.partition(".")[0] for kernel, _, _ in recorder.calls)


def assert_near(got, expected):
    for first, second in zip(got, expected, strict=True):
        assert rms(first - second) < 1e-4 * rms(second)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients_match_and_undo_restores(family):
    model, ids = build(family), tokens(2, 21)
    modelling = sys.modules[type(model).__module__]
    convolution, keys = modelling.causal_conv1d_fn, list(model.state_dict())
    expected, _ = step(model, ids)

    patch = patch_transformers(model)
    got, kernels = step(model, ids)
    assert kernels == {"norm_forward": 8, "norm_backward": 8, "causal_conv1d_forward": 1, "causal_conv1d_backward": 1}
    assert_near(got, expected)
    assert list(model.state_dict()) == keys

    patch.undo()
    patch.undo()
    assert not step(model, ids)[1]
    assert modelling.causal_conv1d_fn is convolution


def test_other_models_are_left_alone():
    first, second, plain, ids = build(), build(), build(), tokens(1, 9)
    with patch_transformers(second):
        with patch_transformers(first):
            assert not step(plain, ids)[1]
        assert step(second, ids)[1]["causal_conv1d_forward"] == 1


def test_a_copy_of_a_patched_model_trains_its_own_weights():
    model, ids = build(), tokens(1, 9)
    with patch_transformers(model):
        assert_near(step(copy.deepcopy(model), ids)[0], step(model, ids)[0])


def test_gradient_checkpointing_and_compile():
    model, ids = build("Qwen3_5").train(), tokens(2, 9)
    expected, _ = step(model, ids)
    with patch_transformers(model):
        compiled = torch.compile(model.model.layers[0].linear_attn, fullgraph=True, backend="aot_eager")
        hidden = torch.randn(2, 9, 48).to(DEVICE)
        assert_near([compiled(hidden)], [model.model.layers[0].linear_attn(hidden)])
        model.gradient_checkpointing_enable()
        got, kernels = step(model, ids)
    assert kernels["causal_conv1d_forward"] == 2
    assert_near(got, expected)


@torch.no_grad()
def test_a_cache_carries_over_between_calls():
    model, ids = build().eval(), tokens(2, 12)
    expected = model(input_ids=ids).logits
    with patch_transformers(model):
        cache, parts = None, []
        for part in ids.split([2, 9, 1], dim=1):
            output = model(input_ids=part, cache=cache, use_cache=True)
            cache = output.cache
            parts.append(output.logits)
    assert_near([torch.cat(parts, dim=1)], [expected])


@pytest.mark.parametrize(
    ("keyword", "value"),
    [("cu_seq_lens_q", [0, 2, 7, 10]), ("seq_idx", [[0, 0, 1, 1, 1, 1, 1, 2, 2, 2]])],
)
def test_the_convolution_keeps_packed_sequences_apart(keyword, value, monkeypatch):
    model = build()
    layer, hidden = model.model.layers[0].linear_attn, torch.randn(1, 10, 48).to(DEVICE)
    modelling = sys.modules[type(model).__module__]
    convolve, convolved = modelling.causal_conv1d_forward, []

    def record(*args, **kwargs):
        convolved.append(convolve(*args, **kwargs))
        return convolved[-1]

    monkeypatch.setattr(modelling, "causal_conv1d_forward", record)
    # transformers' own delta rule, which follows the convolution, refuses packed sequences.
    monkeypatch.setattr(modelling, "torch_chunk_gated_delta_rule", lambda query, key, value, **_: (value, None))
    for part in hidden.split([2, 5, 3], dim=1):
        layer(part)
    with patch_transformers(model):
        layer(hidden, **{keyword: torch.tensor(value, dtype=torch.int32).to(DEVICE)})
    assert_near(convolved[3:], [torch.cat(convolved[:3], dim=2)])


def test_models_that_cannot_be_patched():
    with pytest.raises(ValueError, match=r"must be a Qwen3-Next or Qwen3\.5, got Linear"):
        patch_transformers(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got str"):
        patch_transformers("Qwen/Qwen3-Next")
    model = build()
    with patch_transformers(model), pytest.raises(ValueError, match="patched already"):
        patch_transformers(model)
