"""A patch outlasts what trainers do to a model, and never goes round another library's attention."""

import copy
import functools
import sys
import types

import pytest
import torch
import transformers
from families import build
from harness import DEVICE
from qwen import HALF, assert_near, counting, step, tokens
from transformers.integrations import flash_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mindspeed_ops import patch_transformers

applies_kernels = pytest.mark.skipif(
    not hasattr(transformers.PreTrainedModel, "reset_kernels"), reason="this version applies no kernels unasked"
)


def with_device_hooks(model):
    pytest.importorskip("accelerate.hooks").attach_align_device_hook(model, execution_device=DEVICE)
    return model


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.train(),
        lambda model: model.train().eval().train(),
        lambda model: copy.deepcopy(model).train(),
        lambda model: with_device_hooks(model).train(),
        pytest.param(lambda model: model.set_use_kernels(True) or model, marks=applies_kernels),
        pytest.param(lambda model: model.reset_kernels() and model, marks=applies_kernels),
    ],
    ids=["train", "to and fro", "a copy", "device hooks", "kernels applied", "kernels reset"],
)
@torch.no_grad()
def test_the_same_kernels_launch_afterwards(family, change):
    model, ids = build(family).eval(), tokens(1, 20)
    with patch_transformers(model, linear_cross_entropy=True, attention=True, **HALF) as patch:
        with counting() as before:
            expected = model(ids, labels=ids).loss
        account, changed = str(patch), change(model)
        with counting() as after:
            got = changed(ids, labels=ids).loss
        assert str(patch) == account
    assert after == before
    assert before["norm_forward"] >= 5
    assert torch.equal(got, expected)


@applies_kernels
@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_kernel_from_the_hub_gives_way_unless_the_user_chose_it(is_chosen):
    model, ids = build("llama"), tokens(1, 9)
    norm, hub = model.model.norm, lambda self, x: type(self).forward(self, x)
    model.kernel_config = transformers.KernelConfig({}) if is_chosen else None
    with patch_transformers(model) as patch:
        norm.forward, norm._kernel_repo = types.MethodType(hub, norm), "a repository"
        assert step(model, ids)[1]["norm_forward"] == 5 - is_chosen
        assert ("model.norm" in patch.left) == is_chosen
    assert norm.forward.__func__ is hub


def test_a_layer_that_is_added_is_patched_and_undone():
    model, ids = build("llama"), tokens(1, 9)
    with patch_transformers(model) as patch:
        model.model.layers[1] = type(model.model.layers[1])(model.config, 1).to(DEVICE)
        assert step(model, ids)[1]["norm_forward"] == 5
        assert patch.patched["model.layers.1.mlp"] == "swiglu"
    assert not step(model, ids)[1]


@pytest.mark.parametrize("name", ["", "model"])
def test_a_wrapper_around_the_model_or_its_stack_keeps_the_loss_and_the_packing(name):
    model, ids, calls = build("llama"), tokens(1, 9), []
    packed = {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]]).to(DEVICE), "use_cache": None}
    with patch_transformers(model, linear_cross_entropy=True, **HALF):
        expected, kernels = step(model, ids, **packed)
        module = model.get_submodule(name)
        module.forward = lambda *args, ours=module.forward, **kwargs: calls.append(1) or ours(*args, **kwargs)
        for _ in range(2):
            got, own = step(model, ids, **packed)
            assert own == kernels
            assert_near(got, expected, 1e-6)
    assert len(calls) == 2


def halved(function):
    """It stands for an all-to-all, and hides behind the name of what it wraps."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] / 2, result[1]) if isinstance(result, tuple) else result / 2

    return wrapper


def wrap_flash_attention(model, monkeypatch):
    def attend(q, k, v, *_, **__):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(
            1, 2
        )

    if transformers.__version__ == "5.6.0":
        pytest.skip("its flash attention fails for every model without sinks")
    model.config._attn_implementation = "flash_attention_2"
    forged = functools.wraps(flash_attention._flash_attention_forward)(halved(attend))
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", forged)


def wrap_the_entry(model, monkeypatch):
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", halved(ALL_ATTENTION_FUNCTIONS["sdpa"]))


def wrap_sdpa(model, monkeypatch):
    functional = torch.nn.functional
    monkeypatch.setattr(functional, "scaled_dot_product_attention", halved(functional.scaled_dot_product_attention))


def replace_the_mask_maker(model, monkeypatch):
    monkeypatch.setattr(sys.modules[type(model).__module__], "create_causal_mask", lambda **_: torch.zeros(1, 1, 9, 9))


@pytest.mark.parametrize("change", [wrap_flash_attention, wrap_the_entry, wrap_sdpa, replace_the_mask_maker])
@torch.no_grad()
def test_attention_that_others_have_wrapped_runs_or_is_refused(change, monkeypatch):
    model, ids = build("llama").half(), tokens(1, 9)
    # A rank's slice of a packed batch, with the offsets of the whole.
    call = {
        "position_ids": torch.tensor([[7, 8, 0, 1, 2, 3, 4, 5, 6]]).to(DEVICE),
        "cu_seqlens": torch.tensor([0, 9, 18]),
    }
    with patch_transformers(model, attention=True):
        unchanged = model(ids).logits
        change(model, monkeypatch)
        with pytest.raises(ValueError, match=r"attention=True .* has replaced"):
            model(ids, **call)
    expected = model(ids, **call).logits
    with patch_transformers(model), counting() as kernels:
        assert_near([model(ids, **call).logits], [expected])
        assert not torch.allclose(model(ids).logits, unchanged, atol=0.03)
    assert kernels["norm_forward"] == 10


def test_another_rotary_embedding_is_kept_beside_our_attention(monkeypatch):
    model, ids = build("llama"), tokens(1, 9)
    with patch_transformers(model, attention=True, **HALF) as patch:
        monkeypatch.setattr(sys.modules[type(model).__module__], "apply_rotary_pos_emb", lambda q, k, *_: (q, -k))
        got, kernels = step(model, ids)
        assert patch.patched["model.layers.0.self_attn"].startswith("flash_attn_func (")
    assert (kernels["flash_attn_forward"], kernels["rotary_forward"]) == (2, 0)
    assert_near(got, step(model, ids)[0])


def test_another_delta_rule_is_obeyed(monkeypatch):
    model, ids = build("qwen3_next"), tokens(1, 9)
    layer = model.model.layers[0].linear_attn
    with patch_transformers(model, **HALF) as patch:
        for owner in (layer, sys.modules[type(layer).__module__]):
            name = "chunk_gated_delta_rule" if owner is layer else "torch_chunk_gated_delta_rule"
            monkeypatch.setattr(owner, name, lambda q, k, v, **_: (v, None), raising=False) if name in vars(
                owner
            ) else None
        got = model(ids, use_cache=False).logits
        assert "has replaced" in patch.left["model.layers.0.linear_attn"]
    assert_near([got], [model(ids, use_cache=False).logits])


@pytest.mark.compiler
@applies_kernels
def test_a_compiled_model_keeps_its_kernels_and_its_graphs_through_changes_of_mode():
    model, ids, graphs = build("llama").eval(), tokens(1, 9), []
    torch.compiler.reset()
    with patch_transformers(model, attention=True, **HALF):
        twin = copy.deepcopy(model)
    compiled = torch.compile(twin, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for is_training in (True, False, True, False):
        compiled.train(is_training)(ids, use_cache=False)
    assert [str(graph.graph).count("mindspeed_ops.norm_forward") for graph in graphs] == [5, 5]


@pytest.mark.compiler
def test_a_dense_model_compiles_to_one_graph_on_every_version():
    model, ids, graphs = build("llama"), tokens(2, 9), []
    torch.compiler.reset()
    with patch_transformers(model, **HALF):
        compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        assert_near(*([run(ids, use_cache=False).logits] for run in (compiled, model)), 1e-5)
    assert [str(graph.graph).count("mindspeed_ops.norm_forward") for graph in graphs] == [5]
