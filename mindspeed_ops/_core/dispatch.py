"""A call of an operator: checked against its family's table, and sent to the kernel or to the PyTorch reference."""

from __future__ import annotations

import functools
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from .._bootstrap import runtime
from .._bootstrap.environment import flag
from .._bootstrap.problem import Problem
from . import sharding as _sharding
from . import tally
from .chips import compute_unit
from .operators import OPERATORS
from .tensors import Tensors

Function = TypeVar("Function", bound=Callable[..., Any])
_warned: set[str] = set()
_warned_lock = threading.Lock()


class _Thread(threading.local):
    forces_reference = False
    needs_kernel = False


_thread = _Thread()


class InPlaceError(ValueError, RuntimeError):
    """An operator was asked to change a tensor in place, and autograd could not follow that."""


class NoKernelError(Exception):
    """Within `with_kernels`, no kernel serves a call."""


def outside_the_graph(function: Function) -> Function:
    """torch.compiler.assume_constant_result does the same, and imports all of Dynamo to do it.

    In torch 2.7 its arguments must be constants, so a function of any other object must be a method of that object.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@outside_the_graph
def warn_once(message: str, stacklevel: int) -> bool:
    with _warned_lock:
        is_news = message not in _warned
        _warned.add(message)
    if is_news:
        warnings.warn(message, RuntimeWarning, stacklevel=stacklevel + 1)
    return is_news


@outside_the_graph
def count_fallback(reason: str) -> bool:
    tally.fallbacks[reason] += 1
    return True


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
    if device_type != "npu":
        return None
    chip = torch.get_device_module("npu").get_device_name(index)
    if (unit := compute_unit(chip)) == target:
        return None
    remedy = f"Build with SOC_VERSION={chip}." if unit else "The kernels need an Atlas A2 or A3."
    return Problem(f"the wheel was built for {target}, and the chip is {chip}", remedy)


@functools.cache
def _kernel_problem(name: str, device: torch.device) -> Problem | None:
    return load_problem(name) or device_problem(device.type, device.index)


@outside_the_graph
def choose_kernel(name: str, device: torch.device, limit: str | None, stacklevel: int = 4) -> bool:
    """False, after a warning, if the call must run the reference. `limit` names a limit that the call is past."""
    if _thread.forces_reference:
        return False
    problem = _kernel_problem(name, device)
    if problem is None and limit is None:
        _sharding.register_once_loaded()
        tally.served[name] += 1
        return True
    reason = str(problem) if problem else f"{limit}."
    if flag("MINDSPEED_OPS_STRICT"):
        raise RuntimeError(
            f"{name} has no kernel for this call, and MINDSPEED_OPS_STRICT is set: {reason}"
        ) from problem
    message = f"{name} runs its PyTorch reference: {reason}"
    count_fallback(message)
    warn_once(message, stacklevel=stacklevel)
    return False


def with_reference(function: Function) -> Function:
    """The same function, in which every operator runs its reference and does not warn."""

    @functools.wraps(function)
    def forced(*args: Any, **kwargs: Any) -> Any:
        was_forced, _thread.forces_reference = _thread.forces_reference, True
        try:
            return function(*args, **kwargs)
        finally:
            _thread.forces_reference = was_forced

    forced.__module__ = "mindspeed_ops.reference"
    return cast(Function, forced)


def with_kernels(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls the function. An operator that would run its reference raises NoKernelError, and does not warn."""
    was_needed, _thread.needs_kernel = _thread.needs_kernel, True
    try:
        return function(*args, **kwargs)
    finally:
        _thread.needs_kernel = was_needed


@outside_the_graph
def _lacks_kernel(name: str, device: torch.device) -> bool:
    return _kernel_problem(name, device) is not None


class Call:
    def __init__(self, op: str, table: Tensors, /, **tensors: Any) -> None:
        """Raises unless the tensors obey the table. Give them in its order."""
        self.op = op
        self.sizes, self._type_limit = table.check(op, tensors, OPERATORS[op].optional)
        self._device = next(iter(tensors.values())).device
        for name in OPERATORS[op].overwrites:
            if tensors[name] is not None and tensors[name].requires_grad and torch.is_grad_enabled():
                raise InPlaceError(
                    f"{op} has no gradient, and {name} requires one: {name} changes in place with no gradient, "
                    "so call it under torch.no_grad()"
                )

    def has_kernel(self, limit: str | None = None, stacklevel: int = 4) -> bool:
        """False, after a warning, if the call must run the reference. `limit` is a reason of the caller's own."""
        if _thread.forces_reference:
            return False
        for size, least, most in OPERATORS[self.op].limits:
            if not least <= size.split(self.sizes)[0] <= most:
                limit = f"the kernels take {size.text} " + (f"from {least} to {most}" if least else f"up to {most}")
        if _thread.needs_kernel and (self._type_limit or limit or _lacks_kernel(self.op, self._device)):
            raise NoKernelError
        return choose_kernel(self.op, self._device, self._type_limit or limit, stacklevel)

    def choose(self, reference: Function, limit: str | None = None) -> Function:
        """The kernel that has the reference's name and signature, or the reference if this call has no kernel."""
        if not self.has_kernel(limit, stacklevel=5):
            return reference
        kernel: Function = getattr(torch.ops.mindspeed_ops, reference.__name__).default
        return kernel


def call_kernel_as(names: dict[str, str], kernel: Callable[..., None], *arguments: Any) -> None:
    """Only the binding can tell whether tensors overlap, and it says so by its own names. `names` are the caller's."""
    try:
        kernel(*arguments)
    except ValueError as error:
        raise ValueError(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))) from None
