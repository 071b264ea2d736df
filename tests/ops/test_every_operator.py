"""The rules that all operators share. An operator joins these tests through its sample call."""

import inspect
import warnings

import pytest
import torch
from harness import DEVICE, KernelCalls, assert_agree, assert_same
from torch.utils.checkpoint import checkpoint

import mindspeed_ops
from mindspeed_ops._dispatch import OPERATORS
from mindspeed_ops._samples import InPlace, Samples, run_sample

pytestmark = pytest.mark.parametrize("name", OPERATORS)


def sample(name, dtype=torch.bfloat16, device=DEVICE):
    return OPERATORS[name].sample(Samples(device, dtype))


def run(name, function=None, **options):
    return run_sample(function or OPERATORS[name].function, sample(name, **options))


def kernel_calls(name):
    with KernelCalls() as recorder:
        run(name)
    assert recorder.calls, "no kernel ran"
    return recorder.calls


def test_it_is_exported_with_the_signature_of_its_reference(name):
    assert getattr(mindspeed_ops, name) is OPERATORS[name].function
    assert inspect.signature(OPERATORS[name].function) == inspect.signature(OPERATORS[name].reference)


def test_the_kernel_agrees_with_the_reference(name):
    operator = OPERATORS[name]
    for dtype in operator.dtypes:
        expected = run(name, operator.reference, dtype=dtype, device="cpu")
        assert_agree(run(name, dtype=dtype), expected, operator.tolerance)
        with pytest.raises(AssertionError, match="differs from the reference by 1 of its size"):
            assert_agree([torch.zeros_like(result) for result in expected], expected, operator.tolerance)


def test_the_same_bits_at_any_thread_count(name):
    threads, expected = torch.get_num_threads(), run(name)
    try:
        for count in (1, 3, 7):
            torch.set_num_threads(count)
            assert_same(run(name), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.compiler
@pytest.mark.builtins
def test_opcheck(name):
    checks = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    # opcheck refuses this one on npu tensors.
    checks += ["test_autograd_registration"] if DEVICE == "cpu" else []
    for kernel, args, kwargs in kernel_calls(name):
        is_forward = kernel.__name__.partition(".")[0].endswith("_forward")
        args = [
            a.detach().requires_grad_(is_forward and a.is_floating_point()) if torch.is_tensor(a) else a for a in args
        ]
        assert set(torch.library.opcheck(kernel, tuple(args), kwargs, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.compiler
@pytest.mark.parametrize("dynamic", [False, True])
def test_fullgraph_compile(name, dynamic):
    torch.compiler.reset()
    backend = "inductor" if DEVICE == "cpu" else "aot_eager"
    compiled = torch.compile(OPERATORS[name].function, fullgraph=True, dynamic=dynamic, backend=backend)
    assert_same(run(name, compiled), run(name))


def test_autocast_changes_nothing(name):
    dtype = OPERATORS[name].dtypes[-1]
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        got = run(name, dtype=dtype)
    assert_same(got, run(name, dtype=dtype))


def test_activation_checkpointing(name):
    # As in a model, what changes in place and has a gradient is made inside the checkpoint.
    made = [key for key, value in sample(name).items() if isinstance(value, InPlace) and value.tensor.requires_grad]

    def layer(**arguments):
        return OPERATORS[name].function(**arguments | {key: arguments[key].clone() for key in made})

    def checkpointed(**arguments):
        return checkpoint(layer, use_reentrant=False, preserve_rng_state=False, **arguments)

    assert_same(run(name, checkpointed), run(name, layer))


def test_inference_mode_and_meta_tensors(name):
    expected = run(name)
    with torch.inference_mode():
        outputs = run(name)
    assert_same(outputs, expected[: len(outputs)])
    assert [(t.shape, t.dtype) for t in run(name, device="meta")] == [(t.shape, t.dtype) for t in expected]


@pytest.mark.skipif(DEVICE != "cpu", reason="an NPU has no float64")
def test_float64_runs_the_reference_and_warns_once(name, monkeypatch):
    with pytest.raises(RuntimeError, match=f"{name} has no kernel .* MINDSPEED_OPS_STRICT is set: .* float64"):
        run(name, dtype=torch.float64)
    monkeypatch.delenv("MINDSPEED_OPS_STRICT")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_same(run(name, dtype=torch.float64), run(name, OPERATORS[name].reference, dtype=torch.float64))
    assert [str(warning.message).partition(":")[0] for warning in caught] == [f"{name} runs its PyTorch reference"]
