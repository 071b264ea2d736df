"""The router and the experts of a patched model."""

import copy

import families
import pytest
import torch
from harness import DEVICE
from qwen import HALF, MOE_FAMILIES, SPARSE, assert_near, build, counting, gradients, step, tokens
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_ops import patch_transformers


def block_of(family="Qwen3Next", **changes):
    return build(family, experts_implementation="eager", **SPARSE, **changes).model.layers[0].mlp


@pytest.mark.parametrize(
    ("family", "changes"), [("Qwen3Next", {}), ("Qwen3Next", {"norm_topk_prob": False}), ("Qwen3_5Moe", {})]
)
def test_the_router_and_the_experts_in_training(family, changes):
    block, hidden = block_of(family, **changes), torch.randn(2, 19, 48).to(DEVICE).requires_grad_()

    def results():
        output = block(hidden)
        return [output, *torch.autograd.grad(output.square().sum(), [hidden, *block.parameters()])]

    expected, routing = results(), block.gate(hidden)
    with patch_transformers(block, **HALF):
        assert_near(block.gate(hidden), routing, 1e-5)
        with counting() as kernels:
            assert_near(results(), expected, 3e-3)
    assert (kernels["moe_topk_softmax_backward"], kernels["moe_experts_backward"]) == (1, 1)


GROUPS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
FEW = {"n_routed_experts": 12, "num_experts_per_tok": 3}


@pytest.mark.parametrize(
    ("family", "changes", "router"),
    [
        ("gpt_oss", {"num_local_experts": 12}, "moe_topk_softmax"),
        ("deepseek_v3", GROUPS, "moe_biased_topk"),
        ("glm4_moe", GROUPS | {"norm_topk_prob": False}, "moe_biased_topk"),
        ("kimi_linear", FEW, "moe_biased_topk"),
        ("glm5_next", GROUPS, "moe_biased_topk"),
        *(("deepseek_v4", FEW | {"scoring_func": score}, "moe_biased_topk") for score in ("sqrtsoftplus", "sigmoid")),
    ],
)
def test_each_kind_of_router_chooses_as_unpatched(family, changes, router):
    block = families.build(family, **changes).get_decoder().layers[1].mlp
    hidden = torch.randn(2, 19, 48).to(DEVICE).requires_grad_()

    def results():
        output = block(hidden)[0] if family == "gpt_oss" else block(hidden)
        return [output, *torch.autograd.grad(output.square().sum(), [hidden, *block.parameters()])]

    expected = results()
    with patch_transformers(block, **HALF) as patch, counting() as kernels:
        assert_near(results(), expected)
    assert not patch.left
    assert (kernels[f"{router}_backward"], kernels["moe_experts_backward"]) == (1, 1)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4", "glm5_next"])
@pytest.mark.parametrize("count", [3, 40])
@torch.no_grad()
def test_experts_that_clip(family, count):
    """The gates are of about the limit's size. Values only: where rounding takes one across it, the gradient jumps."""
    block, hidden = families.build(family).get_decoder().layers[1].mlp, 16 * torch.randn(1, count, 48).to(DEVICE)
    expected = block(hidden)[0]
    with patch_transformers(block, **HALF) as patch:
        assert_near([block(hidden)[0]], [expected], 3e-3)
    assert not patch.left


def test_a_score_that_the_router_lacks_is_left_alone():
    block = families.build("deepseek_v4", **FEW, scoring_func="relu").model.layers[1].mlp
    with patch_transformers(block) as patch:
        assert patch.left == {"gate": "its maths differs from moe_biased_topk"}


def test_a_config_may_name_our_experts_only_for_those_that_they_compute():
    plain, clipped = (families.build(family).model.layers[1].mlp for family in ("qwen3_moe", "gpt_oss"))
    hidden = torch.randn(1, 3, 48).to(DEVICE)
    expected = plain(hidden)
    with patch_transformers(block_of()), torch.no_grad():
        plain.experts.config._experts_implementation = clipped.experts.config._experts_implementation = "mindspeed_ops"
        with counting() as kernels:
            assert_near([plain(hidden)], [expected], 1e-5)
        assert kernels["moe_w13_kernel"] == 1
        with pytest.raises(ValueError, match="cannot serve this GptOssExperts: its weights are not laid out"):
            clipped(hidden)


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "deepseek_v3"])
def test_a_packed_step_sorts_and_searches_nothing_in_pytorch(family):
    """On the chip those run on the AI CPU."""
    model, ids, called = families.build(family), tokens(1, 20), set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            called.add(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with patch_transformers(model, attention=True, **HALF), Recorder():
        model(ids, labels=ids, seq_idx=(torch.arange(20)[None] // 7).to(DEVICE)).loss.backward()
    assert "moe_experts_backward" in called
    assert not called & {"sort", "argsort", "searchsorted", "topk", "bincount", "histc"}


@pytest.mark.parametrize(
    ("count", "kernel", "tolerance"),
    [(1, "moe_w13_kernel", 1e-5), (16, "moe_w13_kernel", 1e-5), (17, "moe_experts_forward", 3e-3)],
)
@torch.no_grad()
def test_the_token_count_picks_the_kernel_without_gradients(count, kernel, tolerance):
    block, hidden = block_of(), 4 * torch.randn(1, count, 48).to(DEVICE)
    expected = block(hidden)
    with patch_transformers(block, **HALF), counting() as kernels:
        assert_near([block(hidden)], [expected], tolerance)
    assert set(kernels) & {"moe_w13_kernel", "moe_experts_forward"} == {kernel}


@pytest.mark.parametrize("absent", [6, -1])
@pytest.mark.parametrize(
    ("repeats", "training", "with_biases", "kernel"),
    [
        (1, False, False, "moe_w2_reduce_kernel"),
        (1, True, False, "moe_experts_forward"),
        (4, False, False, "moe_experts_forward"),
        (1, True, True, "moe_experts_forward"),
    ],
)
def test_experts_on_another_rank_add_nothing(absent, repeats, training, with_biases, kernel):
    block = families.build("gpt_oss", num_local_experts=6).model.layers[0].mlp if with_biases else block_of()
    hidden = torch.randn(5 * repeats, 48).to(DEVICE).requires_grad_()
    # Nothing goes to experts 1 and 4.
    ids = torch.tensor([[absent, 0], [5, 2], [absent, absent], [3, absent], [2, 5]] * repeats).to(DEVICE)
    weights = torch.rand(5 * repeats, 2).to(DEVICE).requires_grad_()

    @torch.set_grad_enabled(training)
    def results(ids, kept):
        output, inputs = block.experts(hidden, ids, weights * kept), [hidden, weights, *block.experts.parameters()]
        assert not output[2].any()
        return [output, *(torch.autograd.grad(output.square().sum(), inputs) if training else ())]

    expected = results(ids % 6, ids != absent)
    with patch_transformers(block, **HALF), counting() as kernels:
        assert_near(results(ids, 1), expected, 3e-3)
    assert kernels[kernel]


def test_nothing_reads_a_tensor_on_the_host():
    """A fake tensor has no contents, so anything that would wait for a device raises."""
    block = block_of()
    with patch_transformers(block, **HALF), FakeTensorMode(allow_non_fake_inputs=True), counting() as kernels:
        hidden = torch.empty(1, 5, 48, device=DEVICE, requires_grad=True)
        torch.autograd.grad(block(hidden).sum(), hidden)
        with torch.no_grad():
            block(hidden)
    assert (kernels["moe_experts_backward"], kernels["moe_w13_kernel"]) == (1, 1)


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_router_logits_and_the_auxiliary_loss(family):
    model, ids = build(family, **SPARSE), tokens(2, 11)
    plain = copy.deepcopy(model)

    def results(model):
        output = model(ids, labels=ids, output_router_logits=True)
        routers = [layer.mlp.gate.weight for layer in model.model.layers]
        balance = torch.autograd.grad(256 * output.aux_loss, routers, retain_graph=True)
        return [output.loss, output.aux_loss, *output.router_logits, *balance, *gradients(model, output.loss)]

    with patch_transformers(model, linear_cross_entropy=True, **HALF), counting() as kernels:
        assert_near(results(model), results(plain))
    assert kernels["moe_topk_softmax_forward"] == 2


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_lora_on_the_experts_matrices(family):
    peft = pytest.importorskip("peft")
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
    model, ids = peft.get_peft_model(families.build(family), config), tokens(2, 11)
    expected, _ = step(model, ids)
    with patch_transformers(model, **HALF):
        got, kernels = step(model, ids)
    assert_near(got, expected)
    assert kernels["moe_experts_backward"] == (2 if family == "gpt_oss" else 1)
