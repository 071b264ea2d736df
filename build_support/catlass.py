"""Finds CATLASS's headers, which the cube kernels need at build time."""

from __future__ import annotations

import importlib.metadata
import os
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

from . import BUILD, BuildError, run_quietly, say, switch

DISTRIBUTION, VERSION = "ascend-catlass-dsl", "2.1.0"
HEADERS, LICENCE = "catlass/include", f"ascend_catlass_dsl-{VERSION}.dist-info/licenses/LICENSE"
WAYS_OUT = "set CATLASS_SOURCE_DIR to a copy of CATLASS, or MINDSPEED_BUILD_CATLASS=0 to build without the cube kernels"


@dataclass(frozen=True)
class Catlass:
    include: Path
    licence: Path


def in_folder(root: Path) -> Catlass | None:
    """A checkout of CATLASS, or its wheel unpacked."""
    for found in (Catlass(root / "include", root / "LICENSE"), Catlass(root / HEADERS, root / LICENCE)):
        if (found.include / "catlass/gemm/tile/tile_mmad.hpp").is_file() and found.licence.is_file():
            return found
    return None


def installed() -> Catlass | None:
    for distribution in importlib.metadata.distributions(name=DISTRIBUTION):
        if distribution.version == VERSION:
            return in_folder(Path(str(distribution.locate_file(""))))
    return None


def download(folder: Path) -> None:
    """Takes only the headers and the licence, which are the same in every one of the wheels."""
    say(f"downloading {DISTRIBUTION}=={VERSION} for its headers")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        wheel = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux_2_28_x86_64", "--dest", scratch]
        try:
            run_quietly(
                sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", *wheel, f"{DISTRIBUTION}=={VERSION}"
            )
        except BuildError:
            raise BuildError(f"pip could not download {DISTRIBUTION}=={VERSION}; {WAYS_OUT}") from None
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as archive:
            archive.extractall(
                Path(scratch, "files"), [n for n in archive.namelist() if n.startswith((HEADERS, LICENCE))]
            )
        Path(scratch, "files").rename(folder)


def find_catlass() -> Catlass | None:
    """None if the build is to go without it."""
    if not switch("MINDSPEED_BUILD_CATLASS", default=True):
        return None
    if chosen := os.environ.get("CATLASS_SOURCE_DIR"):
        root = Path(os.environ.get("MINDSPEED_BUILD_CALLER", ""), chosen).resolve()
        found = in_folder(root)
        if found is None:
            raise BuildError(
                f"CATLASS_SOURCE_DIR ({root}) must hold CATLASS's include/catlass/gemm/tile and its LICENSE"
            )
        return found
    kept = BUILD / f"catlass-{VERSION}"
    if not (installed() or kept.exists()):
        download(kept)
    found = installed() or in_folder(kept)
    if found is None:
        raise BuildError(f"{kept} is incomplete; remove it, or {WAYS_OUT}")
    return found
