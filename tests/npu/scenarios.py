"""Runs inside the rig, started by test_torch_npu.py. Every operator joins through its sample call."""

import pytest
import torch
from harness import assert_agree
from host_acl import counters, streams_held

import mindspeed_ops
from mindspeed_ops._core.operators import OPERATORS
from mindspeed_ops._core.samples import InPlace, Samples, run_sample

every_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)


@pytest.fixture(autouse=True)
def fresh_memory_holds_nan():
    """Overrides conftest's: filling would wait for the device, and this runtime poisons its memory itself."""
    yield
    for device in (1, 0):
        with torch.npu.device(device):
            # Asking for the stream sets it up. torch_npu's autograd aborts on a device that was entered and has none.
            torch.npu.current_stream().synchronize()
    torch.npu.empty_cache()


def expected(operator):
    return run_sample(
        getattr(mindspeed_ops.reference, operator.function.__name__), operator.sample(Samples("cpu", torch.bfloat16))
    )


def copy_of(value):
    if isinstance(value, InPlace):
        return InPlace(copy_of(value.tensor))
    return value.detach().clone().requires_grad_(value.requires_grad) if torch.is_tensor(value) else value


def staged_call(operator, device="npu:0"):
    """A forward and backward whose inputs and output gradients are on the device already."""
    arguments = operator.sample(Samples(device, torch.bfloat16))
    upstream = []
    run_sample(operator.function, arguments, upstream)
    with torch.npu.device(device):
        torch.npu.synchronize()
    return lambda: run_sample(operator.function, arguments, upstream)


@every_operator
def test_it_neither_copies_to_the_host_nor_waits(operator):
    call = staged_call(operator)
    before = counters()
    with streams_held():
        results = call()
        during = counters()
    assert (during["device_to_host_copies"], during["host_waits"]) == (
        before["device_to_host_copies"],
        before["host_waits"],
    )
    assert_agree(results, expected(operator), operator.tolerance)
    assert counters()["device_to_host_copies"] == before["device_to_host_copies"] + len(results)


@every_operator
def test_on_a_second_stream(operator):
    arguments = operator.sample(Samples("npu", torch.bfloat16))
    upstream = []
    run_sample(operator.function, arguments, upstream)
    torch.npu.synchronize()
    # The inputs are copied on the second stream, behind a long task. On any other stream a kernel would read poison.
    with torch.npu.stream(torch.npu.Stream()):
        long_task = torch.empty(2, 2**23, device="npu")
        with streams_held():
            long_task[0].copy_(long_task[1])
            copies = {name: copy_of(value) for name, value in arguments.items()}
            results = run_sample(operator.function, copies, upstream)
            del copies
        assert_agree(results, expected(operator), operator.tolerance)


@every_operator
def test_on_a_second_device(operator):
    call = staged_call(operator, "npu:1")
    before = counters()
    results = call()
    assert torch.npu.current_device() == 0
    with torch.npu.device(1):
        torch.npu.synchronize()
    assert counters()["tasks_on_1"] > before["tasks_on_1"]
    assert counters()["tasks_on_0"] == before["tasks_on_0"]
    assert {result.device.index for result in results} == {1}
    assert_agree(results, expected(operator), operator.tolerance)


@every_operator
def test_temporaries_may_be_reused_while_the_kernels_wait(operator):
    call = staged_call(operator)
    junk = torch.full((2**23,), float("nan")).npu()
    with streams_held():
        results = call()
        for size in (2**10, 2**13, 2**16, 2**19, 2**22, 2**23):
            junk[:size].clone()
        again = call()
    assert_agree(results + again, 2 * expected(operator), operator.tolerance)


@pytest.mark.parametrize(("cubes", "vectors", "blocks"), [(6, 48, 6), (24, 9, 4)])
def test_a_direct_launch_keeps_to_the_cores_of_its_stream(cubes, vectors, blocks):
    """Each block has its own rings, so the workspace counts them."""
    q = torch.randn(48, 256, 1, 64).bfloat16().npu()

    def attend():
        torch.npu.synchronize()
        before = torch.npu.memory_stats()["requested_bytes.all.allocated"]
        out = mindspeed_ops.flash_attn_func(q, q, q)
        results = out.nbytes + 4 * out[..., 0].numel()
        return out.cpu(), torch.npu.memory_stats()["requested_bytes.all.allocated"] - before - results

    expected, whole = attend()
    stream = torch.npu.Stream()
    torch.npu.set_stream_limit(stream, cubes, vectors)
    try:
        with torch.npu.stream(stream):
            got, limited = attend()
    finally:
        torch.npu.set_stream_limit(stream, 24, 48)
    assert torch.equal(got, expected)
    assert round(24 * limited / whole) == blocks


def test_tensors_on_two_devices():
    x, weight = torch.ones(2, 8).to("npu:0"), torch.ones(8).to("npu:1")
    with pytest.raises(ValueError, match="weight must be on npu:0 like x, got npu:1"):
        torch.ops.mindspeed_ops.norm_forward(x, weight=weight)


def test_a_first_phase_failure_raises_at_the_call_and_harms_nothing():
    x = torch.ones(1, 5, 8).npu()
    with streams_held(), pytest.raises(RuntimeError, match="status 161002: MindspeedCausalConv1d: tiling refused"):
        torch.ops.mindspeed_ops.causal_conv1d_forward(x, torch.empty(9, 8, device="npu"))
    assert mindspeed_ops.rms_norm(x, eps=0).cpu().eq(1).all()


def test_cpu_tensors_name_both_devices():
    with pytest.raises(RuntimeError, match="the tensors are on cpu, and this ascend910b wheel has kernels for npu"):
        mindspeed_ops.rms_norm(torch.ones(8))
