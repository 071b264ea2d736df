"""Lays the built libraries out in the package, and writes the manifest that the bootstrap loads them by."""

from __future__ import annotations

import graphlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

from . import ROOT
from .target import Target
from .toolchain import Toolchain

VENDOR = Path("_cann_ops_custom/vendors/mindspeed_transformer")
OP_API = VENDOR / "op_api/lib/libcust_opapi.so"


def remove_tree(folder: Path) -> None:
    """CANN's installer leaves folders that their owner cannot write to."""
    for parent, children, _ in os.walk(folder):
        for child in children:
            if not os.path.islink(path := os.path.join(parent, child)):
                os.chmod(path, 0o755)
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        folder.chmod(0o755)
        shutil.rmtree(folder)


def copy_plain(source: Path, destination: Path) -> None:
    """Copies a file or a tree as plain files that every user can read. A wheel cannot hold a symlink."""
    if source.is_dir():
        destination.mkdir(parents=True, exist_ok=True)
        for child in source.iterdir():
            copy_plain(child, destination / child.name)
    else:
        shutil.copyfile(source, destination)
    destination.chmod(0o755 if source.is_dir() or ".so" in source.suffixes else 0o644)


def read_elf(library: Path, *options: str) -> str:
    command = ["readelf", "--wide", *options, str(library)]
    return subprocess.run(command, env={**os.environ, "LC_ALL": "C"}, capture_output=True, text=True, check=True).stdout


def describe_libraries(package: Path, paths: list[Path]) -> list[dict[str, object]]:
    """Each library with its size and the bundled ones that it needs, which all come before it."""
    sections = {path: read_elf(package / path, "--dynamic") for path in paths}
    by_name = {path.name: path for path in paths}
    by_name |= {name: path for path in paths for name in re.findall(r"soname: \[(.*)\]", sections[path])}
    needs = {
        path: [by_name[name] for name in re.findall(r"Shared library: \[(.*)\]", section) if name in by_name]
        for path, section in sections.items()
    }
    return [
        {"path": str(path), "size": (package / path).stat().st_size, "needs": list(map(str, needs[path]))}
        for path in graphlib.TopologicalSorter(needs).static_order()
    ]


def entry_points_of(source: Path) -> set[str]:
    text = source.read_text(encoding="utf-8")
    names = set(re.findall(r"MINDSPEED_LAUNCH\(\s*(aclnn[A-Z]\w*)\s*,(?!\s*\.\.\.)", text))
    names |= {f"mindspeed_catlass_{name}" for name in re.findall(r"(?<!define )MINDSPEED_CATLASS\((\w+)\)", text)}
    for header in re.findall(r'#include "(\w+\.h)"', text):
        for path in filter(Path.exists, {source.parent / header, ROOT / "csrc" / header}):
            names |= entry_points_of(path)
    return names


def describe_operators() -> dict[str, dict[str, list[str]]]:
    """Each operator of csrc/ops, with the symbols that its file launches, by the library that has them."""
    operators = {}
    for source in [ROOT / "csrc/autograd.cpp", *sorted((ROOT / "csrc/ops").glob("*.cpp"))]:
        symbols: dict[str, list[str]] = {}
        for name in sorted(entry_points_of(source)):
            if name.startswith("aclnn"):
                symbols.setdefault(str(OP_API), []).extend([f"{name}GetWorkspaceSize", name])
            else:
                symbols[f"lib/lib{name}.so"] = [name]
        for name in re.findall(r'"(\w+)\(Tensor', source.read_text(encoding="utf-8")):
            operators[name] = symbols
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
    default_env = json.loads(os.environ.get("MINDSPEED_BUILD_DEFAULT_ENV", "{}"))
    manifest: dict[str, Any] = {
        "target": target.name,
        "version": target.version,
        "commit": commit(),
        "default_env": default_env,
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
