"""Runs CMake."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from . import BUILD, BUILT_TARGET, ROOT, BuildError, families, max_jobs, run_quietly, switch
from .cann import Cann, find_torch_npu
from .catlass import find_catlass
from .environment import find_tool
from .files import remove_tree
from .target import Target
from .toolchain import Toolchain


def cmake(*arguments: str | Path, progress: str | None = None) -> None:
    program = find_tool("cmake")
    if program is None:
        raise BuildError("the build needs CMake 3.21 or later; run `pip install cmake ninja`, or use build.sh")
    run_quietly(program, *arguments, progress=progress)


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


def catlass_definitions() -> dict[str, str | Path]:
    catlass = find_catlass()
    return {
        "CATLASS_INCLUDE": catlass.include if catlass else "",
        "CATLASS_LICENCE": catlass.licence if catlass else "",
    }


def build_project(
    target: Target, toolchain: Toolchain, extra: Mapping[str, str | Path], *goals: str, variant: str = ""
) -> Path:
    """Builds the top-level CMake project, and returns its folder."""
    folder = Path(f"{build_folder(target, toolchain)}{variant}")
    ninja = find_tool("ninja")
    definitions = {
        **toolchain.cmake_definitions(),
        **catlass_definitions(),
        **families.cmake_definitions(),
        "CMAKE_MAKE_PROGRAM": ninja or "make",
        "CMAKE_INSTALL_PREFIX": folder / "installed",
        "MINDSPEED_WERROR": str(int(switch("MINDSPEED_BUILD_WERROR"))),
        "TORCH_NPU_ROOT": "",
        "BUILD_TEST_KERNELS": "0",
        **extra,
    }
    folder.mkdir(parents=True, exist_ok=True)
    # Tests that run side by side each build their own goals here.
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        configure(ROOT, folder / "cmake", "Ninja" if ninja else "Unix Makefiles", definitions)
        cmake("--build", folder / "cmake", "--parallel", str(max_jobs()), "--target", *goals)
    return folder / "cmake"


def build_afresh_if_changed(
    project: Path, folder: Path, definitions: Mapping[str, str | Path], sources: set[Path], cann: Cann, *goals: str
) -> None:
    """CANN's rules miss an edited kernel, so any change starts afresh. With ccache, only what changed is compiled."""
    digest = hashlib.sha256(repr((cann, definitions)).encode())
    for path in sorted(filter(Path.is_file, sources)):
        digest.update(os.fsencode(path) + hashlib.sha256(path.read_bytes()).digest())
    stamp, installed = folder / "sources.sha256", folder / "installed"
    if not stamp.exists() or stamp.read_text() != digest.hexdigest():
        remove_tree(folder)
        configure(project, folder, "Unix Makefiles", {**definitions, "CMAKE_INSTALL_PREFIX": installed})
        for goal in (*goals, "install"):
            cmake("--build", folder, "--parallel", str(max_jobs()), "--target", goal, progress=BUILT_TARGET)
        stamp.write_text(digest.hexdigest())
    shutil.copytree(installed, definitions["CMAKE_INSTALL_PREFIX"], symlinks=True, dirs_exist_ok=True)


def build_for_chip(target: Target, folder: Path) -> None:
    assert target.cann is not None
    if re.search(r"[^\w@%+=,./-]", str(ROOT)):
        raise BuildError(
            f"CANN's build scripts do not quote paths; move the checkout from {str(ROOT)!r} to a plain one"
        )
    definitions: dict[str, str | Path] = {
        "ASCEND_COMPUTE_UNIT": target.name,
        "ASCEND_PYTHON_EXECUTABLE": sys.executable,
        "CMAKE_INSTALL_PREFIX": folder / "installed",
        "CMAKE_PREFIX_PATH": target.cann.cmake_modules,
        **families.cmake_definitions(),
    }
    direct = set(families.direct_kernels())
    sources = {path for name in ("cmake", "op_host", "op_kernel") for path in (ROOT / name).rglob("*")}
    build_afresh_if_changed(
        ROOT / "cmake/cann", folder / "vendor", definitions, sources - direct, target.cann, "all", "binary"
    )
    if find_catlass():
        definitions |= catlass_definitions()
        shared = {path for name in ("cmake", "op_kernel") for path in (ROOT / name).rglob("*")}
        build_afresh_if_changed(ROOT / "cmake/catlass", folder / "catlass", definitions, shared, target.cann, "all")


def build(target: Target, toolchain: Toolchain) -> Path:
    """Builds every library, and returns the folder that they are installed in."""
    folder = build_folder(target, toolchain)
    remove_tree(folder / "installed")
    extra = {}
    if target.cann is not None:
        extra = {"CANN_ROOT": target.cann.home, "TORCH_NPU_ROOT": find_torch_npu(toolchain.torch_minor)}
        build_for_chip(target, folder)
    build_project(target, toolchain, extra, "install")
    return folder / "installed"
