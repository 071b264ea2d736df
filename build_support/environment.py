"""The Python environment that build.sh works in."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from . import ROOT, BuildError, run, say
from .native import find_tool

VENV = ROOT / ".venv"
DEFAULT_TORCH = "torch==2.13.0"


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def pip_install(*arguments: str | Path) -> None:
    """Installs into this Python, and fails sooner than replace its torch."""
    with tempfile.TemporaryDirectory() as folder:
        constraints = Path(folder, "constraints.txt")
        torch = installed_version("torch")
        constraints.write_text(f"torch=={torch}\n" if torch else "")
        run(sys.executable, "-m", "pip", "install", "--quiet", "--constraint", constraints, *arguments)


def ensure_torch(arguments: list[str]) -> None:
    """Returns in a Python that has torch: this one, or after starting again with `arguments`, that of .venv."""
    if importlib.util.find_spec("torch") is not None:
        return
    if Path(sys.prefix).resolve() == VENV.resolve():
        say(f"installing {DEFAULT_TORCH} into {VENV}")
        # Without NumPy, importing torch warns.
        pip_install(DEFAULT_TORCH, "numpy")
        importlib.invalidate_caches()
        return
    python = VENV / "bin/python"
    if not (VENV / "bin/pip").exists():
        say(f"{sys.executable} has no torch, so making {VENV}")
        run(sys.executable, "-m", "venv", VENV)
    if not python.exists():
        raise BuildError(f"{python} is missing or a broken link; remove {VENV} and run this again")
    os.chdir(ROOT)
    os.execv(python, [str(python), "-m", "build_support", *arguments])


def numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def ensure_build_tools() -> None:
    cmake = find_tool("cmake")
    cmake_version = subprocess.run([cmake, "--version"], capture_output=True, text=True).stdout if cmake else ""
    satisfied = {
        "setuptools>=77": numbers(installed_version("setuptools") or "") >= [77],
        "cmake>=3.21": numbers(cmake_version) >= [3, 21],
        "ninja": find_tool("ninja") is not None,
    }
    if missing := [requirement for requirement, present in satisfied.items() if not present]:
        say(f"installing {', '.join(missing)}")
        pip_install(*missing)


def install_wheel(wheel: Path) -> None:
    for other in importlib.metadata.distributions(name="mindspeed_ops", path=[p for p in sys.path if p != str(ROOT)]):
        if not re.search(r"\+(host|none|ascend910)", other.version):
            raise BuildError(
                f"another package named mindspeed_ops ({other.version}) is installed in {sys.prefix}. "
                "The two cannot be installed together: uninstall it, or use another environment"
            )
    say(f"installing {wheel.name} into {sys.prefix}")
    pip_install("--force-reinstall", "--no-deps", wheel)
