"""The rules that all operators share. An operator joins these tests through its sample call."""

import inspect
import warnings

import numpy as np
import pytest
import torch
from every_operator import NO_KERNELS, every_operator, kernel_calls, leaves_of, plain, run, sample
from harness import DEVICE, KernelCalls, assert_agree, assert_same
from torch.utils.checkpoint import checkpoint

import mindspeed_ops
from mindspeed_ops._core.dispatch import Call
from mindspeed_ops._core.kernels import overload_of
from mindspeed_ops._core.operators import OPERATORS
from mindspeed_ops._core.samples import InPlace, run_sample
from mindspeed_ops._core.tensors import TABLES

pytestmark = every_operator


def test_it_is_exported_with_the_signature_of_its_reference(name):
    assert getattr(mindspeed_ops, name) is OPERATORS[name].function
    assert inspect.signature(OPERATORS[name].function) == inspect.signature(getattr(mindspeed_ops.reference, name))


def test_its_reference_runs_no_kernel_and_leaves_the_next_call_its_own(name):
    with KernelCalls() as recorder:
        run(name, getattr(mindspeed_ops.reference, name), device="cpu")
    assert not {kernel._opname for kernel, _, _ in recorder.calls} & set(TABLES)
    assert {kernel._opname for kernel, _, _ in kernel_calls(name)} & set(OPERATORS[name].kernels)


def test_a_reference_takes_its_kernels_arguments_in_their_order(name, monkeypatch):
    chosen, choose = [], Call.choose
    monkeypatch.setattr(Call, "choose", lambda call, *given: chosen.append(given[0]) or choose(call, *given))
    run(name)
    assert chosen
    for function in chosen:
        parameters = inspect.signature(function).parameters.values()
        ours = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
        theirs = [argument.name for argument in overload_of(function.__name__)._schema.arguments]
        assert ours[: len(theirs)] == theirs[: len(ours)]


def test_the_kernel_agrees_with_the_reference(name):
    operator = OPERATORS[name]
    for dtype in operator.dtypes:
        expected = run(name, getattr(mindspeed_ops.reference, name), dtype=dtype, device="cpu")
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
    tracked = 0
    for kernel, args, kwargs in kernel_calls(name):
        # The arguments that took gradients in the sample call take them here.
        is_differentiated = (
            leaves_of(name) and any(torch.is_tensor(a) and a.requires_grad for a in args) and not tracked
        )
        args = [
            a.detach().requires_grad_(bool(is_differentiated) and a.requires_grad) if torch.is_tensor(a) else a
            for a in args
        ]
        tracked += bool(is_differentiated)
        if kernel._schema.is_mutable and is_differentiated:
            # opcheck would make a leaf of the argument that changes, so only the others take gradients.
            args[0] = args[0].detach()
        assert set(torch.library.opcheck(kernel, tuple(args), kwargs, test_utils=checks).values()) == {"SUCCESS"}
    assert tracked == bool(leaves_of(name))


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
            assert_same(
                run(name, dtype=torch.float64), run(name, getattr(mindspeed_ops.reference, name), dtype=torch.float64)
            )
    assert [str(warning.message).partition(":")[0] for warning in caught] == [f"{name} runs its PyTorch reference"]


@pytest.mark.builtins
def test_autocast_changes_nothing_in_the_reference_either(name):
    with torch.autocast(DEVICE, dtype=torch.bfloat16):
        got = run(name, getattr(mindspeed_ops.reference, name), dtype=torch.float32)
    assert_agree(
        got, [result.cpu() for result in run(name, getattr(mindspeed_ops.reference, name), dtype=torch.float32)]
    )


@pytest.mark.compiler
@pytest.mark.builtins
def test_a_call_that_runs_its_reference_compiles_to_one_graph(name, monkeypatch):
    monkeypatch.setattr(mindspeed_ops._core.dispatch, "_kernel_problem", lambda *_: NO_KERNELS)
    monkeypatch.delenv("MINDSPEED_OPS_STRICT")
    torch.compiler.reset()
    compiled = torch.compile(OPERATORS[name].function, fullgraph=True, backend="aot_eager")
    with pytest.warns(RuntimeWarning, match="taken the kernels away"):
        got = run(name, compiled, dtype=torch.float32)
    assert_agree(
        got, [result.cpu() for result in run(name, getattr(mindspeed_ops.reference, name), dtype=torch.float32)]
    )


def test_numpy_scalars_serve_as_numbers(name):
    signature = inspect.signature(OPERATORS[name].function).parameters
    given = {key: parameter.default for key, parameter in signature.items()} | sample(name)
    kinds = {"int": np.int64, "float": np.float32, "float | None": lambda _: np.float32(0.25)}
    scalars = {
        key: kinds[parameter.annotation](given[key])
        for key, parameter in signature.items()
        if parameter.annotation in kinds
    }
    got = run_sample(OPERATORS[name].function, sample(name) | scalars)
    assert_same(
        got, run_sample(OPERATORS[name].function, sample(name) | {key: value.item() for key, value in scalars.items()})
    )


def test_each_tensor_is_checked_and_named(name):
    arguments, annotations = plain(sample(name)), OPERATORS[name].function.__annotations__
    for key in [
        key for key, value in arguments.items() if torch.is_tensor(value) and "Sequence" not in annotations[key]
    ]:
        with torch.no_grad(), pytest.raises(TypeError, match=f"{name}: {key} must be a tensor, got list"):
            OPERATORS[name].function(**arguments | {key: [1]})


def test_a_kernel_refuses_a_meta_tensor_among_real_ones_and_a_type_that_it_would_misread(name):
    for kernel, args, kwargs in kernel_calls(name):
        tensors = [index for index, argument in enumerate(args) if torch.is_tensor(argument)]
        if kernel.__name__.startswith("dependence"):
            continue
        for index in tensors:
            changes = [(ValueError, "must be on", {"device": "meta"})] * (len(tensors) > 1)
            misread = torch.int32 if args[index].dtype == torch.uint8 else torch.uint8
            changes += [(TypeError, "must be", {"dtype": misread})] * (
                "gather" not in name or not args[index].is_floating_point()
            )
            for error, message, change in changes:
                wrong = [*args[:index], torch.empty_like(args[index], **change), *args[index + 1 :]]
                with torch.no_grad(), pytest.raises(error, match=message):
                    kernel(*wrong, **kwargs)


def test_a_kernel_refuses_a_tensor_of_another_rank(name):
    for kernel, args, kwargs in kernel_calls(name):
        tensors = [index for index, argument in enumerate(args) if torch.is_tensor(argument)]
        # A kernel that takes any leading dimensions notices only by the others.
        if len(tensors) < 2 or kernel.__name__.startswith(("dependence", "loss_scale", "moe_weight_gather")):
            continue
        for index in tensors:
            with torch.no_grad(), pytest.raises(ValueError, match="must have shape"):
                kernel(*args[:index], args[index][..., None], *args[index + 1 :], **kwargs)


@pytest.mark.compiler
@pytest.mark.builtins
def test_the_forced_reference_compiles_to_one_graph_with_no_kernel(name):
    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    function, targets = getattr(mindspeed_ops.reference, name), []
    torch.compiler.reset()
    got = run(name, torch.compile(function, fullgraph=True, backend=backend), device="cpu")
    assert_same(got, run(name, function, device="cpu"))
    assert targets and not {f"mindspeed_ops.{kernel}.default" for kernel in TABLES} & set(targets)
