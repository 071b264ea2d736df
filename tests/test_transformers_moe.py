"""The router and the experts of a patched model."""

import copy

import pytest
import torch
from harness import DEVICE
from qwen import HALF, MOE_FAMILIES, SPARSE, assert_near, build, counting, gradients, tokens
from torch._subclasses import FakeTensorMode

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
    assert (kernels["moe_topk_softmax_backward"], kernels["grouped_matmul_backward"]) == (1, 2)


@pytest.mark.parametrize(
    ("count", "kernel", "tolerance"),
    [(1, "moe_w13", 1e-5), (16, "moe_w13", 1e-5), (17, "grouped_matmul_forward", 3e-3)],
)
@torch.no_grad()
def test_the_token_count_picks_the_kernel_without_gradients(count, kernel, tolerance):
    block, hidden = block_of(), 4 * torch.randn(1, count, 48).to(DEVICE)
    expected = block(hidden)
    with patch_transformers(block, **HALF), counting() as kernels:
        assert_near([block(hidden)], [expected], tolerance)
    assert set(kernels) & {"moe_w13", "grouped_matmul_forward"} == {kernel}


@pytest.mark.parametrize("absent", [6, -1])
@pytest.mark.parametrize(("repeats", "training"), [(1, False), (1, True), (4, False)])
def test_experts_on_another_rank_add_nothing(absent, repeats, training):
    block, hidden = block_of(), torch.randn(5 * repeats, 48).to(DEVICE).requires_grad_()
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
    assert kernels["grouped_matmul_forward" if training or repeats > 1 else "moe_w2_reduce"]


def test_nothing_reads_a_tensor_on_the_host():
    """A fake tensor has no contents, so anything that would wait for a device raises."""
    block = block_of()
    with patch_transformers(block, **HALF), FakeTensorMode(allow_non_fake_inputs=True), counting() as kernels:
        hidden = torch.empty(1, 5, 48, device=DEVICE, requires_grad=True)
        torch.autograd.grad(block(hidden).sum(), hidden)
        with torch.no_grad():
            block(hidden)
    assert (kernels["grouped_matmul_backward"], kernels["moe_w13"]) == (2, 1)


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
