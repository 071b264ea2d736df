"""What this family's operators check alike. Each limit says why no kernel takes a call, if none does."""

from __future__ import annotations

from typing import Any

from ..._core import checks as check
from ..._core.dispatch import Call

# The binding refuses a call past these.
MAX_CHOSEN, MAX_SCORED_GROUP, MAX_WINDOWS_PER_BLOCK, MAX_LISTED = 2048, 128, 64, 4096


def at_least_zero(op: str, name: str, value: Any) -> int:
    if (converted := check.integer(op, name, value)) < 0:
        raise ValueError(f"{op}: {name} must be zero or more, got {value}")
    return converted


def choice_limit(topk: int, lists: int = 0) -> str | None:
    if topk > MAX_CHOSEN:
        return f"the kernels take up to {MAX_CHOSEN} blocks for a token"
    return "the kernels take fewer than 2^31 chosen blocks in all" if topk * lists >= 2**31 else None


def group_limit(call: Call) -> str | None:
    is_past = call.sizes["Hq"] > MAX_SCORED_GROUP * call.sizes["Hk"]
    return f"stage 1's kernel takes up to {MAX_SCORED_GROUP} query heads to a key head" if is_past else None


def pooling_limit(block_size: int, stride: int) -> str | None:
    is_past = block_size > MAX_WINDOWS_PER_BLOCK * stride
    return f"the kernel takes up to {MAX_WINDOWS_PER_BLOCK} strides to a block" if is_past else None
