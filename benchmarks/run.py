"""Times forward plus backward in bf16, beside PyTorch eager and torch.compile, and estimates device time."""

from __future__ import annotations

import argparse
import os
import statistics
from collections.abc import Sequence

import measure
import torch
from case import Case, Estimate, declared

import mindspeed_ops

MIB = 2**20


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def check_agreement(case: Case, ours: measure.Step, eager: measure.Step) -> None:
    """A time counts only for the same result."""
    for got, expected in zip(ours(), eager(), strict=True):
        got, expected = got.detach().cpu().double(), expected.detach().cpu().double()
        if not (error := float((got - expected).norm() / expected.norm())) < 0.05:
            raise SystemExit(f"{case.name}: our result differs from eager's by {error:.2g} of its size")


def report_time(cases: Sequence[Case], device: str, rounds: int) -> None:
    print_header("case", "shape", "ours, ms", "eager, ms", "compile, ms", "against eager", "against compile")
    ratios = []
    for case in cases:
        # torch_npu's own backend needs no Triton port.
        compiled = torch.compile(case.eager, dynamic=False, backend="inductor" if device == "cpu" else "npu")
        steps = measure.make_steps(case, [case.ours, case.eager, *[compiled] * case.compiles], case.rows, device)
        check_agreement(case, *steps[:2])
        ours, eager, *compiled_ms = measure.median_ms(steps, min(rounds, case.most_rounds), device)
        ratios += [ms / ours for ms in compiled_ms]
        time, ratio = (f"{compiled_ms[0]:.1f}", f"{ratios[-1]:.2f}x") if compiled_ms else ("", "")
        shape = "x".join(map(str, case.inputs(case.rows)[0].shape))
        print_row(case.name, shape, f"{ours:.1f}", f"{eager:.1f}", time, f"{eager / ours:.2f}x", ratio)
    if ratios:
        print(f"\nGeometric mean against torch.compile: {statistics.geometric_mean(ratios):.2f}x")


def report_growth(cases: Sequence[Case], device: str, rounds: int) -> None:
    print_header("case", "results, MiB", "our peak, MiB", "eager's peak, MiB", "10x the rows, ms", "growth")
    for case in cases:
        ours, eager = measure.make_steps(case, [case.ours, case.eager], case.rows, device)
        sizes = [measure.result_bytes(ours), measure.peak_bytes(ours, device), measure.peak_bytes(eager, device)]
        growth = ["", ""]
        if case.grows:
            (large,) = measure.make_steps(case, [case.ours], 10 * case.rows, device)
            small_ms, large_ms = measure.median_ms([ours, large], max(3, rounds // 3), device)
            growth = [f"{large_ms:.0f}", f"{large_ms / small_ms:.1f}x"]
        print_row(case.name, *(f"{size / MIB:.1f}" for size in sizes), *growth)


def report_estimates(estimates: Sequence[Estimate]) -> None:
    print("\nEstimated for an Ascend 910B1, not measured. The limit is the least traffic at 1.5 TB/s, or cube peak.")
    columns = ["of the limit", "traffic", "pipe"]
    print_header("case", "limit", "forward, us", *columns, "backward, us", *columns)
    for estimate in estimates:
        cells = []
        for d in estimate.run():
            cells += [f"{d.profile.estimated_us:.0f}", f"{d.share_of_limit:.1%}", f"{d.traffic:.3f}x", d.limiting_pipe]
        print_row(estimate.label, estimate.forward.limit, *cells, *[""] * (8 - len(cells)))


def main() -> None:
    cases = declared("CASES")
    estimates = declared("ESTIMATES")
    names = list(dict.fromkeys(item.name for item in cases + estimates))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "npu"])
    parser.add_argument("--rounds", type=int, default=21, help="timed turns of each implementation")
    parser.add_argument("--only", action="append", choices=names, help="run just this case")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be above zero, got {options.rounds}")
    if options.device == "npu" and mindspeed_ops.get_available_device() != "npu":
        parser.error("--device npu needs torch_npu and an NPU, and none was found")
    os.environ["MINDSPEED_OPS_STRICT"] = "1"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    cases = [case for case in cases if case.name in (options.only or [case.name])]

    print(
        f"{mindspeed_ops.status().target} wheel on {options.device}, torch {torch.__version__}, "
        f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}"
    )
    report_time(cases, options.device, options.rounds)
    report_growth(cases, options.device, options.rounds)
    if mindspeed_ops.status().target == "host":
        report_estimates([e for e in estimates if e.name in (options.only or [e.name])])


if __name__ == "__main__":
    main()
