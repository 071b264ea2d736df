"""Lays the built libraries out in the package, and writes the manifest that the bootstrap loads them by."""

from __future__ import annotations

import graphlib
import json
import os
import re
import shutil
import subprocess
import zlib
from pathlib import Path
from typing import Any

from . import ROOT, BuildError, families
from .files import copy_plain, remove_tree
from .target import Target
from .toolchain import Toolchain

VENDOR = Path("_cann_ops_custom/vendors/mindspeed_transformer")
OP_API = VENDOR / "op_api/lib/libcust_opapi.so"
# The package refuses a manifest whose number is not its own, in _bootstrap/manifest.py.
BINDING = 2


def dynamic_names(library: Path, tag: str) -> list[str]:
    """A library's "soname", or what it has "needed"."""
    # readelf comes with the compiler. A Python package would be missing under pip's --no-build-isolation.
    section = subprocess.check_output(["readelf", "--dynamic", library], env={**os.environ, "LC_ALL": "C"})
    return re.findall(rf"\({tag.upper()}\).*?\[(.*)\]", os.fsdecode(section))


def describe_libraries(package: Path, paths: list[Path]) -> list[dict[str, object]]:
    """Each library with its size, its checksum and the bundled ones that it needs, which all come before it."""
    by_name = {name: path for path in paths for name in [path.name, *dynamic_names(package / path, "soname")]}
    needs = {
        path: [by_name[name] for name in dynamic_names(package / path, "needed") if name in by_name] for path in paths
    }
    return [
        {
            "path": str(path),
            "size": (package / path).stat().st_size,
            "crc32": zlib.crc32((package / path).read_bytes()),
            "needs": list(map(str, needs[path])),
        }
        for path in graphlib.TopologicalSorter(needs).static_order()
    ]


def default_variables() -> dict[str, str]:
    text = os.environ.get("MINDSPEED_BUILD_DEFAULT_ENV", "").strip() or "{}"
    try:
        variables = json.loads(text)
    except ValueError:
        variables = None
    if not isinstance(variables, dict) or not all(
        name.isidentifier() and isinstance(value, str) for name, value in variables.items()
    ):
        raise BuildError(f"MINDSPEED_BUILD_DEFAULT_ENV must be a JSON object of variables and strings, got {text!r}")
    return variables


def describe_operators() -> dict[str, dict[str, list[str]]]:
    """Each name in `torch.ops`, with the symbols that it launches, by the library that has them."""
    operators: dict[str, dict[str, list[str]]] = {}
    for binding in families.bindings():
        symbols = {
            f"lib/libmindspeed_catlass_{entry.stem}.so": [f"mindspeed_catlass_{entry.stem}"] for entry in binding.direct
        }
        if op_types := sorted(map(families.op_type, binding.vendor)):
            symbols[str(OP_API)] = [f"aclnn{name}{phase}" for name in op_types for phase in ("GetWorkspaceSize", "")]
        operators |= dict.fromkeys(binding.operators, symbols)
    return operators


def commit() -> str | None:
    if not (ROOT / ".git").exists() or shutil.which("git") is None:
        return None
    result = subprocess.run(["git", "-C", ROOT, "describe", "--always", "--dirty"], capture_output=True, text=True)
    return result.stdout.strip() or None


def sibling_extensions(package: Path, manifest: dict[str, Any]) -> list[dict[str, Any]]:
    """Other Pythons' extensions, from their editable installs of the same sources against the same torch."""
    try:
        earlier = json.loads((package / "manifest.json").read_text())
    except (OSError, ValueError):
        return []
    if any(earlier.get(key) != manifest[key] for key in ("target", "commit", "torch_version", "cxx11_abi")):
        return []
    rebuilt = {library["path"] for library in manifest["libraries"]}
    others = [library for library in earlier["libraries"] if library["path"] not in rebuilt]
    return [library for library in others if library["path"].startswith("mindspeed_ops_C.")]


def stage(installed: Path | None, package: Path, target: Target, toolchain: Toolchain | None) -> None:
    package.mkdir(parents=True, exist_ok=True)
    remove_tree(package / VENDOR.parts[0])
    remove_tree(package / "lib")
    manifest: dict[str, Any] = {
        "target": target.name,
        "version": target.version,
        "commit": commit(),
        "default_env": default_variables(),
    }
    if installed is not None and toolchain is not None:
        extension = Path(f"mindspeed_ops_C{toolchain.extension_suffix}")
        # A process may have the old file mapped, so it is replaced and not rewritten.
        (package / extension).unlink(missing_ok=True)
        copy_plain(installed / extension, package / extension)
        copy_plain(installed / "packages/vendors", package / VENDOR.parent)
        if (installed / "lib").exists():
            copy_plain(installed / "lib", package / "lib")
        bundled = sorted(path.relative_to(package) for path in package.glob("lib/*.so*"))
        operators, built = describe_operators(), {str(path) for path in [*bundled, OP_API]}
        manifest |= {
            "binding": BINDING,
            "python_abi": toolchain.extension_suffix,
            "torch_version": toolchain.torch_version,
            "cxx11_abi": toolchain.cxx11_abi,
            "cann_version": target.cann.version if target.cann else None,
            "libraries": describe_libraries(package, [*bundled, OP_API, extension]),
            "operators": operators,
            "left_out": [name for name, libraries in operators.items() if not built.issuperset(libraries)],
        }
        manifest["libraries"] += sibling_extensions(package, manifest)
    (package / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
