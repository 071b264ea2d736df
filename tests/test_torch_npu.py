"""The NPU binding under the unmodified torch_npu wheel, on sim/acl_runtime. None of this is a run on a chip."""

import json
import re
import signal
import sys

import pytest
from processes import ROOT, TARGET, python, run, slowly, spread_over

pytestmark = [
    pytest.mark.torch_npu,
    pytest.mark.skipif(TARGET != "host", reason="a chip's wheel runs the operator tests on the chip itself"),
]

# One launch through aclnn and one direct. scenarios.py has every operator.
BOTH_LAUNCHES = """
import torch, mindspeed_ops
from mindspeed_ops._core.operators import OPERATORS
from mindspeed_ops._core.samples import Samples, disagreement, run_sample

for name in ("causal_conv1d", "grouped_matmul"):
    operator = OPERATORS[name]
    got = run_sample(operator.function, operator.sample(Samples("npu", torch.bfloat16)))
    expected = run_sample(getattr(mindspeed_ops.reference, name), operator.sample(Samples("cpu", torch.bfloat16)))
    assert disagreement(got, expected, operator.tolerance) is None
"""


@pytest.fixture(scope="module")
def rig():
    output = run(sys.executable, "-m", "build_support.npu_rig", cwd=ROOT, timeout=1200).stdout
    variables = json.loads(output.splitlines()[-1])
    if "unavailable" in variables:
        pytest.skip(variables["unavailable"])
    return {**variables, "PYTHONPATH": f"{variables['PYTHONPATH']}:{ROOT / 'tests/npu'}", "ASCEND_HOME_PATH": None}


def pytest_in(environment, *arguments):
    options = ["-q", "-p", "host_acl", "-p", "no:cacheprovider", "-m", "not builtins and not slow"]
    output = run(sys.executable, "tests/run.py", *options, *arguments, env=environment, cwd=ROOT).stdout
    return int(re.search(r"(\d+) passed", output)[1])


@pytest.mark.parametrize("half", [0, slowly(1)])
def test_the_operator_tests_on_npu_tensors(rig, half):
    assert pytest_in(rig, "--share", half, 2, "tests/ops") > 150


@pytest.mark.parametrize(("mode", "third"), spread_over("012"))
def test_streams_devices_and_lifetimes_in_each_task_queue_mode(rig, mode, third):
    assert pytest_in({**rig, "TASK_QUEUE_ENABLE": mode}, "--share", third, 3, "tests/npu/scenarios.py") > 30


@pytest.mark.parametrize(("first", "mode"), [("torch", "0"), slowly("torch_npu", "1"), ("mindspeed_ops", "2")])
def test_any_import_order_touches_no_device_until_the_first_call(rig, first, mode):
    imports = f"""
        import {first}, mindspeed_ops, host_acl, torch
        assert not mindspeed_ops.status().problems
        assert not torch.npu.is_initialized() and host_acl.counters()["init_calls"] == 0
    """
    after = "assert host_acl.counters()['init_calls'] == 1"
    python(imports, BOTH_LAUNCHES, after, env={**rig, "TASK_QUEUE_ENABLE": mode})


def test_without_autoload_the_wheel_imports_torch_npu_itself(rig):
    python("import mindspeed_ops", BOTH_LAUNCHES, env={**rig, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})


def test_a_device_can_be_chosen_after_import_and_fork(rig):
    fork = """
        import os, sys, mindspeed_ops, torch
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        torch.npu.set_device(1)
    """
    python(fork, BOTH_LAUNCHES, "import host_acl; assert host_acl.counters()['tasks_on_0'] == 0", env=rig)


def test_an_npu_in_use_before_the_import_warns_with_the_line_that_avoids_it(rig):
    late = "import torch; torch.ones(1).npu(); import mindspeed_ops"
    warning = python(late, BOTH_LAUNCHES, env=rig).stderr
    assert "the NPU was in use before mindspeed_ops was imported" in warning
    line = re.search(r"export ASCEND_CUSTOM_OPP_PATH=.*", warning)[0]
    again = run("bash", "-c", f'{line}; exec "$0" -c "$1"', sys.executable, late, env=rig)
    assert "was in use" not in again.stderr


def test_after_a_late_import_a_failure_in_cann_repeats_the_remedy(rig):
    fail = "torch.ops.mindspeed_ops.causal_conv1d_forward(torch.ones(1, 5, 8).npu(), torch.ones(9, 8).npu())"
    for imports, is_late in (
        ("import torch; torch.ones(1).npu(); import mindspeed_ops", True),
        ("import mindspeed_ops, torch", False),
    ):
        error = python(imports, fail, env=rig, status=1).stderr.partition("GetWorkspaceSize failed")[2]
        assert error and ("export ASCEND_CUSTOM_OPP_PATH=" in error) == is_late


@pytest.mark.parametrize("mode", [slowly("0"), "2"])
def test_a_refused_direct_launch_raises(rig, mode):
    code = """
        import torch, mindspeed_ops, host_acl
        a, d = torch.ones(16, 16).bfloat16().npu(), torch.ones(16, 16).npu()
        torch.npu.synchronize()
        with host_acl.launches_refused():
            mindspeed_ops.bf16_gemm_nt(a, a, d)
            torch.npu.synchronize()
    """
    error = python(code, env={**rig, "TASK_QUEUE_ENABLE": mode}, status=1).stderr
    assert "gemm: CANN refused the kernel's launch with status 107003" in error


def test_torch_npu_without_cann_says_to_source_it(rig):
    error = python("import mindspeed_ops", env={**rig, "LD_LIBRARY_PATH": None}, status=1).stderr
    assert re.search(r"\nImportError: mindspeed_ops: torch_npu is installed.*libhccl.*Source CANN's set_env.sh", error)


def test_a_chip_wheel_without_torch_npu_says_to_install_it(rig):
    warning = python("import mindspeed_ops", env={**rig, "PYTHONPATH": None}).stderr
    assert "the wheel was built for ascend910b, and torch_npu is not installed" in warning


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"HOST_ACL_SOC": "Ascend910_9382"}, "the wheel was built for ascend910b, and the chip is Ascend910_9382"),
        ({"MINDSPEED_OPS_LIB_DIR": None}, "the tensors are on npu, and this host wheel has kernels for cpu"),
    ],
)
def test_the_wrong_wheel_names_both_sides_at_first_use(rig, changes, message):
    result = python("import mindspeed_ops; print('imported')", BOTH_LAUNCHES, env={**rig, **changes}, status=1)
    assert "imported" in result.stdout
    assert message in result.stderr


def test_the_first_910_is_no_a2(rig):
    code = "import mindspeed_ops, torch; torch.npu.get_device_name = lambda _: 'Ascend910B'"
    error = python(code, BOTH_LAUNCHES, env=rig, status=1).stderr
    assert "the chip is Ascend910B. The kernels need an Atlas A2 or A3" in error


def test_a_private_format_goes_to_cann_for_conversion_and_is_not_read_as_it_lies(rig):
    code = """
        import torch, torch_npu, mindspeed_ops
        torch.npu.config.allow_internal_format = True
        for name, code in (("NCHW", 0), ("FRACTAL_NZ", 29)):
            x = torch_npu.empty_with_format((2, 2, 32, 32), dtype=torch.float16, device="npu", acl_format=code)
            mindspeed_ops.rms_norm(x).cpu()
            print(name, "was read", flush=True)
    """
    # The conversion is one of CANN's own operators, which this runtime stops at.
    result = python(code, env=rig, status=-signal.SIGABRT)
    assert "NCHW was read" in result.stdout and "FRACTAL_NZ was read" not in result.stdout
    assert "the host ACL runtime has no aclCreateTensorDesc" in result.stderr


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({}, None),
        ({"HOST_ACL_SOC": "Ascend910_9382"}, "the chip is Ascend910_9382"),
        ({"MINDSPEED_OPS_LIB_DIR": None}, "this host wheel has kernels for cpu"),
    ],
)
def test_doctor_on_an_npu(rig, changes, problem):
    result = run(
        sys.executable, "-m", "mindspeed_ops", "doctor", "--json", env={**rig, **changes}, status=int(bool(problem))
    )
    report = json.loads(result.stdout[result.stdout.index("{") :])
    assert report["versions"]["chip"] == changes.get("HOST_ACL_SOC", "Ascend910B1")
    assert set(report["checks"].values()) == {"reference" if problem else "ok"}
    assert [problem in found["message"] for found in report["problems"]] == ([True] if problem else [])


def test_the_example_trains_on_npu_tensors_as_it_does_on_the_host(rig):
    def losses(*through, env):
        example = [ROOT / "examples/train_qwen3_next.py", "--steps=3", "--batch-size=2", "--generate=3"]
        output = run(sys.executable, *through, *example, env=env).stdout
        return output, [float(loss) for loss in re.findall(r"^ +\d/3 +(\S+)", output, re.M)]

    (output, on_npu), (_, on_host) = losses("-m", "cpu_alias", env=rig), losses(env={})
    assert "ascend910b wheel on npu" in output and "the same best byte at 3 of 3" in output
    assert len(on_host) == 2 and on_npu == pytest.approx(on_host, abs=2e-4)


def test_the_group_torch_npu_has_the_real_signatures_and_passes_calls_on(rig):
    assert (
        "RuntimeWarning" not in run(sys.executable, "-m", "cpu_alias", ROOT / "tests/npu/stand_ins.py", env=rig).stderr
    )


@pytest.mark.slow
def test_the_benchmark_on_an_npu_times_the_fused_rivals_and_leaves_one_file(rig, tmp_path):
    command = [ROOT / "benchmarks/run.py", "--device=npu", "--rounds=1", "--only=top-k", "--only=call overhead"]
    run(sys.executable, "-m", "cpu_alias", *command, env=rig, cwd=tmp_path)
    (report,) = tmp_path.glob("*.md")
    text = report.read_text()
    assert "Ascend910B1" in text and "| forward and backward |" in text
    assert re.search(r"\| top-k \| torch_npu's fused operator \| [\d.]+ \| [\d.]+ \| [\d.]+x \| 0 \|", text)
