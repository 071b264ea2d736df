"""The estimate is computed, not timed, so these figures are the same on every machine."""

import dataclasses
import itertools
import json

import pytest
import torch

import mindspeed_ops as ops
from mindspeed_ops import sim


def test_the_cache_spares_hbm_what_is_read_again():
    a, b, d = (torch.ones(1024, 1024, dtype=torch.bfloat16) for _ in range(3))
    with sim.profile() as profile:
        ops.bf16_gemm_nt(a, b, d)
    assert profile.gm_bytes > 2 * profile.missed_bytes and profile.missed_bytes == a.nbytes + b.nbytes + d.nbytes
    assert "cube MTE2 us" in str(profile) and {"Mmad", "Fixpipe"} <= {span[0] for span in profile.kernels[0].timeline}


def small_step():
    x, weight = torch.ones(960, 512, requires_grad=True), torch.ones(512, requires_grad=True)
    torch.autograd.grad(ops.rms_norm(x, weight), [x, weight], x.detach())


def test_the_table_and_the_trace(tmp_path):
    with sim.profile() as profile:
        small_step()
    small_step()
    names = ["MindspeedNorm", "MindspeedNormGrad", "MindspeedColumnSum"]
    assert [kernel.name for kernel in profile.kernels] == names
    assert [line.split()[0] for line in str(profile).splitlines()] == ["Estimated", "kernel", *names, "total"]

    profile.export_chrome_trace(tmp_path / "a trace.json")
    spans = [
        event for event in json.loads((tmp_path / "a trace.json").read_text())["traceEvents"] if event["ph"] == "X"
    ]
    assert {"DataCopyPad in", "Mul", "DataCopyPad out", *names} <= {span["name"] for span in spans}
    assert max(span["ts"] + span["dur"] for span in spans) == pytest.approx(profile.estimated_us)
    for track in range(5):
        for first, second in itertools.pairwise(span for span in spans if span["tid"] == track):
            assert first["ts"] + first["dur"] <= second["ts"] + 1e-6
    copy_in, cast = (next(span for span in spans if span["tid"] == track) for track in (3, 2))
    assert cast["ts"] >= copy_in["ts"] + copy_in["dur"]


def test_another_chip_has_its_own_cores_and_clock():
    kernels = []
    for soc in ("ascend910b1", "Ascend910B3", "910b4"):
        with sim.profile(soc=soc) as profile:
            small_step()
        kernels.append(profile.kernels[0])
    assert [kernel.blocks for kernel in kernels] == [48, 40, 40]
    assert kernels[2].busy_us["V"] == pytest.approx(kernels[1].busy_us["V"] * 1800 / 1500)
    assert ops.get_vector_num() == 48


def test_bad_uses():
    with (
        pytest.raises(ValueError, match=r"soc must be one of ascend910b1, .* got 'ascend310'"),
        sim.profile("ascend310"),
    ):
        pass
    with pytest.raises(ValueError, match="vector_cores must be a whole number from 1 to 1024, got 0"):
        sim.chip(vector_cores=0)
    with sim.profile(), pytest.raises(RuntimeError, match="do not nest"), sim.profile():
        pass


def test_settings_that_overlap_and_end_in_the_order_that_they_began():
    """As in two threads, each with a block of its own."""
    before, first, second = (
        sim._settings.current(),
        sim.profile("ascend910b4"),
        sim.checked(not sim._settings.current().checked),
    )
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert sim._settings.current() == dataclasses.replace(before, checked=not before.checked)
    second.__exit__(None, None, None)
    assert sim._settings.current() == before
