"""An operator's sample call: seeded inputs, and a run of it forward and backward."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class InPlace:
    """An argument that the call changes. Each run changes a copy, which counts as one of its outputs."""

    tensor: torch.Tensor


class Samples:
    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> None:
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def floats(
        self,
        *shape: int,
        dtype: torch.dtype | None = None,
        grad: bool = True,
        through: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
    ) -> torch.Tensor:
        """Normal values, passed `through` a function. They are drawn on the CPU, so every device gets the same."""
        values = torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32)
        return through(values).to(dtype or self._dtype).to(self._device).requires_grad_(grad)

    def indices(self, *values: int | list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cpu").to(self._device)


def run_sample(
    function: Callable[..., Any], arguments: dict[str, Any], upstream: list[torch.Tensor] | None = None
) -> list[torch.Tensor]:
    """The outputs, and then the gradients that `upstream` gives. If it is empty, it is filled with seeded values."""
    changed = {name: value.tensor.clone() for name, value in arguments.items() if isinstance(value, InPlace)}
    result = function(**arguments | changed)
    outputs = [value for value in (result if isinstance(result, tuple) else [result]) if value is not None]
    outputs += [value for value in changed.values() if not any(value is output for output in outputs)]
    tracked = [output for output in outputs if output.requires_grad]
    if not tracked:
        return outputs
    upstream = [] if upstream is None else upstream
    if not upstream:
        # Not the inputs' seed: a gradient equal to the input is the one direction that a norm does not pass back.
        seeds = Samples(tracked[0].device, tracked[0].dtype, seed=1)
        upstream += [seeds.floats(*output.shape, dtype=output.dtype, grad=False) for output in tracked]
    given = [value.tensor if isinstance(value, InPlace) else value for value in arguments.values()]
    leaves = [value for value in given if isinstance(value, torch.Tensor) and value.requires_grad]
    return [*(output.detach() for output in outputs), *torch.autograd.grad(tracked, leaves, upstream)]


def disagreement(results: list[torch.Tensor], expected: list[torch.Tensor], tolerance: float = 0) -> str | None:
    """How a kernel's results differ from the reference's, if by more than their types' rounding or `tolerance`."""
    for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"result {index} is {got.dtype} {list(got.shape)}, and not {wanted.dtype} {list(wanted.shape)}"
        # An infinity has no size, and must simply be met.
        ours, theirs = got.cpu().double(), wanted.double()
        difference = torch.where(theirs.isinf(), ours != theirs, ours - theirs)
        error = float(difference.norm() / torch.where(theirs.isinf(), 1, theirs).norm())
        allowed = max(torch.finfo(got.dtype).eps, 1e-5, tolerance) if got.is_floating_point() else 0
        if not error <= allowed:
            return f"result {index} differs from the reference by {error:.2g} of its size"
    return None
