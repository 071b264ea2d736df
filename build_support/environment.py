"""The Python environment that build.sh works in.

A user's environment is often pinned, so no package is ever added to it or changed in it but our own wheel. What is
missing goes into an overlay: a virtual environment under build/ that sees the user's packages behind its own.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import NoReturn

from . import BUILD, ROOT, BuildError, run_quietly, say

VENV = ROOT / ".venv"
DEFAULT_TORCH = "torch==2.13.0"
PYTHON_TOOLS = ["setuptools>=77", "packaging>=24.2"]
# This file marks an environment as made here. An overlay's names the Python behind it.
MARK = "made-by-mindspeed-ops"


def find_tool(name: str) -> str | None:
    """Also looks among this Python's scripts, for an environment that is used without being activated."""
    return shutil.which(name, path=search_path())


def search_path() -> str:
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def pip_install(*arguments: str | Path, python: str = sys.executable) -> None:
    """Fails sooner than bring in another torch."""
    with tempfile.TemporaryDirectory() as folder:
        constraints = Path(folder, "constraints.txt")
        torch = installed_version("torch")
        constraints.write_text(f"torch=={torch}\n" if torch else "")
        # A user's pip settings may send every install elsewhere.
        elsewhere = ("PIP_TARGET", "PIP_PREFIX", "PIP_ROOT")
        variables = {name: value for name, value in os.environ.items() if name not in elsewhere} | {"PIP_USER": "0"}
        run_quietly(python, "-m", "pip", "install", "--constraint", constraints, *arguments, env=variables)
    importlib.invalidate_caches()


def is_ours() -> bool:
    return Path(sys.prefix, MARK).exists()


def start_again(environment: Path, arguments: list[str]) -> NoReturn:
    python = environment / "bin/python"
    if not python.exists():
        raise BuildError(f"{python} is missing or a broken link; remove {environment} and run this again")
    os.chdir(ROOT)
    os.execve(python, [str(python), "-m", "build_support", *arguments], os.environ | {"PATH": search_path()})


def ensure_torch(arguments: list[str]) -> None:
    """Returns in a Python that has torch: this one, or after starting again with `arguments`, that of .venv."""
    if importlib.util.find_spec("torch") is not None:
        return
    if Path(sys.prefix).resolve() == VENV.resolve():
        say(f"installing {DEFAULT_TORCH} into {VENV}")
        # Without NumPy, importing torch warns.
        return pip_install(DEFAULT_TORCH, "numpy")
    if not (VENV / "pyvenv.cfg").exists() or not (VENV / "bin/pip").exists():
        say(f"{sys.executable} has no torch, so making {VENV}")
        is_new = not VENV.exists()
        run_quietly(sys.executable, "-m", "venv", VENV)
        if is_new:
            (VENV / MARK).touch()
    start_again(VENV, arguments)


def enter_overlay(arguments: list[str]) -> NoReturn:
    identity = hashlib.sha256(os.fsencode(f"{sys.prefix} {sys.version}")).hexdigest()[:8]
    overlay = BUILD / f"overlay-{sys.implementation.cache_tag}-{identity}"
    if not (overlay / MARK).exists():
        say(f"making {overlay.relative_to(ROOT)} for the tools, so that {sys.prefix} stays as it is")
        has_pip = importlib.util.find_spec("pip") is not None
        run_quietly(sys.executable, "-m", "venv", "--clear", *["--without-pip"] * has_pip, overlay)
    # --system-site-packages would skip the packages of a Python that is itself a virtual environment.
    theirs = [*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages()]
    packages = next(overlay.glob("lib/*/site-packages"))
    (packages / "behind.pth").write_text("".join(f"import site; site.addsitedir({folder!a})\n" for folder in theirs))
    (overlay / MARK).write_bytes(os.fsencode(sys.executable))
    start_again(overlay, arguments)


def missing_build_tools() -> list[str]:
    if importlib.util.find_spec("packaging") is None:
        return PYTHON_TOOLS
    from packaging.requirements import Requirement

    cmake = find_tool("cmake")
    banner = subprocess.run([cmake, "--version"], capture_output=True, text=True).stdout.split() if cmake else []
    # "cmake version 3.25.1", to which a vendor may add a suffix.
    versions = {"cmake": banner[2].partition("-")[0] if len(banner) > 2 else None}
    missing = [] if find_tool("ninja") else ["ninja"]
    for requirement in map(Requirement, [*PYTHON_TOOLS, "cmake>=3.21"]):
        version = (
            versions.get(requirement.name) if requirement.name in versions else installed_version(requirement.name)
        )
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            missing.append(str(requirement))
    return missing


def prepare(arguments: list[str], requirements: Path | None) -> None:
    """Returns in a Python that has torch, the build's tools and the `requirements`. It may start again to get there."""
    ensure_torch(arguments)
    if not is_ours() and (requirements or missing_build_tools()):
        enter_overlay(arguments)
    # Without `packaging`, the first round cannot tell what else is missing.
    for _ in range(2):
        if missing := missing_build_tools():
            say(f"installing {', '.join(missing)} into {sys.prefix}")
            pip_install(*missing)
    if requirements:
        pip_install("--requirement", requirements)


def install_wheel(wheel: Path) -> None:
    """Into this Python, and into the user's behind an overlay unless that has another version, or another package."""
    pip_install("--force-reinstall", "--no-deps", wheel)
    if not (users := os.fsdecode(Path(sys.prefix, MARK).read_bytes())):
        return say(f"installed {wheel.name} into {sys.prefix}")
    behind = [folder for folder in sys.path if not Path(folder).is_relative_to(ROOT / "build") and Path(folder) != ROOT]
    for other in importlib.metadata.distributions(name="mindspeed_ops", path=behind):
        if other.version != wheel.name.split("-")[1] or "editable" in (other.read_text("direct_url.json") or ""):
            return say(
                f"{users} keeps its mindspeed_ops {other.version}; this run uses the new wheel, from {sys.prefix}"
            )
    try:
        pip_install("--force-reinstall", "--no-deps", wheel, python=users)
        say(f"installed {wheel.name} for {users}")
    except BuildError:
        say(f"{users} does not take the wheel; this run uses it from {sys.prefix}")
