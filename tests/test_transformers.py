"""patch_transformers as a whole: what changes and what does not, precision, checkpointing and compiling."""

import copy
import sys
import warnings

import pytest
import torch
import transformers
from harness import DEVICE, KernelCalls
from processes import ROOT, python
from qwen import (
    FAMILIES,
    HALF,
    MOE_FAMILIES,
    SPARSE,
    assert_near,
    build,
    configure,
    counting,
    gradients,
    snapshot,
    step,
    tokens,
    with_traceable_models,
)
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from mindspeed_ops import patch_transformers
from mindspeed_ops._core import dispatch as _dispatch


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_is_not_rounded_unasked(family, monkeypatch):
    model, ids = build(family, **SPARSE), tokens(2, 21)
    expected, _ = step(model, ids)
    patch = patch_transformers(model, linear_cross_entropy=True)
    with patch, warnings.catch_warnings(record=True) as caught:
        with pytest.raises(
            RuntimeError, match=r"chunk_gated_delta_rule has no kernel .* this call has float32.* cube_dtype="
        ):
            step(model, ids)
        monkeypatch.setenv("MINDSPEED_OPS_STRICT", "0")
        monkeypatch.setattr(_dispatch, "_warned", set())
        warnings.simplefilter("always")
        step(model, ids)
        got, kernels = step(model, ids)
    assert_near(got, expected, 1e-4)
    assert kernels["causal_conv1d_forward"] == (3 if family == "Qwen3Next" else 1)
    warned = [str(warning.message).split()[0] for warning in caught if warning.category is RuntimeWarning]
    assert warned == ["chunk_gated_delta_rule", *["moe_experts"] * (family in MOE_FAMILIES), "linear_cross_entropy"]


@pytest.mark.parametrize(
    ("weights", "autocast", "cube_dtype", "wanted"),
    [
        (torch.float32, torch.bfloat16, None, torch.bfloat16),
        (torch.float32, torch.float16, torch.bfloat16, torch.float16),
        (torch.float32, None, torch.bfloat16, torch.bfloat16),
        (torch.bfloat16, None, torch.float16, torch.bfloat16),
        (torch.float16, torch.bfloat16, None, torch.bfloat16),
    ],
)
def test_the_type_on_the_cube(weights, autocast, cube_dtype, wanted):
    model, ids = build("Qwen3_5Moe").to(weights), tokens(2, 21)
    expected, _ = step(copy.deepcopy(model).float(), ids)
    with patch_transformers(model, linear_cross_entropy=True, cube_dtype=cube_dtype):
        with KernelCalls() as recorder, torch.autocast(DEVICE, autocast, enabled=autocast is not None):
            loss = model(input_ids=ids, labels=ids).loss
        got = [loss, *gradients(model, loss)]
    types = {(kernel.__name__.partition(".")[0], args[0].dtype) for kernel, args, _ in recorder.calls}
    names = ("delta_rule_chunks_forward", "moe_experts_forward", "linear_cross_entropy_forward")
    assert {pair for pair in types if pair[0] in names} == {(name, wanted) for name in names}
    assert_near([result.float() for result in got], expected, 0.1)


def test_other_models_are_left_alone_though_they_share_the_config():
    config, ids = configure(), tokens(1, 9)
    first, second, plain = (transformers.Qwen3NextForCausalLM(config).to(DEVICE) for _ in range(3))
    assert first.config is plain.config
    settings = copy.deepcopy(vars(config))
    earlier = patch_transformers(first, linear_cross_entropy=True, **HALF)
    with patch_transformers(second, **HALF):
        assert not step(plain, ids)[1]
        assert vars(config) == settings
        earlier.undo()
        assert not step(first, ids)[1]
        assert "mindspeed_ops" in ALL_EXPERTS_FUNCTIONS.valid_keys()
        kernels = step(second, ids)[1]
    assert "mindspeed_ops" not in ALL_EXPERTS_FUNCTIONS.valid_keys()
    assert (kernels["delta_rule_chunks_forward"], kernels["moe_experts_forward"]) == (1, 2)


def test_a_copy_is_wholly_patched_after_the_undo_and_can_be_patched_anew():
    model, ids = build(), tokens(1, 9)
    unpatched, _ = step(model, ids)
    with patch_transformers(model, linear_cross_entropy=True, **HALF):
        expected, kernels = step(model, ids)
        twin = copy.deepcopy(model)
    got, twin_kernels = step(twin, ids)
    assert_near(got, expected, 1e-6)
    assert twin_kernels == kernels
    with patch_transformers(twin, **HALF):
        assert "linear_cross_entropy_forward" not in step(twin, ids)[1]
    got, twin_kernels = step(twin, ids)
    assert_near(got, unpatched, 1e-6)
    assert not twin_kernels


def test_a_pickle_is_wholly_patched_in_another_process(tmp_path):
    model, ids = build(), tokens(1, 9)
    with patch_transformers(model, linear_cross_entropy=True, attention=True, **HALF):
        torch.save((model, ids, step(model, ids)), tmp_path / "model.pt")
    code = """
        import torch
        from qwen import assert_near, step

        model, ids, (expected, kernels) = torch.load("model.pt", weights_only=False)
        got, own_kernels = step(model, ids)
        assert own_kernels == kernels
        assert_near(got, expected, 1e-6)
    """
    python(f"import sys; sys.path.append({str(ROOT / 'tests')!r})", code, cwd=tmp_path)


def test_what_wraps_a_patched_forward_outlives_the_undo():
    model, ids, calls = build(), tokens(1, 9), []
    expected, norm = model(ids).logits, model.model.norm
    with patch_transformers(model, **HALF):
        norm.forward = lambda x, ours=norm.forward: calls.append(x) or ours(x)
    with counting() as kernels:
        assert torch.equal(model(ids).logits, expected)
    assert (len(calls), kernels) == (1, {})


def test_a_checkpoint_does_not_change(tmp_path):
    model = build()
    model.save_pretrained(tmp_path / "plain")
    with patch_transformers(model, linear_cross_entropy=True, **HALF):
        model.save_pretrained(tmp_path / "patched")
    plain, patched = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("plain", "patched"))
    assert "model.safetensors" in plain
    assert patched == plain


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    model, ids = build().train(), tokens(1, 20)
    packing = {"seq_idx": (torch.arange(20)[None] // 7).to(DEVICE)}
    with patch_transformers(model, linear_cross_entropy=True, **HALF):
        expected, _ = step(model, ids, **packing)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with counting() as kernels:
            (256 * model(input_ids=ids, labels=ids, **packing).loss).backward()
    assert (kernels["delta_rule_chunks_forward"], kernels["moe_experts_forward"]) == (2, 4)
    assert_near([parameter.grad for parameter in model.parameters()], expected[1:], 1e-5)


@pytest.mark.compiler
@with_traceable_models
def test_a_packed_training_step_compiles_to_one_graph():
    model, ids = build(**SPARSE).train(), tokens(1, 20)
    call = {"input_ids": ids, "labels": ids, "seq_idx": (torch.arange(20)[None] // 7).to(DEVICE)}
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target).removesuffix(".default") for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with patch_transformers(model, linear_cross_entropy=True, attention=True, **HALF):
        losses = [run(**call).loss for run in (torch.compile(model, fullgraph=True, backend=backend), model)]
        assert_near(*([loss, *gradients(model, loss)] for loss in losses), 1e-3)
    assert "mindspeed_ops.delta_rule_chunks_forward" in targets
    for name in (
        "swiglu",
        "flash_attn_varlen",
        "rotary",
        "moe_topk_softmax",
        "moe_experts",
        "linear_cross_entropy",
    ):
        assert f"mindspeed_ops.{name}_forward" in targets


def test_what_cannot_be_patched():
    with pytest.raises(ValueError, match=r"must be of a family that it knows .* got Linear"):
        patch_transformers(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, got str"):
        patch_transformers("Qwen/Qwen3-Next")
    with pytest.raises(ValueError, match="hidden_act must be one of 'silu', 'swish', got 'gelu'"):
        patch_transformers(build(hidden_act="gelu"))
    model = build()
    with pytest.raises(ValueError, match=r"cube_dtype must be one of .* got torch\.float32"):
        patch_transformers(model, cube_dtype=torch.float32)
    with patch_transformers(model), pytest.raises(ValueError, match="patched already"):
        patch_transformers(model)


def test_model_code_that_it_does_not_recognise_is_refused_and_left_as_it_was(monkeypatch):
    model = build()
    layer, router = model.model.layers[0].linear_attn, model.model.layers[0].mlp.gate
    with monkeypatch.context() as changed:
        changed.delattr(layer, "causal_conv1d_fn", raising=False)
        changed.delattr(sys.modules[type(layer).__module__], "torch_chunk_gated_delta_rule")
        before = snapshot(model)
        with pytest.raises(RuntimeError, match=r"does not recognise the Qwen3NextGatedDeltaNet of transformers 5\.\d"):
            patch_transformers(model)
        assert snapshot(model) == before
    # As if a later version of the model's file had it.
    later = eval("lambda self, x: (x, *x.sigmoid().topk(self.top_k))", vars(sys.modules[type(router).__module__]))
    monkeypatch.setattr(type(router), "forward", later)
    with pytest.raises(RuntimeError, match=r"Qwen3NextTopKRouter .* does not give the largest of a softmax"):
        patch_transformers(model)
