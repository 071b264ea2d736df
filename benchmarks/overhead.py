"""What a call costs the host when its tensors are tiny. On an NPU, a training step is often bound by that."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

import mindspeed_ops

NAME = "call overhead"
CALLS = 200


def microseconds(device: str, rounds: int) -> dict[str, list[float]]:
    """For a 1x64 RMS norm with a weight and gradients, on one thread: ours, and then transformers' eager one."""
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    norm = LlamaRMSNorm(64).to(device, torch.bfloat16)
    x, upstream = (torch.randn(1, 64).to(device, torch.bfloat16) for _ in range(2))
    leaves = x.requires_grad_(), norm.weight
    forwards: list[Callable[[], Tensor]] = [lambda: mindspeed_ops.rms_norm(*leaves), lambda: norm.forward(x)]

    def with_backward(forward: Callable[[], Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(forward(), leaves, upstream)

    def in_turns(steps: list[Callable[[], object]]) -> list[float]:
        times = [[timeit.timeit(step, number=CALLS) for step in steps] for _ in range(rounds + 1)]
        return [1e6 * statistics.median(column) / CALLS for column in zip(*times[1:], strict=True)]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return {"forward": in_turns([*forwards]), "forward and backward": in_turns([*map(with_backward, forwards)])}
    finally:
        torch.set_num_threads(threads)
