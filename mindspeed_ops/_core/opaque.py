"""Runs a reference as one operator, whose backward runs it again.

A reference that reads an index tensor to cut its work cannot be traced, and the backward of one that multiplies
matrices would be narrowed by autocast. Elsewhere it stays plain PyTorch, which every transform understands.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .indices import is_traced
from .precision import no_autocast
from .torch_ops import is_new, library, parameters_of, results_of

Function = TypeVar("Function", bound=Callable[..., Any])


def _dense(results: Any) -> Any:
    """In the layout that the fake promises, and in memory of their own."""
    if isinstance(results, Tensor):
        return (
            results.clone(memory_format=torch.contiguous_format) if results._base is not None else results.contiguous()
        )
    return None if results is None else type(results)(map(_dense, results))


def _gradients(
    function: Callable[..., Any], upstream: Sequence[Tensor], wanted: Sequence[int], arguments: Sequence[Any]
) -> list[Tensor]:
    again, given = torch.is_grad_enabled(), list(arguments)
    with torch.enable_grad(), no_autocast(given[0]):
        for index in wanted:
            given[index] = given[index].view_as(given[index]) if again else given[index].detach().requires_grad_()
        results = function(*given)
        present = [result for result in (results if isinstance(results, tuple) else [results]) if result is not None]
        pairs = [pair for pair in zip(present, upstream, strict=True) if pair[0].requires_grad]
        inputs = [given[index] for index in wanted]
        if not pairs:
            return list(map(torch.zeros_like, inputs))
        outputs, seeds = zip(*pairs, strict=True)
        return list(torch.autograd.grad(outputs, inputs, seeds, create_graph=again, materialize_grads=True))


def _register(name: str, function: Callable[..., Any], fake: Callable[..., Any]) -> None:
    def complete(arguments: Sequence[Any]) -> dict[str, Any]:
        bound = inspect.signature(function).bind(*arguments)
        bound.apply_defaults()
        return bound.arguments

    def forward(*arguments: Any) -> Any:
        with no_autocast(arguments[0]):
            return _dense(function(*arguments))

    def backward(upstream: list[Tensor], wanted: list[int], *arguments: Any) -> list[Tensor]:
        # An operator's body starts with autograd switched off.
        keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
        with exclude(keys.AutogradFunctionality, False), exclude(keys.ADInplaceOrView, False), torch.no_grad():
            return [
                g.clone(memory_format=torch.contiguous_format)
                for g in _gradients(function, upstream, wanted, arguments)
            ]

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs))
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]

    def differentiate(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments = [c if t is None else t for t, c in zip(ctx.saved_tensors, ctx.constants, strict=True)]
        upstream = [gradient for gradient in gradients if gradient is not None]
        wanted = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]
        if is_traced(upstream[0]):
            results = getattr(torch.ops.mindspeed_ops, f"{name}_backward")(upstream, wanted, *arguments)
        else:
            results = _gradients(function, upstream, wanted, arguments)
        return tuple(map(dict(zip(wanted, results, strict=True)).get, range(len(ctx.needs_input_grad))))

    parameters = parameters_of(function)
    library.define(f"{name}({parameters}) -> {results_of(function)}")
    library.define(f"{name}_backward(Tensor[] upstream, int[] wanted, {parameters}) -> Tensor[]")
    library.impl(name, forward, "CompositeExplicitAutograd")
    library.impl(f"{name}_backward", backward, "CompositeExplicitAutograd")
    library.impl(name, lambda *arguments: fake(**complete(arguments)), "Meta")
    library.impl(
        f"{name}_backward", lambda _, wanted, *given: [given[i].new_empty(given[i].shape) for i in wanted], "Meta"
    )
    torch.library.register_autograd(f"mindspeed_ops::{name}", differentiate, setup_context=save, lib=library)


def _is_better_opaque(first: Tensor, always: bool) -> bool:
    if is_traced(first):
        return True
    # The operator has a backward and no other derivative.
    if (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or type(first).__name__ == "DTensor"
    ):
        return False
    return always or first.is_meta or torch.is_autocast_enabled(first.device.type)


def opaque(fake: Callable[..., Any], always: bool = False) -> Callable[[Function], Function]:
    """`fake` takes the arguments as keywords, and returns empty results. `always` serves as a checkpoint."""

    def decorate(function: Function) -> Function:
        name = f"reference_{function.__name__.lstrip('_')}"
        if is_new(name):
            _register(name, function, fake)
        operator = getattr(torch.ops.mindspeed_ops, name).default

        @functools.wraps(function)
        def run(*args: Any, **kwargs: Any) -> Any:
            first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
            if _is_better_opaque(first, always):
                return operator(*args, **kwargs)
            with no_autocast(first):
                return function(*args, **kwargs)

        return cast(Function, run)

    return decorate
