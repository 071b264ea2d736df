"""The losses over two shares of a vocabulary, beside the whole. Started on two ranks by test_sharded_loss.py."""

import contextlib
import itertools
import math
import sys

import pytest
import softmax_oracle
import torch
from harness import assert_accurate, assert_same, randn, rms
from torch import distributed
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import mindspeed_ops
from mindspeed_ops import fused_cross_entropy, linear_cross_entropy, reference, sim

distributed.init_process_group("gloo")
GROUP, RANK = distributed.group.WORLD, distributed.get_rank()
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
REDUCTIONS = ("mean", "sum", "none")
torch.manual_seed(0)


def labels_for(shape, classes):
    labels = torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.2, -100)
    edges = torch.tensor([0, classes // 2 - 1, classes // 2, classes - 1])[: labels.numel()]
    labels.view(-1)[:4] = edges
    return labels


def oracle(logits, labels, reduction):
    losses = functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none").view(labels.shape)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / max(int((labels >= 0).sum()), 1)}[reduction]


def step(function, *values):
    leaves = [value.detach().requires_grad_() for value in values]
    loss = function(*leaves)
    upstream = 3 + torch.arange(loss.numel()).cos().view(loss.shape)
    return [loss.detach(), *torch.autograd.grad(loss, leaves, upstream.to(loss.dtype))]


def assert_same_on_both_ranks(tensor):
    both = [torch.empty_like(tensor) for _ in range(2)]
    distributed.all_gather(both, tensor)
    assert_same(both[:1], both[1:])


def check_logits(function, logits, labels, reduction, group=GROUP):
    share = logits.chunk(2, -1)[RANK]
    loss, gradient = step(lambda x: function(x, labels, -100, reduction, group), share)
    exact_loss, exact = step(lambda x: oracle(x, labels, reduction), logits.double())
    assert_accurate(loss, exact_loss)
    assert_accurate(gradient, exact.chunk(2, -1)[RANK])
    assert_same_on_both_ranks(loss)
    torch.testing.assert_close(loss, fused_cross_entropy(logits, labels, reduction=reduction))


def check_head(function, tokens, width, classes, dtype, reduction):
    hidden, weight = randn(tokens, width, dtype=dtype), (randn(classes, width) / width**0.5).to(dtype)
    labels = labels_for([tokens], classes)
    got = step(lambda *x: function(*x, labels, -100, reduction, 16, GROUP), hidden, weight.chunk(2)[RANK])
    exact = step(lambda x, w: oracle(x @ w.t(), labels, reduction), hidden.double(), weight.double())
    assert_accurate(got[0], exact[0])
    for gradient, wanted in zip(got[1:], [exact[1], exact[2].chunk(2)[RANK]], strict=True):
        assert gradient.dtype == dtype
        assert rms(gradient.double() - wanted) <= 2 * rms(wanted.to(dtype).double() - wanted)
    assert_same_on_both_ranks(got[0])
    assert_same_on_both_ranks(got[1])
    torch.testing.assert_close(got[0], linear_cross_entropy(hidden, weight, labels, reduction=reduction))


for function, checked in [
    (fused_cross_entropy, False),
    (fused_cross_entropy, True),
    (reference.fused_cross_entropy, False),
]:
    with sim.checked() if checked else contextlib.nullcontext():
        for (shape, dtype), reduction in itertools.product(
            [((3, 70, 102), BF16), ((6, 16402), FP32), ((9, 1200), FP16), ((0, 8), BF16)], REDUCTIONS
        ):
            check_logits(function, (2 * randn(*shape)).to(dtype), labels_for(shape[:-1], shape[-1]), reduction)
        for classes in (40, 16402):
            logits = randn(3, classes)
            logits[0, : classes // 2] = logits[1, classes // 2 :] = -math.inf
            logits[2] += 1e6
            check_logits(function, logits, torch.tensor([classes - 1, 0, 7]), "none")
for function, reduction in itertools.product([linear_cross_entropy, reference.linear_cross_entropy], REDUCTIONS):
    for sizes in [(37, 24, 514, BF16), (37, 24, 514, FP16), (20, 128, 16416, BF16)]:
        check_head(function, *sizes, reduction)
print("two ranks match one")


def check_softmax(ours, exactly, leaves, dims, upstream):
    """`dims` are those along which each leaf is sharded."""

    def own(tensor, dim):
        return tensor if dim is None else tensor.chunk(2, dim)[RANK]

    results, gradients = softmax_oracle.step(ours, list(map(own, leaves, dims)), upstream)
    expected, exact = softmax_oracle.step(exactly, [leaf.double() for leaf in leaves], upstream)
    for got, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(got.to(wanted.dtype), wanted, rtol=1e-5, atol=1e-6)
        assert_same_on_both_ranks(got)
    for got, wanted, dim in zip(gradients, exact, dims, strict=True):
        softmax_oracle.assert_within(got, own(wanted, dim), max(torch.finfo(leaves[0].dtype).eps, 1e-5))


def check_post_training(ops, classes):
    picks, options = labels_for([9, 3], classes), {"process_group": GROUP, "temperature": 0.7}
    picks[5] = -100
    upstream, logits = [randn(9, 3), randn(9)], 2 * randn(9, classes)
    # One share of -inf, a tie between the shares, and a confident token.
    logits[6, : classes // 2], picks[6] = -math.inf, classes - 1
    logits[7, [3, classes - 3]], logits[8, classes - 1], picks[8, 0] = 12, 30, classes - 1
    check_softmax(
        lambda x: ops.fused_log_probs(x, picks, return_statistics=True, **options),
        lambda x: softmax_oracle.log_probs(x, picks, 0.7),
        *([logits], [1], upstream),
    )
    head, teacher = (
        [*softmax_oracle.head_of((9,), 24, classes), randn(classes)],
        softmax_oracle.head_of((9,), 8, classes),
    )
    options |= {"chunk_size": 5, "softcap": 6.0}
    check_softmax(
        lambda x, w, bias: ops.linear_log_probs(x, w, picks, bias=bias, return_statistics=True, **options),
        lambda *given: softmax_oracle.log_probs(softmax_oracle.logits_of(*given, softcap=6.0), picks, 0.7),
        *(head, [None, 0, 0], upstream),
    )
    share, whole = (teacher[0], teacher[1].chunk(2)[RANK]), teacher[0].double() @ teacher[1].double().t()
    for beta in (0.0, 0.3, 1.0):
        check_softmax(
            lambda x, w, bias, b=beta: ops.linear_divergence(x, w, *share, beta=b, bias=bias, **options),
            lambda *x, b=beta: softmax_oracle.divergence(softmax_oracle.logits_of(*x, softcap=6.0), whole, b, 0.7),
            *(head, [None, 0, 0], upstream[1:]),
        )


check_post_training(reference, 514)
check_post_training(mindspeed_ops, 66002)
with sim.checked():
    check_post_training(mindspeed_ops, 514)
print("so do the log-probabilities and divergences")


def check_verl():
    """As its Megatron workers call them, with the sum of hidden's gradient that sequence parallelism makes."""
    from verl.models.mcore.model_forward_fused import linear_cross_entropy
    from verl.utils.megatron import tensor_parallel

    def fused(hidden, weight):
        hidden.register_hook(lambda part: distributed.all_reduce(whole := part.clone()) or whole)
        return linear_cross_entropy(hidden, weight, labels, 0.7, "none", GROUP)

    def unfused(x):
        return tensor_parallel.vocab_parallel_log_probs_from_logits(x, labels), tensor_parallel.vocab_parallel_entropy(
            x
        )

    labels, upstream = torch.randint(514, (1, 9)), [randn(9), randn(9)]
    check_softmax(
        fused,
        lambda x, w: softmax_oracle.log_probs(x[:, 0] @ w.t(), labels[0], 0.7)[:2],
        *(softmax_oracle.head_of((9, 1), 24, 514), [None, 0], upstream),
    )
    upstream = [each[None] for each in upstream]
    check_softmax(unfused, lambda x: softmax_oracle.log_probs(x, labels)[:2], [randn(1, 9, 514)], [2], upstream)


sys.path.insert(0, sys.argv[1])
with mindspeed_ops.provide("verl"):
    check_verl()
print("verl's calls work")

logits, labels = randn(9, 40), labels_for([9], 40)
check_logits(torch.ops.mindspeed_ops.fused_cross_entropy, logits, labels, "mean", GROUP.group_name)
check_logits(lambda *given: checkpoint(fused_cross_entropy, *given, use_reentrant=False), logits, labels, "mean")
for loss_of, head in [
    (fused_cross_entropy, linear_cross_entropy),
    (reference.fused_cross_entropy, reference.linear_cross_entropy),
]:
    check_logits(torch.compile(loss_of, fullgraph=True, backend="aot_eager"), logits, labels, "mean")
    check_head(torch.compile(head, fullgraph=True, backend="aot_eager"), 20, 24, 514, BF16, "mean")
    own, of_share = logits.chunk(2, -1)[RANK], lambda x, f=loss_of: f(x, labels, process_group=GROUP)
    torch.testing.assert_close(4 * torch.func.grad(of_share)(own), step(of_share, own)[1])
    leaf = own.clone().requires_grad_()
    with pytest.raises(RuntimeError, match=r"double backward|differentiate twice"):
        torch.autograd.grad(of_share(leaf).square(), leaf, create_graph=True)[0].square().sum().backward()
print("they compile")

with torch.profiler.profile(record_shapes=True) as profile:
    fused_cross_entropy(randn(9, 5000), labels, process_group=GROUP)
sent = [event.input_shapes[0] for event in profile.events() if event.name.startswith("_c10d_functional::all_")]
assert sent == [[2], [1, 3, 9]], sent

for function in (fused_cross_entropy, reference.fused_cross_entropy):
    with pytest.raises(ValueError, match="must have as many classes, got 20 on rank 0 and 21 on rank 1"):
        function(randn(9, 20 + RANK), labels, process_group=GROUP)
    with pytest.raises(ValueError, match="must have as many labels, got 8 on rank 0 and 9 on rank 1"):
        function(randn(8 + RANK, 20), labels[: 8 + RANK], process_group=GROUP)
    with pytest.raises(ValueError, match=r"labels must be from 0 to 39 or .*, got 40"):
        function(randn(1, 20), torch.tensor([40]), process_group=GROUP)
    with pytest.raises(TypeError, match=r"process_group must be a ProcessGroup that this rank is in, .* got int"):
        function(logits, labels, process_group=distributed.GroupMember.NON_GROUP_MEMBER)
for function in (mindspeed_ops.linear_divergence, reference.linear_divergence):
    with pytest.raises(ValueError, match="must have as many tokens, got 8 on rank 0 and 9 on rank 1"):
        function(*softmax_oracle.head_of((8 + RANK,), 8, 20) * 2, process_group=GROUP)
alone = [distributed.new_group([rank]) for rank in range(2)][RANK]
assert_same([fused_cross_entropy(logits, labels, process_group=alone)], [fused_cross_entropy(logits, labels)])
print("bad shares are refused")
distributed.destroy_process_group()
