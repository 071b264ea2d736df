"""InfLLM-V2's masks of blocks as bits, in plain PyTorch. Entry b is bit `b % 64` of int64 word `b // 64`."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core import checks as check
from ..._core.tensors import INDEX_TYPES, type_names
from .limits import at_least_zero

WORD, BYTE = 64, 8


def _bit_values(device: torch.device) -> Tensor:
    """A word is taken byte by byte, since an NPU shifts integers on its slow AI CPU, and by no broadcast tensor."""
    return torch.tensor([1 << bit for bit in range(BYTE)], dtype=torch.uint8, device=device)


def _expect(op: str, name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        got = type_names([value.dtype]) if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{op}: {name} must be a tensor of {type_names(dtypes)}, got {got}")
    if value.dim() == 0:
        raise ValueError(f"{op}: {name} must have a dimension, got a scalar")


def blockmask_to_uint64(blockmask: Tensor) -> tuple[Tensor, int]:
    """Packs the last dimension of a bool tensor into bits. Entry `b` becomes bit `b % 64` of int64 word `b // 64`.

    Returns:
        The words, and the size of the dimension that was packed.
    """
    _expect("blockmask_to_uint64", "blockmask", blockmask, (torch.bool,))
    size = blockmask.shape[-1]
    words = (size + WORD - 1) // WORD
    bits = F.pad(blockmask.half(), (0, -size % WORD)).unflatten(-1, (words * WORD // BYTE, BYTE))
    packed = (bits * _bit_values(bits.device)).sum(-1).to(torch.uint8)
    return packed.flatten().view(torch.int64).view(*blockmask.shape[:-1], words), size


def uint64_to_bool(uint64_array: Tensor, last_dim_size: int) -> Tensor:
    """Unpacks the words of `blockmask_to_uint64` into a bool tensor whose last dimension is `last_dim_size`."""
    op = "uint64_to_bool"
    _expect(op, "uint64_array", uint64_array, (torch.int64,))
    if at_least_zero(op, "last_dim_size", last_dim_size) > (bits := WORD * uint64_array.shape[-1]):
        raise ValueError(f"{op}: last_dim_size must be at most the {bits} bits of a row, got {last_dim_size}")
    packed = uint64_array.contiguous().flatten().view(torch.uint8).view(*uint64_array.shape[:-1], bits // BYTE, 1)
    return (packed & _bit_values(packed.device)).flatten(-2)[..., :last_dim_size] != 0


def topk_to_uint64(
    topk_idx: Tensor, max_seqlen_k: int, block_size: int, memory_buffer: Tensor | None = None
) -> tuple[Tensor, int]:
    """Turns lists of block numbers into bit masks, in the format of `blockmask_to_uint64`.

    Args:
        topk_idx: The lists, `[..., K]`. A number that names no block is ignored.
        max_seqlen_k: The number of keys.
        block_size: The number of keys in a block.
        memory_buffer: An int64 tensor that receives the result if it has the right shape.

    Returns:
        The words, and the number of blocks.
    """
    op = "topk_to_uint64"
    _expect(op, "topk_idx", topk_idx, INDEX_TYPES)
    blocks = -(-at_least_zero(op, "max_seqlen_k", max_seqlen_k) // check.count(op, "block_size", block_size))
    places = torch.where((topk_idx >= 0) & (topk_idx < blocks), topk_idx, blocks).long()
    mask = topk_idx.new_zeros(*topk_idx.shape[:-1], blocks + 1, dtype=torch.bool).scatter(-1, places, True)
    bits, _ = blockmask_to_uint64(mask[..., :blocks])
    if memory_buffer is not None:
        _expect(op, "memory_buffer", memory_buffer, (torch.int64,))
        if memory_buffer.shape == bits.shape:
            return memory_buffer.copy_(bits), blocks
    return bits, blocks
