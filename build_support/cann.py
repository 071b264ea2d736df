"""Finding CANN and torch_npu, without loading either."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from . import BuildError

USUAL_HOMES = [
    Path(base, name) for base in ("/usr/local/Ascend", "~/Ascend") for name in ("cann", "ascend-toolkit/latest")
]


@dataclass(frozen=True)
class Cann:
    home: Path
    version: str

    @property
    def cmake_modules(self) -> Path:
        return self.home / "compiler/tikcpp/ascendc_kernel_cmake"


def cann_is_present() -> bool:
    return bool(os.environ.get("ASCEND_HOME_PATH")) or any(os.path.exists(os.path.expanduser(p)) for p in USUAL_HOMES)


def read_version(home: Path) -> str | None:
    # Before 8.5, the compiler's own number is not the toolkit's, so it comes last.
    for path in [*home.glob("*-linux/ascend_toolkit_install.info"), *home.glob("compiler/version.info")]:
        if found := re.search(r"^version=(\d+\.\d+\S*)", path.read_text(errors="replace"), flags=re.I | re.M):
            return found[1]
    return None


def find_cann(oldest: tuple[int, int], purpose: str) -> Cann:
    need = "{} needs CANN {}.{} or later".format(purpose, *oldest)
    if not (home := os.environ.get("ASCEND_HOME_PATH")):
        raise BuildError(f"{need}, and ASCEND_HOME_PATH is not set; install the toolkit and source its set_env.sh")
    version = read_version(Path(home))
    if version is None:
        raise BuildError(f"{need}, and ASCEND_HOME_PATH ({home}) holds no toolkit; source its set_env.sh again")
    # CANN's versions, such as 9.0.T501, are not Python's kind, and start with two numbers.
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        raise BuildError(f"{need}, and {home} is {version}; install a newer toolkit and source its set_env.sh")
    return Cann(Path(home).absolute(), version)


def find_torch_npu(torch_minor: str | None = None) -> Path:
    spec = importlib.util.find_spec("torch_npu")
    wanted = f"'torch_npu=={torch_minor}.*'" if torch_minor else "torch and torch_npu of one version"
    if spec is None or spec.origin is None:
        raise BuildError(
            f"a build for a chip needs torch_npu in {sys.executable}; pip install {wanted}, "
            "and give pip --no-build-isolation if it runs this build"
        )
    version = importlib.metadata.version("torch_npu")
    if torch_minor and not version.startswith(f"{torch_minor}."):
        raise BuildError(f"torch_npu {version} does not go with torch {torch_minor}; pip install {wanted}")
    return Path(spec.origin).parent
