"""Checks an install by using it."""

from __future__ import annotations

import dataclasses
import platform
import sys
from dataclasses import dataclass

import torch

from .._bootstrap import runtime
from .._bootstrap.problem import Problem
from .._core.device import get_available_device
from .._core.dispatch import device_problem, with_reference
from .._core.operators import OPERATORS
from .._core.samples import Samples, disagreement, run_sample
from .._core.text import format_table
from .launcher import hook_problem
from .status import Status, status

REPORT_IT = "Please report this, with the output of `python -m mindspeed_ops doctor --json`."


@dataclass(frozen=True)
class Report:
    versions: dict[str, str | None]
    # For each operator: "ok", "failed", or "reference" where no kernel was there to check.
    checks: dict[str, str]
    status: Status

    def as_dict(self) -> dict[str, object]:
        problems = [{"message": problem.message, "remedy": problem.remedy} for problem in self.status.problems]
        return {**vars(self.status), "problems": problems, "versions": self.versions, "checks": self.checks}

    def __str__(self) -> str:
        versions = format_table([(name, value or "none") for name, value in self.versions.items()])
        results = {"ok": "kernel, agrees with its reference", "failed": "kernel, FAILED", "reference": "reference"}
        checked = dataclasses.replace(
            self.status, operators={name: results[state] for name, state in self.checks.items()}
        )
        count = len(self.status.problems)
        verdict = f"{count} problem{'s' * (count > 1)} found." if count else "No problem found."
        return f"{versions}\n\n{checked}\n\n{verdict}"


def _versions(device: str) -> dict[str, str | None]:
    manifest = runtime.manifest
    return {
        "mindspeed_ops": manifest.version if manifest else None,
        "commit": manifest.commit if manifest else None,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "torch_npu": getattr(sys.modules.get("torch_npu"), "__version__", None),
        "built with torch": manifest.torch_version if manifest else None,
        "built with CANN": manifest.cann_version if manifest else None,
        "chip": torch.get_device_module("npu").get_device_name() if device == "npu" else None,
        "cpu": f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
    }


def _device_problem(device: str) -> Problem | None:
    if runtime.blocker is not None or runtime.manifest is None:
        return None
    if runtime.manifest.device == "npu" and device != "npu":
        return Problem(
            f"the wheel was built for {runtime.manifest.target}, and torch_npu finds no NPU",
            "Check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES, or build with SOC_VERSION=host.",
        )
    return device_problem(device, None)


def _check(name: str, device: str) -> Problem | None:
    operator = OPERATORS[name]
    try:
        results = run_sample(operator.function, operator.sample(Samples(device, torch.bfloat16)))
        expected = run_sample(with_reference(operator.function), operator.sample(Samples("cpu", torch.bfloat16)))
        wrong = disagreement(results, expected, operator.tolerance)
    except Exception as error:
        wrong = str(error).strip().rstrip(".")
    return Problem(f"{name} failed on {device}: {wrong}", REPORT_IT) if wrong else None


def examine() -> Report:
    found, device = status(), get_available_device()
    wrong_device = _device_problem(device)
    problems = [*found.problems, *filter(None, [wrong_device, hook_problem()])]
    checks = dict.fromkeys(OPERATORS, "reference")
    for name in OPERATORS:
        if found.operators[name] == "kernel" and wrong_device is None:
            failure = _check(name, device)
            checks[name] = "failed" if failure else "ok"
            problems += [failure] if failure else []
    backends = {name: "reference" if state == "reference" else "kernel" for name, state in checks.items()}
    return Report(_versions(device), checks, dataclasses.replace(found, operators=backends, problems=problems))
