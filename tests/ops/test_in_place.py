"""The rules for every argument that changes in place."""

import itertools

import pytest
import torch
from every_operator import every_in_place, kernel_calls, plain, sample, targets_of, through_torch_ops
from harness import DEVICE, assert_same, lay_out
from hypothesis import given, settings
from hypothesis import strategies as st

import mindspeed_ops
from mindspeed_ops._core.operators import OPERATORS


def untracked(name):
    return {key: value.detach() if torch.is_tensor(value) else value for key, value in plain(sample(name)).items()}


def float_targets(name):
    return [key for key in targets_of(name) if untracked(name)[key].is_floating_point()]


@every_in_place
def test_the_schema_names_what_the_sample_changes(name):
    written = [argument.name for argument in through_torch_ops(name)._schema.arguments if argument.is_write]
    assert sorted(written) == sorted(targets_of(name))


@every_in_place
def test_a_leaf_that_requires_a_gradient_is_refused_by_name(name):
    for key, handler in itertools.product(float_targets(name), (ValueError, RuntimeError)):
        arguments = untracked(name)
        with pytest.raises(handler, match=rf"^{name}\b.* {key} ") as caught:
            OPERATORS[name].function(**arguments | {key: arguments[key].requires_grad_()})
        assert caught.type is mindspeed_ops.InPlaceError
        assert_same([arguments[key].detach()], [untracked(name)[key]])


@every_in_place
def test_the_old_gradient_does_not_flow_through_what_a_kernel_has_overwritten(name):
    kernel, args, kwargs = next(call for call in kernel_calls(name) if call[0]._schema.is_mutable)
    args = [argument.detach() if torch.is_tensor(argument) else argument for argument in args]
    index = next(i for i, argument in enumerate(kernel._schema.arguments) if argument.is_write)
    for view in (lambda tensor: tensor[0], lambda tensor: tensor[0].clone()):
        leaf = args[index][None].clone().requires_grad_()
        target, upstream = view(leaf.clone()), args[index]
        kernel(*args[:index], target, *args[index + 1 :], **kwargs)
        if OPERATORS[name].overwrites:
            with pytest.raises(RuntimeError, match="is not implemented"):
                torch.autograd.grad(target, leaf, upstream)
        else:
            expected = getattr(mindspeed_ops.reference, name)(leaf.cpu().float()[0], *(x.cpu() for x in args[1:3]))
            got, wanted = (torch.autograd.grad(y, leaf, upstream.to(y))[0].cpu() for y in (target, expected))
            torch.testing.assert_close(got, wanted)


@every_in_place
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_lazily_negated_target_is_refused_and_such_an_input_is_read_rightly(name, mode):
    if DEVICE != "cpu":
        pytest.skip("resolving the negative bit is one of PyTorch's operators")
    for function in (OPERATORS[name].function, through_torch_ops(name)):
        key, arguments, expected = float_targets(name)[0], untracked(name), untracked(name)
        inputs = {k: (-v)._neg_view() for k, v in arguments.items() if torch.is_tensor(v) and k not in targets_of(name)}
        with mode():
            with pytest.raises(ValueError, match=f"{key} changes in place, and must not be lazily negated"):
                function(**arguments | {key: arguments[key]._neg_view()})
            function(**arguments | inputs)
            function(**expected)
        assert_same([arguments[key]], [expected[key]])


@every_in_place
def test_a_target_whose_elements_overlap_is_refused_by_name(name):
    for key in targets_of(name):
        arguments = untracked(name)
        target = arguments[key]
        for strides in ([0] * target.dim(), [*[2] * (target.dim() - 1), 1]):
            with pytest.raises(ValueError, match=f"^{name}: {key} changes in place, and its elements must not share"):
                OPERATORS[name].function(**arguments | {key: target.as_strided(target.shape, strides)})
        assert_same([target], [untracked(name)[key]])


@every_in_place
def test_autograd_notices_the_change(name):
    arguments = untracked(name)
    before = [arguments[key]._version for key in targets_of(name)]
    OPERATORS[name].function(**arguments)
    assert all(arguments[key]._version > version for key, version in zip(targets_of(name), before, strict=True))


def test_a_factor_may_be_another_slice_of_the_result_but_no_part_of_it():
    whole, b = lay_out(torch.ones(512, 1088, dtype=torch.bfloat16)), lay_out(torch.ones(1024, 64, dtype=torch.bfloat16))
    d = whole[:, :1024]
    with pytest.raises(ValueError, match="bf16_gemm_nt: d changes in place, and must share no memory with a"):
        mindspeed_ops.bf16_gemm_nt(d[:, :64], b, d)
    mindspeed_ops.bf16_gemm_nt(whole[:, 1024:], b, d)
    assert d.cpu().eq(64).all()


views = st.tuples(st.integers(0, 30), st.integers(0, 12), st.integers(0, 12))


@settings(max_examples=400)
@given(views, views, st.integers(1, 4), st.integers(1, 4))
def test_exactly_the_views_that_share_a_byte_are_refused(first, second, rows, cols):
    def view(storage, offset, *strides):
        return storage.as_strided((rows, cols), strides, offset)

    written, read = (view(torch.arange(128), *layout).flatten().tolist() for layout in (first, second))
    storage, b = lay_out(torch.ones(128, dtype=torch.bfloat16)), lay_out(torch.ones(cols, cols, dtype=torch.bfloat16))
    if len(set(written)) < len(written) or set(written) & set(read):
        with pytest.raises(ValueError, match="d changes in place"):
            mindspeed_ops.bf16_gemm_nn(view(storage, *second), b, view(storage, *first))
    else:
        mindspeed_ops.bf16_gemm_nn(view(storage, *second), b, view(storage, *first))
        assert storage.cpu().tolist() == [cols if index in written else 1 for index in range(128)]
