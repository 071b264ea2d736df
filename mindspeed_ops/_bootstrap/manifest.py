"""The manifest that the build writes beside the binaries, and where to look for it."""

from __future__ import annotations

import importlib.machinery
import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from .problem import REBUILD, REINSTALL, Problem

PACKAGE = Path(__file__).resolve().parent.parent
VENDOR = "_cann_ops_custom/vendors/mindspeed_transformer"
EXTENSION = "mindspeed_ops_C" + importlib.machinery.EXTENSION_SUFFIXES[0]
OP_API = f"{VENDOR}/op_api/lib/libcust_opapi.so"
CATLASS = "lib/libmindspeed_catlass_"


@dataclass(frozen=True)
class Library:
    path: str
    size: int
    needs: list[str]

    @property
    def is_extension(self) -> bool:
        return self.path.startswith("mindspeed_ops_C.")


@dataclass(frozen=True)
class Manifest:
    root: Path
    target: str
    version: str = "unknown"
    commit: str | None = None
    python_abi: str | None = None
    torch_version: str | None = None
    cxx11_abi: bool | None = None
    cann_version: str | None = None
    # Each comes after those that it needs.
    libraries: list[Library] = field(default_factory=list)
    # For each operator, the symbols that it launches, by library.
    operators: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    # The operators whose kernels the build was told to go without.
    left_out: list[str] = field(default_factory=list)
    default_env: dict[str, str] = field(default_factory=dict)

    @property
    def device(self) -> str | None:
        """The device type whose tensors the kernels take."""
        return {"none": None, "host": "cpu"}.get(self.target, "npu")

    @property
    def our_libraries(self) -> list[Library]:
        """Without other Pythons' extensions."""
        return [library for library in self.libraries if library.path == EXTENSION or not library.is_extension]

    @property
    def vendor(self) -> Path:
        return self.root / VENDOR


def read_manifest(root: Path) -> Manifest:
    path = root / "manifest.json"
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        libraries = [Library(**library) for library in fields.pop("libraries", [])]
        return Manifest(root, libraries=libraries, **fields)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise Problem(f"{path} cannot be read ({error})", REINSTALL) from error


def find_manifest() -> Manifest:
    """All the binaries come from the folder of the first manifest found."""
    if chosen := os.environ.get("MINDSPEED_OPS_LIB_DIR"):
        if not os.path.lexists(Path(chosen, "manifest.json")):
            raise Problem(
                f"MINDSPEED_OPS_LIB_DIR names {chosen}, which has no manifest.json",
                "Unset it, or point it at the mindspeed_ops folder of an unpacked wheel.",
            )
        return read_manifest(Path(chosen).resolve())
    # With the sources of a checkout first on the path, the binaries may still lie in site-packages.
    folders = list(dict.fromkeys([PACKAGE, *(Path(os.path.abspath(entry), "mindspeed_ops") for entry in sys.path)]))
    for folder in folders:
        if os.path.lexists(folder / "manifest.json"):
            return read_manifest(folder.resolve())
    raise Problem(f"no built libraries were found; looked for manifest.json in {', '.join(map(str, folders))}", REBUILD)
