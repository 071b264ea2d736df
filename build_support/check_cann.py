"""Checks op_kernel/ and op_host/ against a CANN toolkit's headers, without CANN's compiler."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from sim.opbuild.direct import rewrite

from . import ROOT, BuildError, check_device, families, max_jobs, say
from .cann import Cann, find_cann
from .catlass import find_catlass

# From 8.5 on the kernel headers lie under asc/, and before that under compiler/.
HEADER_FOLDERS = [
    "include",
    "tools/tikicpulib/lib/include",
    *(
        f"asc/{name}"
        for name in ("", "include", "include/basic_api", "include/adv_api", "include/utils", "impl", "impl/basic_api")
    ),
    *(f"compiler/tikcpp/tikcfw/{name}" for name in ("", "impl", "interface")),
    "compiler/ascendc/include/highlevel_api",
]
# CANN's CPU-debug mode for an A2 core.
KERNEL_MACROS = {
    "ASCENDC_CPU_DEBUG": "1",
    "__CCE_KT_TEST__": "1",
    "__CCE_AICORE__": "220",
    "__NPU_ARCH__": "2201",
    "__DAV_C220__": "1",
}


def compiler() -> list[str]:
    return [*shlex.split(os.environ.get("CXX") or "g++"), "-std=c++17"]


@dataclass(frozen=True)
class Check:
    source: Path
    # What tells it from the other checks of that source.
    label: Sequence[str]
    flags: Sequence[str]
    core: str | None = None

    def text(self) -> str:
        return rewrite(self.source.read_text(encoding="utf-8"), str(self.source))


def includes(*folders: Path) -> list[str]:
    return [word for folder in folders for word in ("-isystem", str(folder))]


def run_all(checks: list[Check], compile_one: Callable[[Check], tuple[str, list[str]]], what: str) -> bool:
    """`compile_one` gives the errors, and remarks for the check's line."""

    def passes(check: Check) -> bool:
        errors, remarks = compile_one(check)
        words = ["FAILED" if errors else "ok    ", str(check.source.relative_to(ROOT)), *check.label, *remarks]
        print(" ".join(words) + "\n" + errors, end="", flush=True)
        return not errors

    with ThreadPoolExecutor(max_jobs()) as pool:
        results = list(pool.map(passes, checks))
    say(f"{sum(results)} of {len(results)} {what}")
    return all(results)


def check_types(cann: Cann, kernels: list[Check]) -> bool:
    folders = [cann.home / folder for folder in HEADER_FOLDERS if (cann.home / folder).is_dir()]
    for header in ("kernel_operator.h", "tikicpulib.h", "register/op_def_registry.h"):
        if not any((folder / header).exists() for folder in folders):
            raise BuildError(f"{cann.home} has no {header}; --check-cann needs the toolkit's headers")
    debug = ["-include", str(ROOT / "build_support/check_cann_prelude.h")]
    debug += [f"-D{name}={value}" for name, value in KERNEL_MACROS.items()]
    debug += [f"-DMINDSPEED_CANN_MAJOR={cann.version.partition('.')[0]}"]
    checks = [Check(kernel.source, kernel.label, [*debug, *kernel.flags]) for kernel in kernels]
    checks += [Check(source, [], ["-D_GLIBCXX_USE_CXX11_ABI=0"]) for source in sorted(ROOT.glob("op_host/**/*.cpp"))]

    def compile_one(check: Check) -> tuple[str, list[str]]:
        command = [*compiler(), "-fsyntax-only", *includes(*folders), *check.flags, "-iquote", str(check.source.parent)]
        result = subprocess.run([*command, "-x", "c++", "-"], input=check.text(), capture_output=True, encoding="utf-8")
        return (result.stderr or "the compiler failed\n") if result.returncode else "", []

    return run_all(checks, compile_one, f"checks passed against the headers of CANN {cann.version}")


def check_as_device_code(cann: Cann, kernels: list[Check], catlass: Path | None) -> bool:
    clang = next(filter(None, map(shutil.which, ["clang++-15", "clang++"])), None)
    stubs = next(cann.home.glob("tools/*/**/stub_fun.h"), None)
    if not (clang and stubs and (cann.home / "asc/impl/utils/sys_macros.h").exists()):
        need = "the headers of CANN 9 or later, with the toolkit's stub_fun.h" if clang else "clang++; install clang-15"
        say(f"only CANN's CPU-debug branches were checked. To compile the kernels as device code, this needs {need}")
        return True
    checks = [
        Check(kernel.source, [*kernel.label, f"as {core} code"], kernel.flags, core)
        for kernel in kernels
        for core in (["vector", "cube"] if kernel.source in families.direct_kernels() else ["vector"])
    ]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        check_device.lay_out(cann.home / "asc", stubs, catlass, scratch)
        headers = includes(scratch, *(scratch / name for name in HEADER_FOLDERS if name.startswith("asc")))

        def compile_one(check: Check) -> tuple[str, list[str]]:
            flags = [*headers, *check.flags, "-iquote", str(check.source.parent)]
            compiled = check_device.compile_for(str(check.core), clang, flags, check.text())
            return compiled.errors, compiled.describe_sizes()

        return run_all(checks, compile_one, f"compiles as device code passed, with {clang}")


def check_cann() -> int:
    cann = find_cann(oldest=(8, 1), purpose="--check-cann")
    catlass = find_catlass() if families.direct_kernels() else None
    sources = families.vendor_kernels() + (families.direct_kernels() if catlass else [])
    flags = [*includes(catlass.include), "-DCATLASS_ARCH=2201"] if catlass else []
    kernels = [Check(source, [], flags) for source in sources]
    passed = [check_types(cann, kernels), check_as_device_code(cann, kernels, catlass.include if catlass else None)]
    return 0 if all(passed) else 1
