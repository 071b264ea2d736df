"""Runs tests on a host build with AddressSanitizer and UBSan. It stays under build/, and nothing is installed."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path

from . import ROOT, BuildError, native
from .stage import stage
from .target import Target
from .toolchain import Toolchain

DEFAULT_TESTS = ["-q", "tests/ops", "-m", "not compiler and not slow"]


def runtime_library(name: str) -> str:
    command = [*shlex.split(os.environ.get("CXX") or "g++"), f"-print-file-name={name}"]
    path = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    if not Path(path).is_absolute():
        raise BuildError(f"--sanitize needs g++ with its {name}, and {command[0]} has none")
    return path


def run_sanitized(arguments: list[str]) -> int:
    # Python is not built with ASan, whose runtime must come first, and must find the C++ one already there.
    preload = [runtime_library(name) for name in ("libasan.so", "libstdc++.so")]
    host, toolchain = Target("host"), Toolchain.inspect()
    folder = native.build_project(host, toolchain, {"MINDSPEED_SANITIZE": "1"}, "install", variant="-sanitized").parent
    stage(folder / "installed", folder / "package", host, toolchain)
    environment = {
        "LD_PRELOAD": ":".join(preload),
        # Python and PyTorch leave memory behind on purpose.
        "ASAN_OPTIONS": "detect_leaks=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "MINDSPEED_OPS_LIB_DIR": str(folder / "package"),
        "PYTHONPATH": str(ROOT),
    }
    # A report ends the process, and would be lost if pytest held the real stderr.
    command = [sys.executable, "tests/run.py", "--capture=sys", *(arguments or DEFAULT_TESTS)]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, **environment}).returncode
