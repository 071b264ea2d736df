"""What the tests over the table of operators share. An operator joins them through its sample call."""

import pytest
import torch
from harness import DEVICE, KernelCalls, as_tuple

from mindspeed_ops._bootstrap.problem import Problem
from mindspeed_ops._core.operators import OPERATORS
from mindspeed_ops._core.samples import InPlace, Samples, run_sample

NO_KERNELS = Problem("this test has taken the kernels away", "")


def sample(name, dtype=torch.bfloat16, device=DEVICE):
    return OPERATORS[name].sample(Samples(device, dtype))


def plain(arguments):
    """With a fresh copy of what changes in place."""
    return {key: value.tensor.clone() if isinstance(value, InPlace) else value for key, value in arguments.items()}


def run(name, function=None, **options):
    return run_sample(function or OPERATORS[name].function, sample(name, **options))


def kernel_calls(name):
    with KernelCalls() as recorder:
        run(name)
    assert recorder.calls, "no kernel ran"
    return recorder.calls


def keys_where(name, holds):
    return [key for key, value in sample(name, device="meta").items() if holds(value)]


def leaves_of(name):
    return keys_where(name, lambda value: getattr(getattr(value, "tensor", value), "requires_grad", False))


def targets_of(name):
    return keys_where(name, lambda value: isinstance(value, InPlace))


def of_leaves(name, function=None, **options):
    """The sample call as a function of the tensors that take gradients, and those tensors."""
    arguments, keys = plain(sample(name, **options)), leaves_of(name)
    copied = targets_of(name)

    def call(*leaves):
        given = {key: leaf.clone() if key in copied else leaf for key, leaf in zip(keys, leaves, strict=True)}
        results = as_tuple((function or OPERATORS[name].function)(**arguments | given))
        return tuple(result for result in results if result is not None and result.is_floating_point())

    return call, tuple(arguments[key].detach().requires_grad_() for key in keys)


def energy(results):
    """A scalar whose gradient differs from element to element, and does not depend on the results."""
    weights = [
        torch.arange(result.numel(), device=result.device).view(result.shape).float().cos() for result in results
    ]
    return sum(
        (result.to(weight.dtype if result.itemsize == 1 else result.dtype) * weight).sum()
        for result, weight in zip(results, weights, strict=True)
    )


def through_torch_ops(name):
    return getattr(torch.ops.mindspeed_ops, name).default


every_operator = pytest.mark.parametrize("name", OPERATORS)
every_differentiable = pytest.mark.parametrize("name", [name for name in OPERATORS if leaves_of(name)])
every_in_place = pytest.mark.parametrize("name", [name for name in OPERATORS if targets_of(name)])
