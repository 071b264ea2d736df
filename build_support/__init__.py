"""The build: choosing a target, running CMake, and staging the result into the wheel. None of it is installed."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

VERSION = "0.1.0"
OLDEST_TORCH = "2.7.1"
ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
# The lines of `make` that show how far a build for a chip has come.
BUILT_TARGET = "Built target "


class BuildError(SystemExit):
    """Ends the build with a message and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"mindspeed_ops: error: {message}")


def say(message: str) -> None:
    print(f"mindspeed_ops: {message}", flush=True)


def run_quietly(*command: str | Path, progress: str | None = None, **options: Any) -> None:
    """Shows the lines that hold `progress` as they come, and the rest only if the command fails."""
    words, lines = [str(word) for word in command], []
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as process:
        for line in process.stdout or ():
            lines.append(line)
            if progress and progress.encode() in line:
                print(line.decode(errors="replace"), end="", flush=True)
    if process.returncode != 0:
        sys.stderr.buffer.writelines(lines)
        raise BuildError(f"this command failed with status {process.returncode}: {shlex.join(words)}")


def switch(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "").strip().lower()
    return value not in ("0", "false", "no", "off") if value else default


def max_jobs() -> int:
    value = os.environ.get("MAX_JOBS", "").strip()
    if not value:
        return len(os.sched_getaffinity(0))
    if not value.isdecimal() or int(value) < 1:
        raise BuildError(f"MAX_JOBS must be a whole number above zero, got {value!r}")
    return int(value)
