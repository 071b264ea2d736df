"""Fine-tunes a pretrained model on a text file with transformers' Trainer: once as it is, and once patched.

Under torchrun, the ranks share the model with FSDP2. With --context-parallel N, each N of them take the same batch, and
the patched run cuts it among them.
"""

from __future__ import annotations

import argparse
import itertools
import os
import re
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from options import add_training_options, positive, text_of
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import RandomSampler

import mindspeed_ops

DEVICE = mindspeed_ops.get_available_device()
RANKS, IS_FIRST = int(os.environ.get("WORLD_SIZE", 1)), os.environ.get("RANK", "0") == "0"
# The first step makes the optimizer's state, so the second shows a step's own memory.
PROFILED_STEP = 2


@dataclass
class Meter(transformers.TrainerCallback):  # type: ignore[misc]
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    kernels: Counter[str] = field(default_factory=Counter)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step + 1 == PROFILED_STEP:
            # A CPU's allocator keeps no statistics.
            self._profile = torch.autograd.profiler.profile(profile_memory=DEVICE == "cpu").__enter__()
            if DEVICE != "cpu":
                torch.get_device_module(DEVICE).reset_peak_memory_stats()
                self._held = torch.get_device_module(DEVICE).memory_allocated()
        self._start = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        torch.get_device_module(DEVICE).synchronize()
        if state.global_step != PROFILED_STEP:
            return self.seconds.append(time.perf_counter() - self._start)
        self._profile.__exit__(None, None, None)
        events = sorted(self._profile.kineto_results.events(), key=lambda event: event.start_ns())
        # An autograd node's name has a third part, and `dependence` is bookkeeping. Neither launches anything.
        names = (re.fullmatch(r"mindspeed_ops::(?!dependence)(\w+)", event.name()) for event in events)
        self.kernels.update(name[1] for name in names if name)
        if DEVICE == "cpu":
            changes = (event.nbytes() for event in events if event.name() == "[memory]")
            self.peak_bytes = max(itertools.accumulate(changes, initial=0))
        else:
            self.peak_bytes = torch.get_device_module(DEVICE).max_memory_allocated() - self._held

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        self.losses += [logs["loss"]] if "loss" in logs else []

    def row(self, name: str) -> str:
        ms = 1000 * statistics.median(self.seconds[1:] or self.seconds)
        return f"{name:9}  {self.losses[0]:10.4f}  {self.losses[-1]:9.4f}  {ms:9.0f}  {self.peak_bytes / 2**20:16.0f}"


def say(*lines: object) -> None:
    if IS_FIRST:
        print(*lines, sep="\n", flush=True)


def shard(model: Any, bf16: bool) -> None:
    mesh, policy = init_device_mesh(DEVICE, (RANKS,)), MixedPrecisionPolicy(torch.bfloat16 if bf16 else None)
    for layer in model.get_decoder().layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy)
    # Or accelerate would wrap it in DDP. Its own FSDP does not run on CPUs.
    model._is_accelerate_prepared = True


def save(model: Any, tokenizer: Any, folder: Path) -> None:
    whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights = get_model_state_dict(model, options=whole) if RANKS > 1 else None
    if IS_FIRST:
        model.save_pretrained(folder, state_dict=weights)
        tokenizer.save_pretrained(folder)


def schedule(rows: torch.Tensor, options: argparse.Namespace) -> list[dict[str, torch.Tensor]]:
    """The samples of all steps, shuffled. Trainer deals batches to the ranks in turn, so a group's come in a run."""
    count = options.steps * options.batch_size * RANKS // options.context_parallel
    shuffled = RandomSampler(rows, num_samples=count, generator=torch.Generator().manual_seed(0))
    batches = torch.tensor(list(shuffled)).view(-1, options.batch_size)
    order = batches.repeat_interleave(options.context_parallel, 0).flatten()
    return [{"input_ids": row, "labels": row} for row in rows[order]]


def train(model: Any, rows: torch.Tensor, options: argparse.Namespace) -> Meter:
    meter = Meter()
    with tempfile.TemporaryDirectory() as unused:
        arguments = transformers.TrainingArguments(
            unused,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch_size,
            learning_rate=options.learning_rate,
            bf16=not options.fp32 and RANKS == 1,
            use_cpu=DEVICE == "cpu",
            train_sampling_strategy="sequential",
            # Every row has as many labels, and this would multiply a router's auxiliary loss by the ranks.
            average_tokens_across_devices=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        )
        if RANKS > 1:
            shard(model, not options.fp32)
        transformers.Trainer(model, arguments, train_dataset=schedule(rows, options), callbacks=[meter]).train()
    return meter


def load(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def context_group(size: int) -> Any:
    """This rank's group of consecutive ranks."""
    return init_device_mesh(DEVICE, (RANKS // size, size)).get_group(1) if size > 1 else None


def patch(model: Any, group: Any, options: argparse.Namespace) -> Any:
    cube_dtype = torch.bfloat16 if options.fp32 else None
    return mindspeed_ops.patch_transformers(
        model, linear_cross_entropy="train", cube_dtype=cube_dtype, context_parallel=group
    )


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add_training_options(parser, steps=10, batch_size=1, length=256, learning_rate=5e-5)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--output", type=Path, help="a new folder for the model that the patched run has trained")
    parser.add_argument("--fp32", action="store_true", help="no bf16 autocast, for a CPU without bf16 instructions")
    parser.add_argument("--context-parallel", type=positive, default=1, metavar="N", help="ranks that share each batch")
    return parser


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if options.steps < PROFILED_STEP:
        parser.error(f"--steps must be at least {PROFILED_STEP}, got {options.steps}")
    if options.output and options.output.exists() and (options.output.is_file() or any(options.output.iterdir())):
        parser.error(f"--output must be a new or an empty folder, and {options.output} is neither")
    if RANKS % options.context_parallel:
        parser.error(f"--context-parallel must divide the {RANKS} ranks of torchrun, got {options.context_parallel}")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    group = context_group(options.context_parallel)
    try:
        text = text_of(parser, options).decode()
        tokenizer, model = transformers.AutoTokenizer.from_pretrained(options.model), load(options.model)
        # A model that cannot be patched is refused before any training.
        with patch(model, group, options) as patched:
            say(patched)
        if options.output:
            options.output.mkdir(parents=True, exist_ok=True)
    except UnicodeDecodeError as error:
        parser.error(f"{options.text} must be UTF-8 text: {error}")
    except (OSError, ValueError) as error:
        parser.error(f"cannot fine-tune {options.model}: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if not 2 <= options.length <= len(tokens):
        parser.error(f"--length must be from 2 to the {len(tokens)} tokens of the text, got {options.length}")
    rows = tokens.unfold(0, options.length, options.length)

    plain = train(model, rows, options)
    model = load(options.model)
    with patch(model, group, options):
        ours = train(model, rows, options)
    batches = RANKS // options.context_parallel
    cut = "" if group is None else f"; patched, each batch is cut over {options.context_parallel} ranks"
    say(
        f"{options.model}, {batches} x {options.batch_size} x {options.length} tokens a step, on {DEVICE}{cut}",
        f"{'':9}  first loss  last loss  ms a step  a step's peak MiB",
        plain.row("unpatched"),
        ours.row("patched"),
        f"A patched step calls {ours.kernels.total()} kernels:",
        *(f"{count:5} {name}" for name, count in sorted(ours.kernels.items())),
    )
    if options.output:
        save(model, tokenizer, options.output)


if __name__ == "__main__":
    try:
        main()
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()
