"""The group "verl", called as verl calls it. sharded_loss_worker.py has the calls that take a process group."""

import importlib
import sys

import pytest
import softmax_oracle as oracle
import torch
from harness import assert_accurate, randn
from processes import TARGET, python
from softmax_oracle import assert_within, head_of, step
from verl_paths import lay_out_verl

import mindspeed_ops

pytestmark = pytest.mark.skipif(TARGET != "host", reason="these run on CPU tensors")
BF16 = torch.bfloat16


@pytest.fixture
def verl(tmp_path, monkeypatch):
    """Gives one of verl's modules. The group comes after they have loaded, and have imported each other's names."""
    monkeypatch.syspath_prepend(lay_out_verl(tmp_path))
    importlib.import_module("verl.models.mcore.model_forward_fused")
    with mindspeed_ops.provide("verl"):
        yield lambda name: importlib.import_module(f"verl.{name}")
    for name in [name for name in sys.modules if name.partition(".")[0] == "verl"]:
        del sys.modules[name]


def compare(ours, exactly, leaves, upstream):
    results, gradients = step(ours, leaves, upstream)
    expected, exact = step(exactly, [leaf.double() for leaf in leaves], upstream)
    for got, wanted in zip(results, expected, strict=True):
        assert_accurate(got, wanted)
    for got, wanted in zip(gradients, exact, strict=True):
        assert_within(got, wanted, 1e-2)
    return [result.dtype for result in results]


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_the_fused_head_under_fsdp(verl, dtype):
    head, labels = verl("utils.experimental.torch_functional").FusedLinearForPPO(), torch.randint(300, (2, 7))
    leaves = [value.to(dtype) for value in head_of((2, 7), 16, 300)]

    @torch.autocast("cpu", BF16)
    def ours(hidden, weight):
        return head.forward(hidden_states=hidden, vocab_weights=weight, input_ids=labels, temperature=0.7)

    def exactly(*given):
        return oracle.log_probs(oracle.logits_of(*given), labels, 0.7)[:2]

    assert compare(ours, exactly, leaves, [randn(2, 7), randn(2, 7, dtype=dtype)]) == [torch.float32, dtype]
    assert head.forward(*(leaf.float() for leaf in leaves), labels) == "theirs"


@pytest.mark.parametrize("reduction", ["none", "sum", "Mean"])
def test_the_fused_head_under_megatron_gives_flat_results(verl, reduction):
    function, labels = verl("models.mcore.model_forward_fused").linear_cross_entropy, torch.randint(300, (1, 9))

    def exactly(hidden, weight):
        log_probs, entropy = oracle.log_probs(hidden[:, 0] @ weight.t(), labels[0], 0.7)[:2]
        return {"none": log_probs, "sum": log_probs.sum(), "Mean": log_probs.mean()}[reduction], entropy

    leaves, upstream = head_of((9, 1), 16, 300), [randn(*[9] * (reduction == "none")), randn(9)]
    compare(lambda *head: function(*head, labels, 0.7, reduction), exactly, leaves, upstream)
    with pytest.raises(ValueError, match="reduction must be one of 'mean', 'sum', 'none', got 'max'"):
        function(*leaves, labels, 0.7, "max")


def test_the_functions_of_given_logits(verl):
    module, labels = verl("utils.torch_functional"), torch.randint(300, (14,))

    def ours(x):
        return module.logprobs_from_logits(logits=x, labels=labels, inplace_backward=True), module.entropy_from_logits(
            x
        )

    compare(ours, lambda x: oracle.log_probs(x, labels)[:2], [randn(14, 300, dtype=BF16)], [randn(14), randn(14)])


@pytest.mark.slow
def test_a_worker_gets_the_group_from_the_external_module(tmp_path):
    code = """
        import torch
        from verl.utils.torch_functional import entropy_from_logits
        print(round(entropy_from_logits(torch.zeros(1, 8)).exp().item(), 4))
    """
    environment = {"PYTHONPATH": lay_out_verl(tmp_path), "VERL_USE_EXTERNAL_MODULES": "mindspeed_ops.compat.verl"}
    assert python(code, env=environment).stdout == "8.0\n"
