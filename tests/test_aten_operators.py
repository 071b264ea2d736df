"""The operators of PyTorch that ours call beside their kernels. The binding and the Python are the same on an NPU."""

import pytest
import torch
from every_operator import sample
from harness import DEVICE, lay_out, randn

import mindspeed_ops as ops
from mindspeed_ops._core.operators import OPERATORS
from mindspeed_ops._core.samples import run_sample

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="torch_npu's operators call further ones of their own")

# These allocate or describe memory, and launch nothing.
VIEWS = """
    as_strided detach detach_ empty expand flatten lift_fresh mT narrow permute promote_types reshape resolve_conj
    resolve_neg select slice squeeze t transpose unflatten unsqueeze view
"""
# op-plugin has an aclnn operator for each of these, or for what it is made of. Look up any that you add.
KERNELS = """
    __and__ add arange argmax clamp clone constant_pad_nd contiguous copy_ cumsum fill_ ge index_add index_put_
    index_select logical_and lt mul ne new_zeros ones_like pad scatter sum to where
"""
# Integer shifts, sorts and searches are not among them: like this one, they would run on the slow AI CPU.
ON_THE_AI_CPU = ("cumsum", "long int")


def aten_calls(function):
    """The name and the input types of each outermost call, also of those that the binding makes."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        function()

    def is_outermost(event):
        return event.cpu_parent is None or (
            not event.cpu_parent.name.startswith("aten::") and is_outermost(event.cpu_parent)
        )

    events = [event for event in profile.function_events if event.name.startswith("aten::") and is_outermost(event)]
    return {(event.name.removeprefix("aten::"), *event.input_dtypes[:1]) for event in events}


def assert_listed(calls):
    assert calls
    assert {call[0] for call in calls} - {*VIEWS.split(), *KERNELS.split()} == set()
    assert ON_THE_AI_CPU not in calls


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_forward_and_backward(name):
    arguments, upstream = sample(name), []
    run_sample(OPERATORS[name].function, arguments, upstream)
    assert_listed(aten_calls(lambda: run_sample(OPERATORS[name].function, arguments, upstream)))


def rarer_paths():
    x, weight, ids = randn(1, 9, 8), randn(4, 8), torch.tensor([[0, 0, 1, 1, 1, 1, 2, 2, 2]])
    mask, offsets, pool = torch.rand(3, 70) < 0.5, torch.tensor([0, 4, 9]), lay_out(randn(9, 8, 4), "transposed")
    words, step, slots = ops.blockmask_to_uint64(mask)[0], x[0, :2], torch.tensor([3, -1])
    q, gate, labels = torch.rand(1, 9, 1, 20).bfloat16(), torch.rand(1, 9, 1), ids[0]
    decay, decays = -gate, -q
    head, upstream = sample("linear_log_probs") | {"bias": randn(1001).requires_grad_()}, randn(2, 5)
    return {
        "packing a mask": lambda: ops.blockmask_to_uint64(mask),
        "unpacking a mask": lambda: ops.uint64_to_bool(words, 70),
        "packing lists": lambda: ops.topk_to_uint64(ids, 500, 64),
        "labels beside offsets": lambda: ops.causal_conv1d(x, weight, cu_seqlens=offsets, seq_idx=ids),
        "a strided pool": lambda: ops.causal_conv1d_update(step, pool, weight, state_indices=slots),
        "odd heads": lambda: ops.chunk_gated_delta_rule(q, q, q, decay, gate),
        "an idle tail": lambda: ops.chunk_kda(q, q, q, decays, gate, cu_seqlens=offsets[:2], use_graph=True),
        "a head's bias": lambda: run_sample(ops.linear_log_probs, head, [upstream] * 2),
        "a loss": lambda: ops.fused_cross_entropy(x[0], labels),
    }


@pytest.mark.parametrize("name", list(rarer_paths()) if DEVICE == "cpu" else [])
def test_a_path_that_no_sample_takes(name):
    assert_listed(aten_calls(rarer_paths()[name]))
