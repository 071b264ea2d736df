"""The manifest that the build writes beside the binaries, and where to look for it."""

from __future__ import annotations

import importlib.machinery
import json
import os
import reprlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from .problem import REBUILD, REINSTALL, Problem

PACKAGE = Path(__file__).resolve().parent.parent
VENDOR = "_cann_ops_custom/vendors/mindspeed_transformer"
EXTENSION = "mindspeed_ops_C" + importlib.machinery.EXTENSION_SUFFIXES[0]
OP_API = f"{VENDOR}/op_api/lib/libcust_opapi.so"
CATLASS = "lib/libmindspeed_catlass_"
# Counts the changes to how the package talks to its extension, since the two may come from different folders.
BINDING = 2


@dataclass(frozen=True)
class Library:
    path: str
    size: int
    needs: list[str]
    crc32: int | None = None

    @property
    def is_extension(self) -> bool:
        return self.path.startswith("mindspeed_ops_C.")


@dataclass(frozen=True)
class Manifest:
    root: Path
    target: str
    version: str = "unknown"
    commit: str | None = None
    binding: int | None = None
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


def _is_list(value: Any, holds: Callable[[Any], bool] = lambda each: isinstance(each, str)) -> bool:
    return isinstance(value, list) and all(map(holds, value))


def _is_table(value: Any, holds: Callable[[str, Any], bool]) -> bool:
    return isinstance(value, dict) and all(holds(*entry) for entry in value.items())


def _is_library(entry: Any) -> bool:
    kinds = {"path": str, "size": int, "needs": list, "crc32": int}
    if not (
        _is_table(entry, lambda key, value: type(value) is kinds.get(key)) and {"path", "size", "needs"} <= set(entry)
    ):
        return False
    path = PurePosixPath(entry["path"])
    return not (path.is_absolute() or ".." in path.parts or "\0" in entry["path"]) and _is_list(entry["needs"])


def _is_variable(name: str, value: Any) -> bool:
    return bool(name) and "=" not in name and isinstance(value, str) and "\0" not in name + value


def _check_fields(fields: dict[str, Any]) -> None:
    def expect(name: str, expectation: str, holds: Callable[[Any], bool]) -> None:
        if name not in fields:
            raise ValueError(f"it has no {name}")
        if not holds(fields[name]):
            raise ValueError(f"{name} must be {expectation}, got {reprlib.repr(fields[name])}")

    targets = ("none", "host", "ascend910b", "ascend910_93")
    expect("target", f"one of {', '.join(targets)}", lambda value: value in targets)
    expect("version", "a string", lambda value: isinstance(value, str))
    expect("commit", "a string or null", lambda value: isinstance(value, str | None))
    expect("default_env", "variables with strings for values", lambda value: _is_table(value, _is_variable))
    if fields["target"] == "none":
        return
    expect("binding", f"{BINDING}, as in this version of the package", lambda value: value == BINDING)
    for name in ("python_abi", "torch_version"):
        expect(name, "a string", lambda value: isinstance(value, str))
    expect("cann_version", "a string or null", lambda value: isinstance(value, str | None))
    expect("cxx11_abi", "true or false", lambda value: isinstance(value, bool))
    expect("left_out", "a list of names", _is_list)
    expect("libraries", "a list", lambda value: isinstance(value, list))
    if wrong := [entry for entry in fields["libraries"] if not _is_library(entry)]:
        raise ValueError(f"each of libraries must have a path inside the package, a size and needs, got {wrong[0]}")
    paths = [entry["path"] for entry in fields["libraries"]]

    def is_operator(name: str, symbols: Any) -> bool:
        return _is_table(symbols, lambda path, names: _is_list(names) and (path in paths or name in fields["left_out"]))

    expect("operators", "lists of symbols, by listed library", lambda value: _is_table(value, is_operator))


def read_manifest(root: Path) -> Manifest:
    path = root / "manifest.json"
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
        _check_fields(fields)
        libraries = [Library(**library) for library in fields.pop("libraries", [])]
        return Manifest(root, libraries=libraries, **fields)
    except (OSError, ValueError, TypeError) as error:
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
    # They stay relative, since a working folder that has been deleted has no path.
    entries = [os.fsdecode(entry) for entry in sys.path if isinstance(entry, str | bytes | os.PathLike)]
    folders = list(dict.fromkeys([PACKAGE, *(Path(entry, "mindspeed_ops") for entry in entries)]))
    for folder in folders:
        if os.path.lexists(folder / "manifest.json"):
            return read_manifest(folder.resolve())
    raise Problem(f"no built libraries were found; looked for manifest.json in {', '.join(map(str, folders))}", REBUILD)
