"""Runs CMake."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from . import BUILD, ROOT, BuildError, max_jobs, run
from .target import Target
from .toolchain import Toolchain


def find_tool(name: str) -> str | None:
    """Also looks among this Python's scripts, for an environment that is used without being activated."""
    return shutil.which(name, path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]))


def cmake(*arguments: str | Path) -> None:
    program = find_tool("cmake")
    if program is None:
        raise BuildError("the build needs CMake 3.21 or later; run `pip install cmake ninja`, or use build.sh")
    run(program, *arguments)


def configure(source: Path, folder: Path, generator: str, definitions: Mapping[str, str | Path]) -> None:
    cache = folder / "CMakeCache.txt"
    expected = [f"CMAKE_GENERATOR:INTERNAL={generator}", f"CMAKE_HOME_DIRECTORY:INTERNAL={source}"]
    # CMake refuses a folder that was configured with another generator, or before the checkout moved.
    if cache.exists() and not set(expected) <= set(cache.read_text().splitlines()):
        shutil.rmtree(folder)
    flags = [f"-D{name}={value}" for name, value in {"CMAKE_BUILD_TYPE": "Release", **definitions}.items()]
    cmake("-S", source, "-B", folder, "-G", generator, *flags)


def build_folder(target: Target, toolchain: Toolchain) -> Path:
    return BUILD / f"{target.name}-{sys.implementation.cache_tag}-torch{toolchain.torch_minor}"


def build(target: Target, toolchain: Toolchain) -> Path:
    """Builds every library, and returns the folder that they are installed in."""
    folder = build_folder(target, toolchain)
    installed = folder / "installed"
    shutil.rmtree(installed, ignore_errors=True)
    ninja = find_tool("ninja")
    definitions = {
        **toolchain.cmake_definitions(),
        "CMAKE_MAKE_PROGRAM": ninja or "make",
        "MINDSPEED_WERROR": os.environ.get("MINDSPEED_BUILD_WERROR", "0"),
    }
    configure(ROOT, folder, "Ninja" if ninja else "Unix Makefiles", definitions)
    cmake("--build", folder, "--parallel", str(max_jobs()))
    cmake("--install", folder, "--prefix", installed)
    return installed
