"""The table of operators, and the choice between an operator's kernel and its PyTorch reference."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ._bootstrap import process, runtime
from ._bootstrap.environment import flag
from ._bootstrap.problem import Problem
from ._chips import compute_unit
from ._samples import Samples

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    reference: Callable[..., Any]
    # The names in torch.ops.mindspeed_ops that it runs.
    kernels: tuple[str, ...]
    # Keyword arguments of one small call. `doctor` and the tests that cover every operator run it.
    sample: Callable[[Samples], dict[str, Any]]
    # The types of sample that have a kernel.
    dtypes: tuple[torch.dtype, ...]
    # The relative error that its results may have, where that is more than their rounding.
    tolerance: float


OPERATORS: dict[str, Operator] = {}
_warned: set[tuple[str, str]] = set()
_warned_lock = threading.Lock()


def operator(
    reference: Callable[..., Any],
    kernels: tuple[str, ...],
    sample: Callable[[Samples], dict[str, Any]],
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16, torch.float32),
    tolerance: float = 0,
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS[function.__name__] = Operator(function, reference, kernels, sample, dtypes, tolerance)
        return function

    return register


def load_problem(name: str) -> Problem | None:
    return next(filter(None, map(runtime.problem_of, OPERATORS[name].kernels)), None)


@functools.cache
def device_problem(device_type: str, index: int | None) -> Problem | None:
    """Asks the device for its name, so it runs at the first call and not at import."""
    assert runtime.manifest is not None
    target = runtime.manifest.target
    if device_type not in (runtime.manifest.device, "meta"):
        remedy = "Build with SOC_VERSION set to your chip." if device_type == "npu" else "Move them there."
        return Problem(
            f"the tensors are on {device_type}, and this {target} wheel has kernels for {runtime.manifest.device}",
            remedy,
        )
    if device_type == "npu" and compute_unit(chip := torch.get_device_module("npu").get_device_name(index)) != target:
        return Problem(f"the wheel was built for {target}, and the chip is {chip}", f"Build with SOC_VERSION={chip}.")
    return None


@functools.cache
def _kernel_problem(name: str, device_type: str, index: int | None) -> Problem | None:
    return load_problem(name) or device_problem(device_type, index)


def _choose_kernel(name: str, device_type: str, index: int | None, limit: str | None) -> bool:
    problem = _kernel_problem(name, device_type, index)
    if problem is None and limit is None:
        return True
    reason = str(problem) if problem else f"{limit}."
    if flag("MINDSPEED_OPS_STRICT"):
        raise RuntimeError(
            f"{name} has no kernel for this call, and MINDSPEED_OPS_STRICT is set: {reason}"
        ) from problem
    with _warned_lock:
        is_news = (name, reason) not in _warned
        _warned.add((name, reason))
    if is_news:
        warnings.warn(f"{name} runs its PyTorch reference: {reason}", RuntimeWarning, stacklevel=4)
    return False


# torch.compiler.assume_constant_result does the same, and imports all of Dynamo to do it.
_choose_kernel._dynamo_marked_constant = True  # type: ignore[attr-defined]


def has_kernel(name: str, x: torch.Tensor, *others: torch.Tensor | None, limit: str | None = None) -> bool:
    """False, after a warning, if the call must run the reference. `limit` names a limit that the call is past."""
    if any(tensor is not None and tensor.dtype == torch.float64 for tensor in (x, *others)):
        limit = "the kernels take bfloat16, float16 and float32, and this call has float64"
    return _choose_kernel(name, x.device.type, x.device.index, limit)


def _first_time(key: tuple[str, str]) -> bool:
    """A reload runs the operators' modules again, and PyTorch takes each registration once."""
    done: set[tuple[str, str]] = process.setdefault("registered", set())
    is_first = key not in done
    done.add(key)
    return is_first


def register_gradient(
    forward: str, backward: str, setup_context: Callable[..., None], differentiate: Callable[..., Any]
) -> None:
    """Makes the kernel `forward` differentiable, once: differentiating `backward` raises."""

    def refuse(*_: object) -> None:
        raise RuntimeError(f"mindspeed_ops: {backward} has no gradient of its own, so there is no double backward")

    if forward in runtime.operators and backward in runtime.operators and _first_time(("gradient", forward)):
        torch.library.register_autograd(f"mindspeed_ops::{forward}", differentiate, setup_context=setup_context)
        torch.library.register_autograd(f"mindspeed_ops::{backward}", refuse)


def publish(function: Callable[..., Any], signature: str) -> None:
    """Offers a Python operator in torch.ops.mindspeed_ops under its own name, on every target."""
    name = function.__name__
    if not _first_time(("published", name)):
        return
    if hasattr(torch.ops.mindspeed_ops, name):
        problem = Problem(f"another package has defined torch.ops.mindspeed_ops.{name}", f"Call mindspeed_ops.{name}.")
        warnings.warn(f"mindspeed_ops: {runtime.report(problem)}", RuntimeWarning, stacklevel=2)
        return
    torch.library.define(f"mindspeed_ops::{name}", signature)
    torch.library.impl(f"mindspeed_ops::{name}", "CompositeImplicitAutograd", function)
