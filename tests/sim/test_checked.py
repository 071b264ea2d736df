import ctypes
import re
import sys
from pathlib import Path

import kernel_library
import pytest
import torch
from harness import assert_same
from processes import ROOT, python, run, slowly, spread_over

from mindspeed_ops import sim
from mindspeed_ops._core.operators import OPERATORS
from mindspeed_ops._core.samples import Samples, run_sample


def bugs_of(file):
    """For each key, the message and the lines of its case."""
    lines = (Path(__file__).parent / file).read_text().splitlines()
    case = re.compile(r"if \((?:TILING_KEY_IS\(|key == )(\d+)")
    starts = [number for number, line in enumerate(lines, 1) if case.search(line)]
    bugs = {
        int(case.search(lines[first - 1])[1]): (re.search("// (.*)", lines[first - 1])[1], range(first, last))
        for first, last in zip(starts, [*starts[1:], len(lines)], strict=True)
    }
    assert list(bugs) == list(range(len(starts)))
    return bugs


BUGS, CUBE_BUGS = bugs_of("op_kernel/bug.cpp"), bugs_of("cube_bugs.cpp")


def launch(aclnn, key, planted):
    aclnn("MindspeedBug", torch.ones(128), key, planted, torch.empty(128))


@pytest.mark.parametrize("key", BUGS)
def test_each_bug_is_caught_at_its_line_and_its_repair_is_clean(aclnn, key):
    message, lines = BUGS[key]
    with sim.checked():
        launch(aclnn, key, False)
        with pytest.raises(RuntimeError, match=rf"^MindspeedBug, core [01], \S*bug.cpp:\d+: {message}") as caught:
            launch(aclnn, key, True)
    assert int(re.search(r"\.cpp:(\d+):", str(caught.value))[1]) in lines


def fault_of(key, bug):
    run_kernel = ctypes.CDLL(f"{kernel_library.folder()}/libcube_bugs.so").mindspeed_sim_cube_bug
    run_kernel.restype = ctypes.c_char_p
    with sim.checked():
        return run_kernel(ctypes.c_int64(key), bug).decode()


def test_an_event_id_must_be_released():
    assert "the kernel ends with no ReleaseEventID for an AllocEventID" in fault_of(-1, True)


@pytest.mark.parametrize("key", CUBE_BUGS)
def test_each_bug_of_a_mixed_kernel_is_caught_at_its_line_and_its_repair_is_clean(key):
    message, lines = CUBE_BUGS[key]
    repaired, planted = fault_of(key, False), fault_of(key, True)
    assert repaired == ""
    found = re.match(rf"CubeBug, core 0 \((?:cube|vector [01])\), \S*cube_bugs.cpp:(\d+): {message}", planted)
    assert found and int(found[1]) in lines, planted


def test_a_missing_sync_is_found_although_the_result_is_right(aclnn):
    results = [torch.empty(128), torch.empty(128)]
    with sim.checked(False):
        for planted, y in zip((False, True), results, strict=True):
            aclnn("MindspeedBug", torch.zeros(128), 21, planted, y)
    assert_same(results, [torch.ones(128)] * 2)


@pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
def test_every_mode_gives_the_same_bits(operator):
    def results():
        samples = [operator.sample(Samples("cpu", dtype)) for dtype in operator.dtypes]
        return [result for sample in samples for result in run_sample(operator.function, sample)]

    with sim.checked(False):
        fast = results()
    with sim.checked(), sim.profile():
        assert_same(results(), fast)


@pytest.mark.parametrize(("cores", "half"), spread_over([48, 3]) + [slowly(40, half) for half in range(2)])
def test_the_operator_tests_in_checked_mode(cores, half):
    selection = [
        "tests/ops",
        # These launch only the samples, which the test above covers.
        *(f"--ignore=tests/ops/test_{name}.py" for name in ("api", "every_operator", "torch_ops", "transforms")),
        "-m",
        "not compiler and not slow",
        "-k",
        "not reference",
    ]
    arguments = ["-q", "-p", "no:cacheprovider", f"--vector-cores={cores}", "--share", half, 2, *selection]
    output = run(sys.executable, "tests/run.py", *arguments, env={"MINDSPEED_OPS_CHECK": "1"}, cwd=ROOT).stdout
    assert int(re.search(r"(\d+) passed", output)[1]) > 100


@pytest.mark.parametrize(("value", "status"), [("1", 1), ("0", 0)])
def test_the_variable_turns_checked_mode_on(aclnn, value, status):
    code = f"""
        import sys; sys.path[:0] = {[str(ROOT / "tests/sim"), str(ROOT / "tests")]}
        import torch, kernel_library
        kernel_library.load()("MindspeedBug", torch.ones(128), 19, True, torch.empty(128))
    """
    assert ("missing sync" in python(code, env={"MINDSPEED_OPS_CHECK": value}, status=status).stderr) == bool(status)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(128).half(), 0, False, torch.empty(128)), "no kernel takes these types: x=float16 y=float32"),
        ((torch.ones(128), 0, False, torch.empty(64)), r"y must have shape \[128\], got \[64\]"),
        ((torch.ones(256)[::2], 0, False, torch.empty(128)), "x must be contiguous"),
    ],
)
def test_the_first_phase_refuses_what_the_opdef_does_not_allow(aclnn, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        aclnn("MindspeedBug", *arguments)
