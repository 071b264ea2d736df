"""Estimates the training step of one patched layer, or of a part of one, by operator.

Our kernels go through the simulator's model. PyTorch's own operators have none, and count as if they ran at the limit
of a 910B1's memory or cubes, so their share on a chip is larger. That includes the copies that our bindings make.
"""

from __future__ import annotations

import argparse
import collections
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from case import Work
from publish import ROOT, fill
from run import Table
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

import mindspeed_ops

QWEN3_8B = {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8}
QWEN3_30B = {"model_type": "qwen3_moe", "head_dim": 128, "norm_topk_prob": True}
# What runs before or after a part is made small, since it is not counted.
ONE_HEAD = {"num_attention_heads": 1, "num_key_value_heads": 1}
ONE_EXPERT = {"num_experts": 1, "num_experts_per_tok": 1}
# For each name: where its config differs from transformers' defaults, and the module that is counted.
LAYERS: dict[str, tuple[dict[str, Any], str]] = {
    "Qwen3-8B": (QWEN3_8B, "layers.0"),
    "Qwen3-30B-A3B": (QWEN3_30B, "layers.0"),
    "Qwen3.5-35B-A3B": ({"model_type": "qwen3_5_moe_text"}, "layers.0"),
}
PARTS: dict[str, tuple[dict[str, Any], str]] = {
    "Qwen3MLP": (QWEN3_8B | ONE_HEAD, "layers.0.mlp"),
    "Qwen3MoeExperts": (QWEN3_30B | ONE_HEAD, "layers.0.mlp.experts"),
    "GptOssExperts": ({"model_type": "gpt_oss", "num_local_experts": 32} | ONE_HEAD, "layers.0.mlp.experts"),
    "Qwen3NextGatedDeltaNet": ({"model_type": "qwen3_next"} | ONE_EXPERT, "layers.0.linear_attn"),
    "Qwen3_5MoeGatedDeltaNet": ({"model_type": "qwen3_5_moe_text"} | ONE_EXPERT, "layers.0.linear_attn"),
}
KERNELS, PRODUCTS, COPIES = "our kernels", "PyTorch's products", "PyTorch's copies and arithmetic"


@dataclass(frozen=True)
class Cost:
    kind: str
    operator: str
    shapes: str
    is_backward: bool
    us: float


def _tensors_in(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _bytes_of(tensor: Tensor) -> int:
    """An expanded tensor is read once."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _moved_bytes(func: Any, inputs: list[Tensor], results: list[Tensor]) -> int:
    name = func.overloadpacket.__name__
    storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    is_view = not func._schema.is_mutable and all(x.untyped_storage().data_ptr() in storages for x in results)
    if is_view or "empty" in name:
        return 0
    # These take only a shape or a place from their first argument.
    unread = name in ("copy_", "fill_", "zero_") or name.startswith("new_") or name.endswith("_like")
    return sum(map(_bytes_of, inputs[unread:] + results))


def _noise(shape: Sequence[int], like: Tensor) -> Tensor:
    """No estimate depends on a projection's values, but for the router's, so the large ones are not computed."""
    return torch.randn(shape[0], 1, dtype=like.dtype) * torch.randn(shape[1], dtype=like.dtype)


class Costs(TorchDispatchMode):
    def __init__(self, profile: mindspeed_ops.sim.Profile) -> None:
        super().__init__()
        self.profile, self.is_counting, self.is_backward = profile, False, False
        self.costs: list[Cost] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, inputs = kwargs or {}, func.overloadpacket.__name__, _tensors_in(args, kwargs)
        if func.namespace == "mindspeed_ops":
            before = self.profile.estimated_us
            # The binding runs inside this mode, which so sees its copies too.
            with self:
                result = func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
            kind, us = KERNELS, self.profile.estimated_us - before
            name = name.removesuffix("_forward").removesuffix("_backward")
        else:
            is_large_product = func is torch.ops.aten.mm.default and args[1].shape[1] > 512
            result = _noise((len(args[0]), args[1].shape[1]), args[0]) if is_large_product else func(*args, **kwargs)
            count = flop_registry.get(func.overloadpacket)
            flops = count(*args, **kwargs, out_val=result) if count else 0
            kind, name = PRODUCTS if flops else COPIES, f"torch {name.rstrip('_')}"
            us = Work(_moved_bytes(func, inputs, _tensors_in(result)), 0, flops).limit_us
        if us and self.is_counting:
            shapes = ", ".join("x".join(map(str, tensor.shape)) for tensor in inputs)
            self.costs.append(Cost(kind, name, shapes, self.is_backward, us))
        return result


def build(settings: dict[str, Any]) -> torch.nn.Module:
    """A model of one layer, in bf16."""
    import transformers

    config = transformers.AutoConfig.for_model(**settings, num_hidden_layers=1, vocab_size=8, use_cache=False)
    with torch.device("meta"):
        model: torch.nn.Module = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").train()
    for tensor in (*model.parameters(), *model.buffers()):
        # The router's values count. Drawing a billion for the other matrices would take longer than the step.
        tensor.data.fill_(0.01) if tensor.numel() > 2**20 else tensor.data.normal_(0, 0.02)
    return model


def estimate(settings: dict[str, Any], path: str, tokens: int, sequences: int, soc: str) -> list[Cost]:
    """The calls that the module at `path` makes in a step of its model. Several sequences are packed into one row."""
    torch.manual_seed(0)
    model = build(settings)
    inputs: list[Tensor] = []
    outputs: list[Tensor] = []
    module = model.get_submodule(path)
    hidden = torch.randn(1, tokens, model.get_parameter("embed_tokens.weight").shape[1]).bfloat16().requires_grad_()
    positions = torch.cat([torch.arange(len(part)) for part in torch.arange(tokens).tensor_split(sequences)])

    def enter(_: Any, *arguments: Any) -> Any:
        """Each input becomes a leaf, so that the backward stops there."""
        costs.is_counting = True
        arguments = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), arguments)
        inputs.extend(tensor for tensor in _tensors_in(arguments) if tensor.requires_grad)
        return arguments

    def leave(_: Any, __: Any, output: Any) -> None:
        costs.is_counting = False
        outputs.extend(_tensors_in(output))

    with mindspeed_ops.patch_transformers(model, attention=True), mindspeed_ops.sim.profile(soc) as profile:
        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(leave)
        costs = Costs(profile)
        with costs:
            model(inputs_embeds=hidden, position_ids=positions[None])
            upstream = torch.ones(outputs[0].shape, dtype=outputs[0].dtype)
            costs.is_counting = costs.is_backward = True
            torch.autograd.grad(outputs[0], [*inputs, *module.parameters()], upstream)
    return costs.costs


def _total(costs: Sequence[Cost]) -> float:
    return sum(cost.us for cost in costs)


def report(title: str, costs: list[Cost]) -> Table:
    """PyTorch's operators below 1% of the step stand only in the sums at the end."""
    by_operator = collections.defaultdict(list)
    for cost in costs:
        by_operator[cost.operator].append(cost)
    rows = {
        name: group
        for name, group in sorted(by_operator.items(), key=lambda item: -_total(item[1]))
        if group[0].kind == KERNELS or _total(group) >= _total(costs) / 100
    }
    rows |= {f"all {kind}": [cost for cost in costs if cost.kind == kind] for kind in (KERNELS, PRODUCTS, COPIES)}
    table = Table(title, "calls", "forward, us", "backward, us", "both, us", "share of the step")
    for name, group in (rows | {"the whole step": costs}).items():
        both, backward = _total(group), _total([cost for cost in group if cost.is_backward])
        times = (f"{us:.0f}" for us in (both - backward, backward, both))
        table.add(name, str(len(group)), *times, f"{both / _total(costs):.1%}")
    return table


def list_calls(costs: list[Cost]) -> None:
    table = Table("call", "direction", "us", "inputs")
    for cost in costs:
        if cost.us >= 1:
            table.add(cost.operator, "backward" if cost.is_backward else "forward", f"{cost.us:.0f}", cost.shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    known = LAYERS | PARTS
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}; by default the whole layers")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--sequences", type=int, default=1, help="pack the tokens into this many")
    parser.add_argument("--soc", default="ascend910b1", help="the chip for our kernels")
    parser.add_argument("--calls", action="store_true", help="also list each call of a microsecond or more")
    parser.add_argument("--publish", action="store_true", help="also write the tables into the docs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"a name must be one of {', '.join(known)}, got {', '.join(sorted(unknown))}")
    if not 1 <= options.sequences <= options.tokens:
        parser.error(f"--sequences must be from 1 to --tokens, got {options.sequences} and {options.tokens}")
    if mindspeed_ops.status().target != "host":
        parser.error("the estimate needs the host wheel")
    os.environ["MINDSPEED_OPS_STRICT"] = "1"
    lines: list[str] = []
    for name in options.names or LAYERS:
        costs = estimate(*known[name], options.tokens, options.sequences, options.soc)
        lines += ["", *report(name, costs).lines]
        if options.calls:
            list_calls(costs)
    if options.publish:
        fill(ROOT / "docs/benchmarks.md", {"layer": lines[1:]})


if __name__ == "__main__":
    main()
