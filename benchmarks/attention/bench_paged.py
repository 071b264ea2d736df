from __future__ import annotations

import math

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor

from mindspeed_ops import kv_block_transfer, paged_kv_gather

# Qwen3-Next's full attention has two key heads of 256. The small block is one head of 128, as under tensor parallelism.
BLOCK, SMALL_BLOCK = (16, 2, 256), (16, 1, 128)
TABLE_WIDTH = 64


def tables_for(sequences: int, block_size: int) -> list[Tensor]:
    """Scattered blocks, and lengths from half of a row to all of it."""
    tables = torch.randperm(sequences * TABLE_WIDTH).view(sequences, TABLE_WIDTH).int()
    return [tables, torch.linspace(0.5, 1, sequences).mul(TABLE_WIDTH * block_size).int()]


def mapping_for(pairs: int) -> Tensor:
    return torch.stack([torch.randperm(2 * pairs)[:pairs] for _ in range(2)], dim=1)


def eager_gather(keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor) -> tuple[Tensor, ...]:
    shape = (tables.shape[0], tables.shape[1] * keys.shape[1], *keys.shape[2:])
    unused = (torch.arange(shape[1], device=keys.device) >= lengths[:, None])[..., None, None]
    return tuple(
        cache.index_select(0, tables.flatten()).view(shape).masked_fill_(unused, 0) for cache in (keys, values)
    )


def eager_transfer(src: Tensor, dst: Tensor, mapping: Tensor) -> tuple[Tensor, ...]:
    return (dst.index_copy_(0, mapping[:, 1], src.index_select(0, mapping[:, 0])),)


def transfer(src: Tensor, dst: Tensor, mapping: Tensor) -> tuple[Tensor, ...]:
    kv_block_transfer(src, dst, mapping)
    return (dst,)


def gather_inputs(sequences: int) -> list[Tensor]:
    return [*floats(*2 * [(sequences * TABLE_WIDTH, *BLOCK)], grad=False), *tables_for(sequences, BLOCK[0])]


def transfer_inputs(pairs: int) -> list[Tensor]:
    return [*floats(*2 * [(2 * pairs, *BLOCK)], grad=False), mapping_for(pairs)]


def gather_estimate(sequences: int, block: tuple[int, ...]) -> Estimate:
    tokens = int(tables_for(sequences, block[0])[1].sum()) + sequences * TABLE_WIDTH * block[0]
    return Estimate(
        "paged gather",
        "x".join(map(str, (sequences, TABLE_WIDTH, *block))),
        paged_kv_gather,
        lambda: [*ones(*2 * [(sequences * TABLE_WIDTH, *block)], grad=False), *tables_for(sequences, block[0])],
        Work(2 * 2 * tokens * math.prod(block[1:]), 0.85),
    )


def transfer_estimate(pairs: int, block: tuple[int, ...]) -> Estimate:
    return Estimate(
        "block transfer",
        "x".join(map(str, (pairs, *block))),
        transfer,
        lambda: [*ones(*2 * [(2 * pairs, *block)], grad=False), mapping_for(pairs)],
        Work(2 * 2 * pairs * math.prod(block), 0.85),
    )


CASES = [
    Case("paged gather", paged_kv_gather, eager_gather, gather_inputs, rows=16),
    Case("block transfer", transfer, eager_transfer, transfer_inputs, rows=1024),
]
ESTIMATES = [gather_estimate(64, BLOCK), gather_estimate(256, SMALL_BLOCK), transfer_estimate(4096, BLOCK)]
