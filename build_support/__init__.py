"""The build: choosing a target, running CMake, and staging the result into the wheel. None of it is installed."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any

VERSION = "0.1.0"
ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"


class BuildError(SystemExit):
    """Ends the build with a message and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"mindspeed_ops: error: {message}")


def say(message: str) -> None:
    print(f"mindspeed_ops: {message}", flush=True)


def run(*command: str | Path, **options: Any) -> None:
    words = [str(word) for word in command]
    status = subprocess.run(words, check=False, **options).returncode
    if status != 0:
        raise BuildError(f"this command failed with status {status}: {shlex.join(words)}")


def minor_version(version: str) -> tuple[int, int]:
    major, minor = re.findall(r"\d+", version)[:2]
    return int(major), int(minor)


def max_jobs() -> int:
    value = os.environ.get("MAX_JOBS", "")
    if not value:
        return len(os.sched_getaffinity(0))
    if not value.isdecimal() or int(value) < 1:
        raise BuildError(f"MAX_JOBS must be a whole number above zero, got {value!r}")
    return int(value)
