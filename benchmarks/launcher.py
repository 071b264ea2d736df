"""What `--patch` costs the host: the check at each call of a model, and the hook when Python starts."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import sysconfig
import timeit
from collections.abc import Callable
from typing import Any

import torch
import transformers
from publish import ROOT, fill
from run import Table

import mindspeed_ops
from mindspeed_ops.integrations.transformers._foreign import foreign_attention
from mindspeed_ops.integrations.transformers._swap import changes_of

# Timed within one start, since whole starts differ by more than the hook takes.
START = """
import site, sys, time
sys.path.append(sys.argv[1])
# Python lists that folder at every start, to look for this module.
site.execsitecustomize()
start = time.perf_counter()
site.addpackage(sys.argv[1], "mindspeed_ops.pth", set())
print(time.perf_counter() - start)
"""


def median_ms(function: Callable[[], object], rounds: int) -> float:
    return 1000 * statistics.median(timeit.repeat(function, number=1, repeat=rounds + 1)[1:])


def check(model: Any) -> None:
    """All that one call does to notice others' patches."""
    for each in (model, model.model):
        each._mindspeed_meet()
        changes_of(each).watch.refresh()
    foreign_attention(model.config._attn_implementation, type(model).__module__)


def hook_ms(variables: dict[str, str], rounds: int) -> float:
    command = [sys.executable, "-S", "-c", START, sysconfig.get_path("platlib")]
    runs = (subprocess.check_output(command, env=os.environ | variables) for _ in range(rounds))
    return 1000 * statistics.median(map(float, runs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--publish", action="store_true", help="write the table into docs/benchmarks.md")
    options = parser.parse_args()
    device = mindspeed_ops.get_available_device()
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    ids = torch.randint(model.config.vocab_size, (1, 512), device=device)
    cache = transformers.DynamicCache(config=model.config)

    def train() -> None:
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.get_device_module(device).synchronize()

    @torch.no_grad()
    def decode() -> None:
        model(ids[:, :1], past_key_values=cache).logits.cpu()

    with mindspeed_ops.auto_patch():
        model.train()
        step = median_ms(train, 3)
        model.eval()
        token = median_ms(decode, 30)
        # A step before each check takes the model's modules out of the CPU's caches, as in a real run.
        checks = [(decode(), timeit.timeit(lambda: check(model), number=1))[1] for _ in range(30)]
    cost = 1000 * statistics.median(checks)
    table = Table("work", "ms", "the check's share")
    table.add("the check at each call", f"{cost:.2f}")
    table.add("a training step of 512 tokens", f"{step:.0f}", f"{cost / step:.2%}")
    table.add("a decoding step", f"{token:.1f}", f"{cost / token:.1%}")
    table.add("Python's start: the hook without the variables", f"{hook_ms({}, 15):.2f}")
    table.add("Python's start: the hook with them", f"{hook_ms({'MINDSPEED_OPS_PATCH': '1'}, 15):.2f}")
    if options.publish:
        fill(ROOT / "docs/benchmarks.md", {"launcher": table.lines})


if __name__ == "__main__":
    main()
