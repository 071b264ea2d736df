"""Estimates one whole Qwen3-Next layer's training step on a 910B1, by operator.

Our kernels go through the simulator's model. PyTorch's own operators have none, and count as if they ran at the limit
of the memory or of the cube, so their share on a chip is larger.
"""

from __future__ import annotations

import argparse
import collections
import os
from dataclasses import dataclass
from typing import Any

import torch
from case import Work
from publish import ROOT, fill
from run import Table
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import mindspeed_ops

# They launch nothing.
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "dependence"}


@dataclass
class Cost:
    calls: int = 0
    forward_us: float = 0
    backward_us: float = 0


def _bytes_of(tensor: Tensor) -> int:
    """An expanded tensor is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


class Costs(TorchDispatchMode):
    def __init__(self, profile: mindspeed_ops.sim.Profile) -> None:
        super().__init__()
        self.profile, self.is_backward = profile, False
        self.by_operator: dict[str, Cost] = collections.defaultdict(Cost)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, before = func.overloadpacket.__name__, self.profile.estimated_us
        # On a CPU without bf16 instructions, PyTorch's own bf16 products would take most of the run.
        is_product = func is torch.ops.aten.mm.default
        result = func(*(x.float() for x in args)).to(args[0].dtype) if is_product else func(*args, **(kwargs or {}))
        if func.is_view or name in FREE:
            return result
        if func.namespace == "mindspeed_ops":
            name, us = name.removesuffix("_forward").removesuffix("_backward"), self.profile.estimated_us - before
        else:
            count = flop_registry.get(func.overloadpacket)
            flops = count(*args, **(kwargs or {}), out_val=result) if count else 0
            moved = sum(_bytes_of(x) for x in tree_leaves((args, result)) if isinstance(x, Tensor))
            name, us = f"torch {name.rstrip('_')}", Work(moved, 0, flops).limit_us
        cost = self.by_operator[name]
        cost.calls += 1
        cost.forward_us += us * (not self.is_backward)
        cost.backward_us += us * self.is_backward
        return result


def estimate(tokens: int, **settings: Any) -> dict[str, Cost]:
    """For a DeltaNet layer with its experts, in bf16, at the published model's sizes but for the `settings`."""
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig, Qwen3NextDecoderLayer

    torch.manual_seed(0)
    config = Qwen3NextConfig(**settings)
    with torch.device("meta"):
        layer = Qwen3NextDecoderLayer(config, 0)
    layer.bfloat16().to_empty(device="cpu")
    for parameter in layer.parameters():
        # Only the router's values count. Drawing 1.6 billion for the experts would take longer than the step.
        parameter.data.fill_(0.01) if parameter.dim() == 3 else parameter.data.normal_(0, 0.02)
    hidden, upstream = (torch.randn(1, tokens, config.hidden_size).bfloat16() for _ in range(2))
    with mindspeed_ops.patch_transformers(layer), mindspeed_ops.sim.profile() as profile:
        costs = Costs(profile)
        with costs:
            output = layer(hidden.requires_grad_(), position_embeddings=None)
            costs.is_backward = True
            torch.autograd.grad(output, [hidden, *layer.parameters()], upstream)
    return costs.by_operator


def report(costs: dict[str, Cost]) -> Table:
    """PyTorch's operators below 1% share one row."""
    total = sum(cost.forward_us + cost.backward_us for cost in costs.values())
    groups = collections.defaultdict(list)
    for name, cost in sorted(costs.items(), key=lambda item: -item[1].forward_us - item[1].backward_us):
        is_small = name.startswith("torch ") and cost.forward_us + cost.backward_us < total / 100
        groups["torch, all others" if is_small else name].append(cost)
    table = Table("operator", "calls", "forward, us", "backward, us", "share of the step")
    for name, group in (groups | {"the whole step": list(costs.values())}).items():
        forward, backward = sum(cost.forward_us for cost in group), sum(cost.backward_us for cost in group)
        calls = sum(cost.calls for cost in group)
        table.add(name, str(calls), f"{forward:.0f}", f"{backward:.0f}", f"{(forward + backward) / total:.1%}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--publish", action="store_true", help="also write the table into the docs")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error(f"--tokens must be above zero, got {options.tokens}")
    if mindspeed_ops.status().target != "host":
        parser.error("the estimate needs the host wheel")
    os.environ["MINDSPEED_OPS_STRICT"] = "1"
    table = report(estimate(options.tokens))
    if options.publish:
        fill(ROOT / "docs/benchmarks.md", {"layer": table.lines})


if __name__ == "__main__":
    main()
