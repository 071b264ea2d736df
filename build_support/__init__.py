"""The build: choosing a target, running CMake, and staging the result into the wheel. None of it is installed."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

VERSION = "0.1.0"
OLDEST_TORCH = "2.7.1"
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


def run_quietly(*command: str | Path, **options: Any) -> None:
    """Shows the output only if the command fails."""
    with tempfile.TemporaryFile() as output:
        try:
            run(*command, stdout=output, stderr=subprocess.STDOUT, **options)
        except BuildError:
            output.seek(0)
            sys.stderr.buffer.write(output.read())
            raise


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
