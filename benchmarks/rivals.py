"""torch_npu's own fused operators, for the cases that have one. They exist only on an NPU."""

from __future__ import annotations

import torch
from case import Function
from moe.bench_topk import K
from norm.bench_norms import EPS
from torch import Tensor


def add_norm(x1: Tensor, x2: Tensor, gamma: Tensor) -> tuple[Tensor, ...]:
    """Its npu_add_rms_norm has no backward."""
    x = x1 + x2
    return torch.ops.npu.npu_rms_norm(x, gamma, EPS)[0], x


def gated_norm(x: Tensor, g: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    return (torch.ops.npu.npu_rms_norm(x, weight, EPS)[0] * torch.nn.functional.silu(g),)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    rest, rotary = x.split([x.shape[3] - 2 * cos.shape[2], 2 * cos.shape[2]], dim=-1)
    cos, sin = (torch.stack([table, table], -1).flatten(2)[:, :, None].to(x.dtype) for table in (cos, sin))
    return (torch.cat([rest, torch.ops.npu.npu_rotary_mul(rotary, cos, sin, "interleave")], dim=-1),)


RIVALS: dict[str, Function] = {
    "add-norm": add_norm,
    "gated norm": gated_norm,
    "cross entropy": lambda logits, labels: (torch.ops.npu.npu_cross_entropy_loss(logits, labels)[0][0].float(),),
    "rope": rope,
    "rope, learned tables": rope,
    # It moves the same bytes, and neither clips nor shifts.
    "swiglu": lambda gate_up: (torch.ops.npu.npu_swiglu(gate_up),),
    "top-k": lambda logits: torch.ops.npu.npu_moe_gating_top_k_softmax(logits, None, K)[:2],
}
