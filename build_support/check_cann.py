"""Type-checks op_kernel/ and op_host/ against a CANN toolkit's headers, with the host compiler."""

from __future__ import annotations

import os
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sim.opbuild.direct import rewrite
from sim.opbuild.generate import read_operators

from . import ROOT, BuildError, max_jobs, run, say
from .cann import find_cann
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


def type_macros(kernels: list[Path]) -> dict[str, list[dict[str, str]]]:
    """For the kernels that use DTYPE_* macros, each distinct set of them that their OpDefs allow."""
    sources = {kernel.stem: kernel.read_text(encoding="utf-8") for kernel in kernels}
    if not any("DTYPE_" in source for source in sources.values()):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        describe, ops = Path(folder, "describe"), Path(folder, "ops.json")
        definitions = [*ROOT.glob("sim/opbuild/*.cpp"), *sorted((ROOT / "op_host").glob("*.cpp"))]
        run(*compiler(), "-I", ROOT / "sim/include", *definitions, "-o", describe)
        run(describe, ops)
        return {op.kernel: op.variants(sources.get(op.kernel, "")) for op in read_operators(ops)}


def is_direct(source: Path) -> bool:
    return source.parent.name == "catlass"


def check_cann() -> int:
    cann = find_cann(oldest=(8, 1), purpose="--check-cann")
    folders = [cann.home / folder for folder in HEADER_FOLDERS if (cann.home / folder).is_dir()]
    for header in ("kernel_operator.h", "tikicpulib.h", "register/op_def_registry.h"):
        if not any((folder / header).exists() for folder in folders):
            raise BuildError(f"{cann.home} has no {header}; --check-cann needs the toolkit's headers")
    base = [*compiler(), "-fsyntax-only", *(word for folder in folders for word in ("-isystem", str(folder)))]

    kernels = sorted((ROOT / "op_kernel").rglob("*.cpp"))
    if catlass := find_catlass() if any(map(is_direct, kernels)) else None:
        base += ["-isystem", str(catlass.include), "-DCATLASS_ARCH=2201"]
    else:
        kernels = [kernel for kernel in kernels if not is_direct(kernel)]
    variants = type_macros(kernels)
    prelude = ["-include", str(ROOT / "build_support/check_cann_prelude.h")]
    checks = [
        (
            kernel,
            list(macros.values()),
            [*prelude, *(f"-D{name}={value}" for name, value in (KERNEL_MACROS | macros).items())],
        )
        for kernel in kernels
        for macros in variants.get(kernel.stem, [{}])
    ]
    checks += [(source, [], ["-D_GLIBCXX_USE_CXX11_ABI=0"]) for source in sorted((ROOT / "op_host").rglob("*.cpp"))]

    def passes(check: tuple[Path, list[str], list[str]]) -> bool:
        source, types, flags = check
        text = rewrite(source.read_text(encoding="utf-8"), str(source))
        command = [*base, *flags, "-iquote", str(source.parent), "-x", "c++", "-"]
        result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
        verdict = "ok    " if result.returncode == 0 else "FAILED"
        print(" ".join([verdict, str(source.relative_to(ROOT)), *types]), flush=True)
        print(result.stderr if result.returncode else "", end="", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(max_jobs()) as pool:
        results = list(pool.map(passes, checks))
    say(f"{sum(results)} of {len(results)} checks passed against the headers of CANN {cann.version}")
    return 0 if all(results) else 1
