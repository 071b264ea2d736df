"""Index tensors: on the CPU, bad contents raise; on a device, they select nothing, as in the kernels."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake


def is_traced(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or is_fake(tensor)


def readable(ids: Tensor) -> bool:
    """Whether looking at the contents needs no wait for a device."""
    return ids.is_cpu and not is_traced(ids)


def refuse(bad: Tensor, values: Tensor, expectation: str) -> None:
    if readable(bad) and bad.any():
        raise ValueError(f"{expectation}, got {values[bad][0].tolist()}")


def within(ids: Tensor, count: int) -> Tensor:
    return (ids >= 0) & (ids < count)


def blocks_at(pool: Tensor, ids: Tensor) -> Tensor:
    """`pool[ids]`, with zeros for an id outside the pool."""
    if pool.shape[0] == 0:
        # The result stays in the graph, so that a rank with no rows still runs its backward.
        pool = torch.cat([pool, pool.new_zeros(1, *pool.shape[1:])])
    named = within(ids, pool.shape[0])
    return torch.where(named[(..., *[None] * (pool.dim() - 1))], pool[ids * named], pool.new_zeros(()))


def entries(ids: Tensor) -> list[int]:
    """In torch 2.7, `tolist` fails inside torch.func.grad."""
    return list(map(int, ids.cpu())) if torch._C._are_functorch_transforms_active() else ids.tolist()


def spans_of(op: str, cu_seqlens: Tensor | None, tokens: int) -> list[tuple[int, int]]:
    """Where each sequence starts and ends along T. Reading cu_seqlens waits for the device."""
    offsets = [0, tokens] if cu_seqlens is None else entries(cu_seqlens)
    if offsets[0] != 0 or offsets[-1] != tokens or offsets != sorted(offsets):
        raise ValueError(f"{op}: cu_seqlens must rise from 0 to the {tokens} tokens, got {offsets}")
    return list(itertools.pairwise(offsets))


def ceil_div(x: int, y: int) -> int:
    return (x + y - 1) // y
