"""Holds each benchmark's estimates to their goals, and to the bytes and instructions that counts/ records."""

import case
import pytest
from processes import ROOT

from mindspeed_ops import sim

ESTIMATES = [
    pytest.param(stem, estimate, id=estimate.label, marks=[pytest.mark.slow] * estimate.slow)
    for stem, module in case.modules().items()
    for estimate in module.ESTIMATES
]


def counts_of(profile):
    return f"{profile.gm_bytes} {sum(sum(kernel.instructions.values()) for kernel in profile.kernels)}"


@pytest.mark.parametrize(("family", "estimate"), ESTIMATES)
def test_traffic_instructions_and_share_of_the_limit(family, estimate, request):
    with sim.checked(False):
        directions = estimate.run()
    for direction in directions:
        assert 1 <= direction.traffic <= direction.work.most_traffic
        assert direction.work.least_share <= direction.share_of_limit <= 1
    counts, file = (
        ", ".join(counts_of(direction.profile) for direction in directions),
        ROOT / f"tests/sim/counts/{family}.txt",
    )
    recorded = dict(line.split(": ") for line in file.read_text().splitlines()) if file.exists() else {}
    if request.config.getoption("--update-counts"):
        recorded[estimate.label] = counts
        file.write_text("".join(f"{label}: {line}\n" for label, line in recorded.items()))
    assert counts == recorded.get(estimate.label), "if the change is meant, run with --update-counts"
