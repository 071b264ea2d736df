"""Loads what the manifest lists. A failure is recorded against the operators that it costs, and never raised."""

from __future__ import annotations

import ctypes
import importlib.util
import logging
import os
import sys
import zlib
from dataclasses import dataclass, field
from types import ModuleType

from . import compatibility, environment
from .manifest import CATLASS, EXTENSION, OP_API, Library, Manifest, find_manifest
from .problem import REBUILD, REINSTALL, Problem

logger = logging.getLogger("mindspeed_ops")


@dataclass
class Runtime:
    manifest: Manifest | None = None
    extension: ModuleType | None = None
    # Why the extension is not loaded, if it is not.
    blocker: Problem | None = None
    libraries: dict[str, ctypes.CDLL | Problem] = field(default_factory=dict)
    # The operators that the extension has registered, each with what keeps it from running.
    operators: dict[str, Problem | None] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)

    def report(self, problem: Problem) -> Problem:
        if problem not in self.problems:
            self.problems.append(problem)
        return problem

    def problem_of(self, operator: str) -> Problem | None:
        unknown = Problem(f"the loaded libraries have no operator {operator}", REBUILD)
        return self.blocker or self.operators.get(operator, unknown)


def open_library(runtime: Runtime, manifest: Manifest, library: Library) -> ctypes.CDLL | Problem:
    for needed in library.needs:
        if isinstance(cause := runtime.libraries.get(needed), Problem):
            return cause
    path = manifest.root / library.path
    try:
        # Mapping a file that was cut short would end the process with SIGBUS.
        if (size := path.stat().st_size) != library.size:
            return Problem(f"{path} has {size} bytes, and was built with {library.size}", REINSTALL)
        # One that is damaged inside would end it with SIGSEGV, or compute nonsense.
        if library.crc32 is not None and zlib.crc32(path.read_bytes()) != library.crc32:
            return Problem(f"{path} does not have the contents that it was built with", REINSTALL)
        logger.debug("loading %s", path)
        # Locally: another vendor's library may export the same names.
        return ctypes.CDLL(str(path), mode=os.RTLD_NOW | os.RTLD_LOCAL)
    except OSError as error:
        return Problem(f"{path} cannot be loaded ({error})", compatibility.remedy_for(error) or REINSTALL)


def import_extension(runtime: Runtime, manifest: Manifest) -> ModuleType:
    if isinstance(cause := runtime.libraries.get(EXTENSION), Problem):
        raise cause
    spec = importlib.util.spec_from_file_location("mindspeed_ops.mindspeed_ops_C", manifest.root / EXTENSION)
    assert spec is not None and spec.loader is not None
    try:
        extension = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(extension)
    except ImportError as error:
        raise Problem(f"{manifest.root / EXTENSION} cannot be imported ({error})", REINSTALL) from error
    if isinstance(runtime.libraries.get(OP_API), ctypes.CDLL):
        extension.bind_op_api(os.fsencode(manifest.root / OP_API))
    for path, library in runtime.libraries.items():
        if path.startswith(CATLASS) and isinstance(library, ctypes.CDLL):
            extension.bind_bundled(os.fsencode(manifest.root / path))
    return extension


def verify_operator(runtime: Runtime, manifest: Manifest, name: str) -> Problem | None:
    for path, symbols in manifest.operators[name].items():
        library = runtime.libraries[path]
        if isinstance(library, Problem):
            return library
        if missing := [symbol for symbol in symbols if not hasattr(library, symbol)]:
            return Problem(f"{manifest.root / path} lacks {', '.join(missing)}, which {name} needs", REBUILD)
    return None


def load_native(runtime: Runtime, manifest: Manifest) -> None:
    compatibility.check_loadable(manifest)
    # A copy that will not be loaded must not put its kernels ahead of the one that is.
    if torch := sys.modules.get("torch"):
        compatibility.check_namespace(manifest, torch)
    # Before torch is imported, since that may load torch_npu, which reads the variable.
    was_on_path = False
    try:
        was_on_path = environment.add_to_opp_path(manifest.vendor)
    except Problem as problem:
        if manifest.device == "npu":
            raise
        runtime.report(problem)
    torch = compatibility.import_explaining_cann("torch")
    compatibility.check_abi(manifest, torch)
    compatibility.check_namespace(manifest, torch)
    late = None
    if manifest.device == "npu":
        if not was_on_path and (late := compatibility.npu_started_early(manifest)):
            runtime.report(late)
        compatibility.require_torch_npu(manifest)

    for library in manifest.our_libraries:
        runtime.libraries[library.path] = opened = open_library(runtime, manifest, library)
        if isinstance(opened, Problem):
            runtime.report(opened)
    runtime.extension = import_extension(runtime, manifest)
    if late:
        # The warning may have scrolled away by the time that CANN finds no kernel.
        runtime.extension.advise_on_failure(f"\nmindspeed_ops: {late}".encode(errors="backslashreplace"))
    for name in manifest.operators:
        if not runtime.extension.has_kernel(name):
            runtime.report(Problem(f"the extension in {manifest.root} did not register {name}", REBUILD))
            continue
        if name in manifest.left_out:
            runtime.operators[name] = Problem(
                "this wheel was built without CATLASS", "Build it again without MINDSPEED_BUILD_CATLASS=0."
            )
            continue
        cause = verify_operator(runtime, manifest, name)
        runtime.operators[name] = cause and runtime.report(cause)


def load() -> Runtime:
    runtime = Runtime()
    try:
        runtime.manifest = manifest = find_manifest()
        logger.debug("found the %s build in %s", manifest.target, manifest.root)
        for name, value in manifest.default_env.items():
            os.environ.setdefault(name, value)
        if manifest.device is None:
            runtime.blocker = Problem("this is the pure-Python wheel", "For kernels, build with another SOC_VERSION.")
        else:
            load_native(runtime, manifest)
    except Problem as problem:
        runtime.blocker = runtime.report(problem)
    compatibility.import_explaining_cann("torch")
    return runtime
