"""An operator's sample call: seeded inputs, and a run of it forward and backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


class Samples:
    def __init__(self, device: torch.device | str, dtype: torch.dtype, seed: int = 0) -> None:
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def floats(self, *shape: int, dtype: torch.dtype | None = None, grad: bool = True) -> torch.Tensor:
        """Normal values. They are drawn on the CPU, so every device gets the same ones."""
        values = torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32)
        return values.to(dtype or self._dtype).to(self._device).requires_grad_(grad)

    def indices(self, *values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cpu").to(self._device)


def run_sample(function: Callable[..., Any], arguments: dict[str, Any]) -> list[torch.Tensor]:
    """The outputs, and then the gradients that seeded output gradients give."""
    result = function(**arguments)
    outputs = [value for value in (result if isinstance(result, tuple) else [result]) if value is not None]
    tracked = [output for output in outputs if output.requires_grad]
    if not tracked:
        return outputs
    leaves = [value for value in arguments.values() if isinstance(value, torch.Tensor) and value.requires_grad]
    # Not the inputs' seed: a gradient equal to the input is the one direction that a norm does not pass back.
    seeds = Samples(tracked[0].device, tracked[0].dtype, seed=1)
    gradients = [seeds.floats(*output.shape, dtype=output.dtype, grad=False) for output in tracked]
    return [*(output.detach() for output in outputs), *torch.autograd.grad(tracked, leaves, gradients)]
