"""`provide`, mostly in a fresh process: what can be imported, and what transformers then runs."""

import importlib.util
import os
import sys

import pytest
import torch
from processes import ROOT, python

import mindspeed_ops
from mindspeed_ops.compat.stand_ins import GROUPS, provide
from mindspeed_ops.compat.stand_ins._group import Group

START = "import sys, importlib.util, warnings, mindspeed_ops\nfrom mindspeed_ops.compat.stand_ins import fla as ours"
START_MINDSPEED = (
    "import mindspeed.patch_utils as patcher; patcher.apply_patches(); "
    "import mindspeed.core.ssm.gated_delta_net as layer"
)
MM_RULE = "mindspeed_mm.fsdp.ops.gdn.chunk_gated_delta_rule"
MM_KDA = "triton_ascend_kernels.attention.fla.kda.chunk"


def fresh(*code, folder=None):
    paths = filter(None, [folder, ROOT / "tests", os.environ.get("PYTHONPATH")])
    return python(*code, env={"PYTHONPATH": os.pathsep.join(map(str, paths))})


def plant(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    importlib.invalidate_caches()
    return folder


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """A folder on the path, whose modules are forgotten afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    planted = {path.stem for path in tmp_path.iterdir()}
    for name in [name for name in sys.modules if name.partition(".")[0] in planted]:
        del sys.modules[name]


def test_nothing_is_provided_unasked_and_undo_takes_it_all_back():
    code = """
        import pytest
        from mindspeed_ops.compat.stand_ins import GROUPS
        finders = list(sys.meta_path)
        with pytest.raises(ValueError, match="must be one of 'fla', 'causal_conv1d', 'mindspeed', .*got 'flash'"):
            mindspeed_ops.provide("fla", "flash")
        assert importlib.util.find_spec("fla") is None and mindspeed_ops.status().provided == ()

        handle = mindspeed_ops.provide("fla", "causal_conv1d")
        mindspeed_ops.provide("fla").undo()
        assert "provided  fla, causal_conv1d" in str(mindspeed_ops.status())
        for path, names in (GROUPS["fla"].modules | GROUPS["causal_conv1d"].modules).items():
            module = importlib.import_module(path)
            assert importlib.util.find_spec(path).name == path and all(vars(module)[n] is v for n, v in names.items())
        import fla
        assert fla.ops.gated_delta_rule.chunk_gated_delta_rule is ours.chunk_gated_delta_rule
        with pytest.raises(ModuleNotFoundError):
            import fla.ops.gla

        handle.undo()
        handle.undo()
        assert sys.meta_path == finders and mindspeed_ops.status().provided == ()
        assert not [name for name in sys.modules if name.partition(".")[0] in ("fla", "causal_conv1d")]
    """
    assert fresh(START, code).stderr == ""


REAL_FLA = {
    "fla/__init__.py": "__version__ = '0.4.2'",
    "fla/ops/__init__.py": "from fla.ops.gated_delta_rule import chunk_gated_delta_rule\n"
    "from fla.ops.gla import chunk_gla",
    "fla/ops/gla.py": "def chunk_gla(): return 'real'",
    "fla/ops/gated_delta_rule/__init__.py": "def chunk_gated_delta_rule(): return 'real'\nnaive = 'real'",
    "fla/modules/__init__.py": "RMSNorm = 'real'",
}


@pytest.mark.parametrize("before", ["", "import fla.ops, fla.modules"])
def test_beside_a_real_fla_only_our_names_change(tmp_path, before):
    code = """
        with mindspeed_ops.provide("fla"):
            import fla.ops
            from fla.modules import FusedRMSNormGated, RMSNorm
            from fla.modules.l2norm import l2norm
            rule = fla.ops.gated_delta_rule
            assert rule.chunk_gated_delta_rule is ours.chunk_gated_delta_rule
            assert (FusedRMSNormGated, l2norm) == (ours.FusedRMSNormGated, ours.l2norm)
            assert (fla.ops.chunk_gla(), rule.naive, RMSNorm, fla.__version__) == ("real", "real", "real", "0.4.2")
        assert rule.chunk_gated_delta_rule() == "real" and not hasattr(fla.modules, "FusedRMSNormGated")
    """
    assert fresh(START, before, code, folder=plant(tmp_path, REAL_FLA)).stderr == ""


def test_an_installed_package_that_needs_cuda_does_not_stand_in_the_way(tmp_path):
    plant(tmp_path, {"causal_conv1d/__init__.py": "import causal_conv1d_cuda"})
    code = (
        "mindspeed_ops.provide('causal_conv1d'); from causal_conv1d import causal_conv1d_fn as f; print(f.__module__)"
    )
    result = fresh(START, code, folder=tmp_path)
    assert result.stdout.startswith("mindspeed_ops.") and "No module named 'causal_conv1d_cuda'" in result.stderr


def test_mindspeeds_dummies_give_way_and_a_later_patch_is_reported():
    code = """
        import types
        for name in ("fla", "fla.modules", "fla.modules.l2norm"):
            sys.modules[name] = dummy = types.ModuleType(name)
            dummy.__file__ = "mindspeed.dummy_module.py"
        with mindspeed_ops.provide("fla"):
            import fla.modules.l2norm as module, fla
            assert module.l2norm is ours.l2norm and fla.__version__ and not mindspeed_ops.status().problems
            module.l2norm = print
            (problem,) = mindspeed_ops.status().problems
            assert "fla.modules.l2norm.l2norm was provided, and has been replaced" in str(problem)
            mindspeed_ops.provide("fla")
            assert module.l2norm is ours.l2norm and not mindspeed_ops.status().problems
        assert sys.modules["fla.modules.l2norm"] is dummy
    """
    fresh(START, code)


# As much of MindSpeed's patcher, and of its DeltaNet layer, as concerns fla.
MINDSPEED = {
    "mindspeed/patch_utils.py": """
import importlib, sys, types

class Patch:
    def __init__(self, path, function):
        self.orig_module_name, _, self.orig_func_name = path.rpartition(".")
        self.function, self.final_patch_func = function, None

    def apply_patch(self):
        parts = self.orig_module_name.split(".")
        for path in (".".join(parts[: end + 1]) for end in range(len(parts))):
            try:
                importlib.import_module(path)
            except ModuleNotFoundError:
                sys.modules[path] = types.ModuleType(path)
                sys.modules[path].__file__ = "mindspeed.dummy_module.py"
        self.final_patch_func = self.function
        setattr(sys.modules[self.orig_module_name], self.orig_func_name, self.function)

def l2norm(x): ...

class MindSpeedPatchesManager:
    patches_info = {path: Patch(path, l2norm) for path in ("fla.modules.l2norm.l2norm", "fla.modules.l2norm.other")}

def apply_patches():
    for patch in MindSpeedPatchesManager.patches_info.values():
        patch.apply_patch()
""",
    "mindspeed/core/ssm/gated_delta_net.py": "from fla.modules.l2norm import l2norm\ncausal_conv1d = None",
}


@pytest.mark.parametrize("before", ["", START_MINDSPEED])
def test_fla_survives_mindspeeds_patcher_in_either_order(tmp_path, before):
    code = f"""
        mindspeed_ops.provide("fla")
        {START_MINDSPEED}
        module = importlib.import_module("fla.modules.l2norm")
        assert module.l2norm is layer.l2norm is ours.l2norm and module.other is patcher.l2norm is not ours.l2norm
        assert layer.causal_conv1d is ours.causal_conv1d and not mindspeed_ops.status().problems

        module.l2norm = layer.l2norm = patcher.l2norm
        mindspeed_ops.provide("fla")
        assert module.l2norm is layer.l2norm is ours.l2norm is not patcher.l2norm
    """
    assert fresh(START, before, code, folder=plant(tmp_path, MINDSPEED)).stderr == ""


@pytest.mark.parametrize("installed", [False, True])
def test_a_bare_import_of_cann_ops_transformer_reaches_its_ops(sandbox, installed):
    files = {"cann_ops_transformer/__init__.py": "", "cann_ops_transformer/ops/__init__.py": "mhc_post = other = 1"}
    plant(sandbox, files if installed else {})
    with provide("cann_ops_transformer"):
        ops = importlib.import_module("cann_ops_transformer").ops
        assert ops.mhc_post.__wrapped__ is mindspeed_ops.mhc_post and hasattr(ops, "other") == installed
    assert bool(importlib.util.find_spec("cann_ops_transformer")) == installed


@pytest.mark.skipif("torch_npu" in sys.modules, reason="it plants a torch_npu of its own")
def test_torch_npu_is_never_made_up_and_changes_only_when_asked(sandbox):
    with provide("torch_npu"):
        assert importlib.util.find_spec("torch_npu") is importlib.util.find_spec("mindspeed") is None
    files = {
        "torch_npu.py": "def npu_swiglu(x, dim=-1): return 'theirs'",
        "mindspeed/ops/gmm.py": "def npu_gmm(x, weight, group_list): return 'theirs'",
        "layer.py": "from torch_npu import npu_swiglu\nfrom mindspeed.ops.gmm import npu_gmm",
    }
    plant(sandbox, files)
    layer, x = importlib.import_module("layer"), torch.ones(2, 2, dtype=torch.float16)
    with provide("torch_npu"):
        assert layer.npu_swiglu(x).shape == (2, 1) and layer.npu_swiglu(x, dim=0) == "theirs"
        assert layer.npu_gmm(x, x[None], group_list=[2]).tolist() == [[2, 2], [2, 2]]
        assert not hasattr(sys.modules["torch_npu"], "npu_rms_norm")
    assert layer.npu_swiglu(x) == layer.npu_gmm(x, x[None], [2]) == "theirs"


def test_mindspeeds_own_modules_are_replaced_without_running_and_their_parents_stay_real(tmp_path):
    files = {
        "mindspeed_mm/__init__.py": "REAL = True",
        f"{MM_RULE.replace('.', '/')}.py": "import triton_is_not_here",
        "mindspeed_mm/fsdp/ops/gdn/other.py": "REAL = True",
    }
    code = f"""
        mindspeed_ops.provide("mindspeed")
        from {MM_RULE} import chunk_gated_delta_rule
        import mindspeed_mm.fsdp.ops.gdn.other
        assert chunk_gated_delta_rule is mindspeed_ops.compat.stand_ins.mindspeed.mm_chunk_gated_delta_rule
        assert mindspeed_mm.REAL and mindspeed_mm.fsdp.ops.gdn.other.REAL
        assert importlib.util.find_spec("mindspeed_llm") is None
    """
    assert fresh(START, code, folder=plant(tmp_path, files)).stderr == ""


@pytest.mark.parametrize("installed", [False, True])
def test_kimi_k3s_triton_package_need_not_be_installed(tmp_path, installed):
    folder = MM_KDA.rpartition(".")[0].replace(".", "/")
    files = {
        "triton_ascend_kernels/__init__.py": "REAL = True",
        f"{folder}/__init__.py": "from .chunk import chunk_kda",
        f"{folder}/chunk.py": "import triton_is_not_here",
    }
    code = f"""
        with mindspeed_ops.provide("mindspeed"):
            from {MM_KDA} import chunk_kda
            assert chunk_kda is mindspeed_ops.compat.stand_ins.kda.mm_chunk_kda
            assert hasattr(sys.modules["triton_ascend_kernels"], "REAL") == {installed}
        assert "{MM_KDA}" not in sys.modules and bool(importlib.util.find_spec("triton_ascend_kernels")) == {installed}
    """
    assert fresh(START, code, folder=plant(tmp_path, files if installed else {})).stderr == ""


@pytest.mark.parametrize("before", ["", "import trainer"])
def test_an_amendment_reaches_every_holder_and_makes_nothing_up(sandbox, monkeypatch, before):
    files = {
        "library/__init__.py": "from .loss import loss",
        "library/loss.py": "def loss(): return 1\nclass Head:\n    def forward(self): return 2",
        "trainer.py": "from library.loss import Head, loss as criterion",
    }
    plant(sandbox, files)
    tenfold = dict.fromkeys(["loss", "Head.forward", "gone", "Gone.forward"], lambda real: lambda *a: 10 * real(*a))
    group = Group(amends=dict.fromkeys(["library", "library.loss", "library.gone", "absent"], tenfold))
    monkeypatch.setitem(GROUPS, "trial", group)
    assert group.packages == {"library", "absent"}
    exec(before)
    with provide("trial"):
        trainer, library = importlib.import_module("trainer"), importlib.import_module("library")
        assert (trainer.criterion(), library.loss(), trainer.Head().forward()) == (10, 10, 20)
        assert not hasattr(library, "gone") and not any(map(importlib.util.find_spec, ["library.gone", "absent"]))
    assert (sys.modules["library.loss"].loss(), trainer.Head().forward()) == (1, 2)
    assert trainer.criterion() == (1 if before else 10)


def test_modules_that_hold_other_code_load_and_keep_their_classes(sandbox):
    kimi, swiglu = "mindspeed_mm.fsdp.models.kimi_k3.modeling_kimi_linear", "mindspeed_llm.fsdp2.ops"
    files = {
        f"{kimi.replace('.', '/')}.py": "class SituAndMul:\n    beta, linear_beta = 1e9, None\n"
        "    def forward(self, x): ...\nACTIVATIONS = {'situ': SituAndMul}\ndef _apply_attn_res(): ...",
        f"{swiglu.replace('.', '/')}/triton_swiglu_with_limit.py": "def triton_swiglu_with_limit(x, limit): ...\n"
        "def apply_swiglu_activation(x, limit): return triton_swiglu_with_limit(x, limit)",
    }
    plant(sandbox, files)
    x = torch.tensor([[50.0, 30.0]], device=mindspeed_ops.get_available_device())
    with provide("mindspeed"):
        model, ops = map(importlib.import_module, [kimi, f"{swiglu}.triton_swiglu_with_limit"])
        assert model.ACTIVATIONS["situ"]().forward(x).item() == pytest.approx(1500, rel=1e-3)
        assert ops.apply_swiglu_activation(x, 20).item() == pytest.approx(400)
        assert model._apply_attn_res.__module__.startswith("mindspeed_ops.")


def test_a_call_that_comes_after_a_model_file_says_so(tmp_path):
    files = {
        f"{MM_RULE.replace('.', '/')}.py": "def chunk_gated_delta_rule(): ...",
        "layer.py": f"from {MM_RULE} import *",
        f"{MM_KDA.replace('.', '/')}.py": "def chunk_kda(): ...",
        "modeling_kimi.py": f"from {MM_KDA} import *\ndef recurrent_kimi_delta_attention(): ...",
    }
    code = """
        import layer, transformers.models.qwen3_next.modeling_qwen3_next, modeling_kimi
        mindspeed_ops.provide("fla", "causal_conv1d", "mindspeed")
    """
    warnings = fresh(START, code, folder=plant(tmp_path, files)).stderr
    qwen = "transformers.models.qwen3_next.modeling_qwen3_next"
    assert f"provide('fla') came after {qwen}, modeling_kimi had chosen" in warnings
    assert f"provide('causal_conv1d') came after {qwen} had chosen" in warnings
    assert "provide('mindspeed') came after layer, modeling_kimi had chosen" in warnings


TRAIN_AND_GENERATE = """
    import torch, transformers
    from qwen import DEVICE, assert_near, build, counting, step, stir, tokens

    torch.manual_seed(0)
    model, ids = MODEL, tokens(2, 21)
    results, training = step(model, ids)
    with counting() as generating:
        output = model.eval().generate(ids, max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    results += list(output.logits)
    if not mindspeed_ops.status().provided:
        assert not training and not generating
        torch.save((results, output.sequences), FILE)
    else:
        expected, sequences = torch.load(FILE)
        assert_near(results, expected, TOLERANCE)
        assert torch.equal(output.sequences, sequences)
        print(dict(training), dict(generating), sep="\\n")
"""
MAMBA = "transformers.MambaConfig(vocab_size=64, hidden_size=32, num_hidden_layers=2, state_size=4, eos_token_id=None)"
KIMI = """transformers.KimiLinearConfig(
    vocab_size=64, hidden_size=48, intermediate_size=32, num_hidden_layers=2, mlp_layer_types=["dense"] * 2,
    layer_types=["linear_attention", "full_attention"], linear_head_dim=16, linear_num_heads=2,
    num_attention_heads=2, num_key_value_heads=2, kv_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8,
    v_head_dim=16, pad_token_id=None, bos_token_id=None, eos_token_id=None,
)""".replace("\n", "")


def kernels_with_provide_alone(model, tolerance, folder, before=""):
    settings = f"FILE, TOLERANCE = {str(folder / 'expected.pt')!r}, {tolerance}"
    code = TRAIN_AND_GENERATE.replace("MODEL", model)
    fresh(START, settings, code)
    result = fresh(START, settings, before, "mindspeed_ops.provide('fla', 'causal_conv1d')", code)
    assert "RuntimeWarning" not in result.stderr
    return [eval(line) for line in result.stdout.splitlines()[-2:]]


def test_a_qwen3_next_trains_and_generates_through_our_kernels(tmp_path):
    training, generating = kernels_with_provide_alone("build().half()", 5e-2, tmp_path)
    assert training["causal_conv1d_forward"] == training["causal_conv1d_backward"] == 1
    assert training["delta_rule_chunks_forward"] == training["delta_rule_chunks_backward"] == 1
    assert generating["causal_conv1d_update_kernel"] == generating["fused_recurrent_gated_delta_rule_kernel"] == 4


@pytest.mark.slow
def test_a_kimi_linear_trains_and_generates_through_our_kernels(tmp_path):
    pytest.importorskip("transformers.models.kimi_linear")
    model = f"stir(transformers.KimiLinearForCausalLM({KIMI})).half()"
    training, generating = kernels_with_provide_alone(model, 5e-2, tmp_path)
    assert training["kda_chunks_forward"] == training["kda_chunks_backward"] == training["causal_conv1d_backward"] == 1
    assert generating["causal_conv1d_update_kernel"] == generating["fused_recurrent_kda_kernel"] == 4


def test_a_mamba_runs_our_convolution_though_transformers_was_imported_first(tmp_path):
    model = f"stir(transformers.MambaForCausalLM({MAMBA}))"
    training, generating = kernels_with_provide_alone(model, 1e-4, tmp_path, "from transformers import PreTrainedModel")
    assert training["causal_conv1d_forward"] == training["causal_conv1d_backward"] == 2
    assert generating["causal_conv1d_forward"] == 2
