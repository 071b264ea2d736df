"""What context parallelism costs at Qwen3.5-35B-A3B's shapes: the bytes sent, estimated times, and measured memory.

The bytes and the estimates come from one process, which plays a middle rank of a group that sends nothing.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import layer
import measure
import torch
from case import Work
from run import MIB, Table
from torch import Tensor, distributed
from torch.multiprocessing.spawn import start_processes
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import mindspeed_ops
from mindspeed_ops.distributed import CPContext, build_cp_context, context_parallel_attention

MILLION = 2**20
KEY_HEADS, VALUE_HEADS, DIM, CHANNELS, TAPS = 16, 32, 128, 8192, 4
QUERY_HEADS, ATTENTION_KEY_HEADS, ATTENTION_DIM = 16, 2, 256
# For the measured memory: a hybrid with Qwen3.5's head sizes, and fewer key heads than ranks.
SMALL_MODEL = {
    "model_type": "qwen3_5_text",
    "vocab_size": 256,
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
}

Forward = Callable[[CPContext | None], Tensor]


def leaves(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.rand(shape).bfloat16().requires_grad_() for shape in shapes]


def convolution(tokens: int) -> tuple[list[Tensor], Forward]:
    x, weight = inputs = leaves((1, tokens, CHANNELS), (TAPS, CHANNELS))
    return inputs, lambda context: mindspeed_ops.causal_conv1d(x, weight, activation="silu", cp_context=context)[0]


def _rule(rule: Any, tokens: int, key_heads: int, *gate_channels: int) -> tuple[list[Tensor], Forward]:
    keys, gates = (1, tokens, key_heads, DIM), (1, tokens, VALUE_HEADS)
    q, k, v, beta = leaves(keys, keys, (*gates, DIM), gates)
    inputs = [q, k, v, (-torch.rand(*gates, *gate_channels) / 10).requires_grad_(), beta]
    return inputs, lambda context: rule(*inputs, use_qk_l2norm_in_kernel=True, cp_context=context)[0]


def delta_rule(tokens: int) -> tuple[list[Tensor], Forward]:
    return _rule(mindspeed_ops.chunk_gated_delta_rule, tokens, KEY_HEADS)


def kda(tokens: int) -> tuple[list[Tensor], Forward]:
    """Kimi-Linear's."""
    return _rule(mindspeed_ops.chunk_kda, tokens, VALUE_HEADS, DIM)


def attention(tokens: int) -> tuple[list[Tensor], Forward]:
    keys = (tokens, ATTENTION_KEY_HEADS, ATTENTION_DIM)
    q, k, v = inputs = leaves((tokens, QUERY_HEADS, ATTENTION_DIM), keys, keys)

    def forward(context: CPContext | None) -> Any:
        if context is None:
            return mindspeed_ops.flash_attn_func(q[None], k[None], v[None], causal=True)
        return context_parallel_attention(q, k, v, context, causal=True)

    return inputs, forward


OPERATORS = {"convolution": convolution, "delta rule": delta_rule, "KDA": kda, "attention": attention}


@contextlib.contextmanager
def middle_rank(ranks: int, tokens: int) -> Iterator[CPContext]:
    """Of one sequence, with `tokens` on each rank."""
    distributed.init_process_group("fake", store=FakeStore(), rank=ranks // 2, world_size=ranks)
    try:
        group: Any = distributed.group.WORLD
        yield build_cp_context(torch.tensor([0, ranks * tokens]), group, check=False)
    finally:
        distributed.destroy_process_group()


class Traffic(TorchDispatchMode):
    """A rank's own part of each collective, and what crosses its link if each part goes once to each other rank."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks, self.bytes = ranks, Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if func.namespace == "_c10d_functional" and name != "wait_tensor":
            part = args[0].nbytes // (self.ranks if name == "reduce_scatter_tensor" else 1)
            self.bytes["part"] += part
            self.bytes["link"] += (self.ranks - 1) * part // (self.ranks if name == "all_to_all_single" else 1)
        return func(*args, **(kwargs or {}))


def traffic(name: str, ranks: int, tokens: int) -> Counter[str]:
    """Of a forward and a backward, on meta tensors."""
    with torch.device("meta"):
        inputs, forward = OPERATORS[name](tokens)
    with middle_rank(ranks, tokens) as context, Traffic(ranks) as sent:
        output = forward(context)
        torch.autograd.grad(output, inputs, torch.empty_like(output))
    return Counter(sent.bytes)


def estimated_us(name: str, tokens: int, is_cut: bool) -> float:
    """A forward and a backward, with PyTorch's copies counted as layer.py counts them, and without the link."""
    torch.manual_seed(0)
    inputs, forward = OPERATORS[name](tokens)
    with middle_rank(3, tokens) as context, mindspeed_ops.sim.profile() as profile, layer.Costs(profile) as costs:
        costs.is_counting = True
        output = forward(context if is_cut else None)
        costs.is_counting = False
        upstream = torch.ones_like(output)
        costs.is_counting = True
        torch.autograd.grad(output, inputs, upstream)
    return float(sum(cost.us for cost in costs.costs))


def report_bytes() -> None:
    lengths = (1024, MILLION // 8)
    table = Table("a rank's part of 8, forward and backward", *(f"MiB at {tokens} tokens a rank" for tokens in lengths))
    for name in OPERATORS:
        table.add(name, *(f"{traffic(name, 8, tokens)['part'] / MIB:.2f}" for tokens in lengths))


def report_steps(tokens: int) -> dict[str, tuple[float, float]]:
    table, steps = Table(f"estimated step on {tokens} tokens", "plain, us", "a middle rank, us", "ratio"), {}
    for name in ("convolution", "delta rule", "KDA"):
        plain, cut = steps[name] = estimated_us(name, tokens, False), estimated_us(name, tokens, True)
        table.add(name, f"{plain:.0f}", f"{cut:.0f}", f"{cut / plain:.2f}")
    return steps


def report_million(tokens: int, link_gb_per_s: float) -> None:
    """The estimates on `tokens` are scaled by the length, and attention's by its square. Nothing overlaps."""
    steps, mixer = report_steps(tokens), ("convolution", "delta rule")
    whole = sum(cost.us for cost in layer.estimate(*layer.LAYERS["Qwen3.5-35B-A3B"], tokens, 1, "ascend910b1"))
    extra = sum(steps[name][1] - steps[name][0] for name in mixer)
    one_head = estimated_us("attention", tokens, False) / QUERY_HEADS
    # Each further rank adds a product of float32 states, which reads three of them and writes one.
    fold = Work(4 * 4 * VALUE_HEADS * DIM**2, 0).limit_us
    print(f"\nOn {tokens} tokens, the layer takes {whole:.0f} us, and a head of attention {one_head:.0f} us.")
    table = Table("estimated step", "chips", "computing, ms", "over the link, MiB", "link, ms", "both, ms", "speed-up")
    for name, operators in [("DeltaNet layer with its experts", mixer), ("attention", ("attention",))]:
        times = []
        for ranks in (1, 8, 64):
            if name == "attention":
                us = one_head * -(-QUERY_HEADS // ranks) * (MILLION / tokens) ** 2
            else:
                us = (whole + extra * (ranks > 1)) * MILLION / ranks / tokens + (ranks - 1) * fold
            sent = sum(traffic(each, ranks, MILLION // ranks)["link"] for each in operators)
            link_ms = sent / link_gb_per_s / 1e6
            times.append(us / 1000 + link_ms)
            cells = (f"{value:.0f}" for value in (ranks, us / 1000, sent / MIB, link_ms, times[-1]))
            table.add(name, *cells, f"{times[0] / times[-1]:.1f}")


def peak_activations(model: Any, ids: Tensor, group: Any) -> int:
    """The most that a step holds on any rank of the group, beyond the weights and their gradients."""

    def step() -> list[Tensor]:
        model(input_ids=ids, labels=ids).loss.backward()
        return []

    with mindspeed_ops.patch_transformers(
        model, linear_cross_entropy=True, cube_dtype=torch.bfloat16, context_parallel=group
    ):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        peak = torch.tensor(measure.peak_bytes(step, "cpu"))
    distributed.all_reduce(peak, distributed.ReduceOp.MAX, group)
    return int(peak)


def _measure_memory(rank: int, store: str, model: Any, ids: Tensor) -> None:
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=4)
    groups = {ranks: distributed.new_group(list(range(ranks))) for ranks in (1, 2, 4)}
    peaks = {ranks: peak_activations(model, ids, group) for ranks, group in groups.items() if rank < ranks}
    if rank == 0:
        table = Table(f"ranks for {ids.numel()} tokens", "a rank's peak, MiB", "times one rank's, over the ranks")
        for ranks, peak in peaks.items():
            table.add(str(ranks), f"{peak / MIB:.1f}", f"{peak * ranks / peaks[1]:.2f}")
    distributed.destroy_process_group()


def report_memory(tokens: int) -> None:
    import transformers

    # The ranks are forked, which a pool of threads would not survive.
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**SMALL_MODEL)).train()
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/store", model, torch.randint(256, (1, tokens))
        start_processes(_measure_memory, arguments, 4, start_method="fork")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["bytes", "steps", "million", "memory"])
    parser.add_argument("--tokens", type=int, default=4096, help="of a rank's estimate, or of the measured row")
    parser.add_argument("--link", type=float, default=25, help="the GB/s assumed for what a chip sends")
    options = parser.parse_args()
    if options.tokens < 1 or not options.link > 0:
        parser.error(f"--tokens and --link must be above zero, got {options.tokens} and {options.link}")
    if mindspeed_ops.status().target != "host":
        parser.error("this benchmark needs the host wheel")
    os.environ["MINDSPEED_OPS_STRICT"] = "1"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if options.part == "bytes":
        report_bytes()
    elif options.part == "steps":
        report_steps(options.tokens)
    elif options.part == "million":
        report_million(options.tokens, options.link)
    else:
        report_memory(options.tokens)


if __name__ == "__main__":
    main()
