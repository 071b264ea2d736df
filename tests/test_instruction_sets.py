"""sim/ chooses its SIMD code at run time. The other tests run only this machine's best."""

import sys

import pytest
import torch
from processes import ROOT, TARGET, run

LADDER = ["DEFAULT", "AVX2", "AVX512"]
BEST = torch.backends.cpu.get_cpu_capability()


@pytest.mark.skipif(TARGET != "host", reason="only the host target has sim/")
@pytest.mark.parametrize("capability", LADDER[: LADDER.index(BEST)] if BEST in LADDER else [])
def test_the_operators_on_a_lesser_instruction_set(capability):
    selection = "test_rms_norm_gated or saturated or nan or test_the_kernel_agrees"
    environment = {"ATEN_CPU_CAPABILITY": capability.lower()}
    result = run(sys.executable, "tests/run.py", "-q", "tests/ops", "-k", selection, env=environment, cwd=ROOT)
    assert " passed" in result.stdout
