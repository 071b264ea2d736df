"""Times each operator in bf16, with its backward, beside PyTorch eager and torch.compile, and estimates device time."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import TextIO

import measure
import overhead
import torch
from case import Case, Estimate, Function, declared
from publish import publish_estimated, publish_measured
from rivals import RIVALS

import mindspeed_ops

MIB = 2**20
# The cases in the README's chart, and the estimates in its table.
CHARTED = (
    "add-norm",
    "apply_rotary",
    "attention",
    "conv",
    "cross entropy",
    "delta rule",
    "fp8 gemm",
    "gemm",
    "kda",
    "mHC pre",
    "permute",
    "swiglu",
    "top-k, training",
)
HEADLINES = {
    "attention Qwen3-8B, 4096 tokens packed": "Qwen3-8B's attention, 4096 tokens",
    "moe_experts 4096x2048, top-8 of 128 experts of 768": "Qwen3-30B-A3B's experts, 4096 tokens",
    "linear cross entropy, step 1024x2048x151936": "Qwen3-30B-A3B's LM head and loss, 1024 tokens, both passes in one",
    "linear log-probs 1024x2048x151936": "Qwen3-30B-A3B's log-probabilities, 1024 tokens",
    "delta rule, padded offsets 1x4096, 16 and 32 heads": "Qwen3.5's delta rule, 4096 tokens",
    "conv, padded offsets 1x4096x8192": "Qwen3.5's convolution, 4096 tokens",
    "kda 1x2048, 32 and 32 heads": "Kimi-Linear's KDA, 2048 tokens",
    "sparse_mla 192 queries, 128x576, 2048 of 16384 keys": "DeepSeek-V3.2's sparse attention, 192 queries",
    "mHC pre 2048x4x4096": "DeepSeek-V4's hyper-connection, 2048 tokens",
    "geglu 4096x14336": "Gemma-2-9B's GeGLU, 4096 tokens",
}


class Table:
    """Markdown, printed as it grows."""

    def __init__(self, *columns: str) -> None:
        self.lines: list[str] = []
        self._width = len(columns)
        print()
        self.add(*columns)
        self.add(*["---"] * len(columns))

    def add(self, *cells: str) -> None:
        self.lines.append("| " + " | ".join([*cells, *[""] * (self._width - len(cells))]) + " |")
        print(self.lines[-1], flush=True)


def difference(step: measure.Step, eager: measure.Step) -> float:
    """The largest over the results, as a share of that result's size."""
    pairs = ([result.detach().cpu().double() for result in pair] for pair in zip(step(), eager(), strict=True))
    return float(torch.stack([(got - expected).norm() / expected.norm() for got, expected in pairs]).max())


def time_against(case: Case, make_other: Callable[[], Function], device: str, rounds: int) -> list[str]:
    """The cells for a contender that a chip's software may refuse. That must not cost its owner the whole run."""
    try:
        ours, theirs, eager = measure.make_steps(case, [case.ours, make_other(), case.eager], case.rows, device)
        error = difference(theirs, eager)
    except Exception as refusal:
        return ["failed: " + str(refusal).strip().partition("\n")[0].replace("|", "/")]
    ours_ms, ms = measure.median_ms([ours, theirs], min(rounds, case.most_rounds), device)
    return [f"{ours_ms:.3f}", f"{ms:.3f}", f"{ms / ours_ms:.2f}x", f"{error:.2g}"]


def report_rivals(cases: Sequence[Case], device: str, rounds: int) -> Table:
    table = Table("case", "against", "ours, ms", "theirs, ms", "speed-up", "their difference from eager")
    for case in cases:
        if case.name in RIVALS:
            table.add(
                case.name,
                "torch_npu's fused operator",
                *time_against(case, functools.partial(RIVALS.__getitem__, case.name), device, rounds),
            )
        if case.compiles:
            # torch_npu's own backend needs no Triton port.
            compiled = functools.partial(torch.compile, case.eager, dynamic=False, backend="npu")
            table.add(case.name, "torch.compile", *time_against(case, compiled, device, rounds))
    return table


def report_time(cases: Sequence[Case], device: str, rounds: int) -> tuple[Table, dict[str, float]]:
    on_cpu = device == "cpu"
    table = Table(
        "case", "first input", "ours, ms", "eager, ms", "against eager", *["compile, ms", "against compile"] * on_cpu
    )
    speed_ups, digits = {}, 2 if on_cpu else 3
    for case in cases:
        compiled = [torch.compile(case.eager, dynamic=False)] if case.compiles and on_cpu else []
        steps = measure.make_steps(case, [case.ours, case.eager, *compiled], case.rows, device)
        # A time counts only for the same result.
        if not (error := difference(*steps[:2])) < 0.05:
            raise SystemExit(f"{case.name}: our result differs from eager's by {error:.2g} of its size")
        ours, *others = measure.median_ms(steps, min(rounds, case.most_rounds), device)
        speed_ups[case.name] = others[0] / ours
        shape = "x".join(map(str, case.inputs(case.rows)[0].shape))
        cells = (cell for ms in others for cell in (f"{ms:.{digits}f}", f"{ms / ours:.2f}x"))
        table.add(case.name, shape, f"{ours:.{digits}f}", *cells)
    return table, speed_ups


def report_growth(cases: Sequence[Case], device: str, rounds: int) -> Table:
    table = Table("case", "results, MiB", "our peak, MiB", "eager's peak, MiB", "10x the rows, ms", "growth")
    for case in cases:
        ours, eager = measure.make_steps(case, [case.ours, case.eager], case.rows, device)
        sizes = [measure.result_bytes(ours), measure.peak_bytes(ours, device), measure.peak_bytes(eager, device)]
        growth = []
        if case.grows:
            (large,) = measure.make_steps(case, [case.ours], 10 * case.rows, device)
            small_ms, large_ms = measure.median_ms([ours, large], max(3, rounds // 3), device)
            growth = [f"{large_ms:.0f}", f"{large_ms / small_ms:.1f}x"]
        table.add(case.name, *(f"{size / MIB:.1f}" for size in sizes), *growth)
    return table


def report_overhead(device: str, rounds: int) -> Table:
    table = Table("rms_norm of 1x64", "ours, us", "transformers' eager, us", "ours over eager")
    for name, (ours, eager) in overhead.microseconds(device, rounds).items():
        table.add(name, f"{ours:.0f}", f"{eager:.0f}", f"{ours / eager:.2f}")
    return table


def report_estimates(estimates: Sequence[Estimate]) -> tuple[Table, Table]:
    """All of them, and the README's few."""
    print("\nEstimated for an Ascend 910B1, not measured. The limit is the least traffic at 1.5 TB/s, or cube peak.")
    columns = ["of the limit", "traffic", "pipe"]
    table = Table("case", "limit", "forward, us", *columns, "backward, us", *columns, "published")
    headlines = {}
    for estimate in estimates:
        cells = [
            (f"{d.estimated_us:.0f}", f"{d.share_of_limit:.1%}", f"{d.traffic:.3f}x", d.limiting_pipe)
            for d in estimate.run()
        ]
        both = [cell for direction in cells for cell in direction] + [""] * 4 * (2 - len(cells))
        table.add(estimate.label, estimate.forward.limit, *both, estimate.published)
        headlines[estimate.label] = [estimate.forward.limit, *(f"{us} µs, {share}" for us, share, *_ in cells)]
    summary = Table("case", "limit", "forward, and its share of the limit", "backward")
    for label, name in HEADLINES.items():
        if label in headlines:
            summary.add(name, *headlines[label])
    return table, summary


class Tee:
    """Standard output that also goes to a file, line by line, so that a run that stops early still leaves a report."""

    def __init__(self, file: TextIO) -> None:
        self._files = sys.stdout, file

    def write(self, text: str) -> int:
        return min(file.write(text) for file in self._files)

    def flush(self) -> None:
        for file in self._files:
            file.flush()


def report_chip(cases: Sequence[Case], rounds: int, with_overhead: bool) -> None:
    name = time.strftime("mindspeed_ops-benchmark-%Y%m%d-%H%M%S.md")
    with open(name, "x", encoding="utf-8") as file, contextlib.redirect_stdout(Tee(file)):
        doctor = subprocess.run(
            [sys.executable, "-m", "mindspeed_ops", "doctor"], stdout=subprocess.PIPE, text=True, cwd="/"
        )
        print(f"```text\n{doctor.stdout}TASK_QUEUE_ENABLE={os.environ.get('TASK_QUEUE_ENABLE', '')}\n```")
        report_time(cases, "npu", rounds)
        if with_overhead:
            report_overhead("npu", rounds)
        report_growth(cases, "npu", rounds)
        report_rivals(cases, "npu", rounds)
    print(f"\nWrote {name}. Please send it to us: no chip has confirmed our estimates yet.")


def main() -> None:
    cases, estimates = declared("CASES"), declared("ESTIMATES")
    names = [*dict.fromkeys(item.name for item in cases + estimates), overhead.NAME]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "npu"])
    parser.add_argument("--rounds", type=int, default=21, help="timed turns of each implementation")
    parser.add_argument("--only", action="append", choices=names, metavar="NAME", help="run just this case")
    parser.add_argument("--part", choices=["measured", "estimated"], help="on the host, run just this half")
    parser.add_argument("--publish", action="store_true", help="also write the results into the README and the docs")
    options = parser.parse_args()
    on_host = mindspeed_ops.status().target == "host"
    if options.rounds < 1:
        parser.error(f"--rounds must be above zero, got {options.rounds}")
    if options.device == "npu" and mindspeed_ops.get_available_device() != "npu":
        parser.error("--device npu needs torch_npu and an NPU, and none was found")
    if options.publish and (options.only or not on_host):
        parser.error("--publish needs a run of every case, on the host wheel")
    os.environ["MINDSPEED_OPS_STRICT"] = "1"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    cases, estimates = (
        [item for item in items if item.name in (options.only or names)] for items in (cases, estimates)
    )

    print(
        f"{mindspeed_ops.status().target} wheel on {options.device}, torch {torch.__version__}, "
        f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    )
    if options.device == "npu":
        return report_chip(cases, options.rounds, overhead.NAME in (options.only or names))
    if options.part != "estimated":
        times, speed_ups = report_time(cases, options.device, options.rounds)
        tables = {"times": times.lines, "memory": report_growth(cases, options.device, options.rounds).lines}
        if overhead.NAME in (options.only or names):
            tables["overhead"] = report_overhead(options.device, options.rounds).lines
        if options.publish:
            publish_measured(tables, {name: speed_ups[name] for name in CHARTED})
    if on_host and options.part != "measured":
        table, summary = report_estimates(estimates)
        if options.publish:
            publish_estimated(table.lines, summary.lines)


if __name__ == "__main__":
    main()
