"""Holds each benchmark's estimates to their goals, and to the bytes and instructions that counts/ records."""

import importlib

import pytest
from processes import ROOT

from mindspeed_ops import sim

FAMILIES = [path.stem.removeprefix("bench_") for path in sorted((ROOT / "benchmarks").glob("bench_*.py"))]


def counts_of(profile):
    return f"{profile.gm_bytes} {sum(sum(kernel.instructions.values()) for kernel in profile.kernels)}"


@pytest.mark.parametrize("family", FAMILIES)
def test_traffic_instructions_and_share_of_the_limit(family, request):
    lines = []
    for estimate in importlib.import_module(f"bench_{family}").ESTIMATES:
        if estimate.slow:
            continue
        with sim.checked(False):
            directions = estimate.run()
        for direction in directions:
            assert 1 <= direction.traffic <= direction.work.most_traffic, estimate.label
            # The model's memory is 6% faster than the limit, before a copy's overhead.
            assert direction.work.least_share <= direction.share_of_limit <= 1.06, estimate.label
        lines.append(f"{estimate.label}: {', '.join(counts_of(direction.profile) for direction in directions)}")
    recorded = ROOT / f"tests/sim/counts/{family}.txt"
    if request.config.getoption("--update-counts"):
        recorded.write_text("".join(f"{line}\n" for line in lines))
    assert lines == recorded.read_text().splitlines(), "if the change is meant, run with --update-counts"
