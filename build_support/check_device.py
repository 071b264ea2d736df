"""Compiles kernels as device code, with CANN's headers and a stock clang in place of CANN's compiler.

That compiler is built on clang, whose HIP mode has the same notions of device functions and address spaces.
"""

from __future__ import annotations

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from . import ROOT

CORE_MACROS = {"vector": ("__DAV_VEC__", "__DAV_C220_VEC__"), "cube": ("__DAV_CUBE__", "__DAV_C220_CUBE__")}
FLAGS = [
    *("-std=c++17", "-x", "hip", "--cuda-device-only", "-nogpuinc", "-nogpulib", "--offload-arch=gfx90a"),
    *("-Xclang", "-fno-cuda-host-device-constexpr", "-w", "-gline-tables-only", "-S", "-emit-llvm", "-o", "-"),
    *("-D__CCE__", "-D__CCE_AICORE__=220", "-D__NPU_ARCH__=2201", "-DASCENDC_DUMP=0"),
    # What suits a GPU would only make the code look larger.
    *("-O2", "-fno-unroll-loops", "-fno-vectorize", "-fno-slp-vectorize"),
]
# The instruction cache has 32 KB, and we count 4 bytes for an instruction of clang's IR.
CACHE_INSTRUCTIONS = 8192
# The parts of the toolkit's asc/ that the kernels use. The others are for later chips, or are libraries over these.
USED = re.compile(r"(?!.*/reg_compute/)(include/kernel_operator\.h|(include|impl)/(basic_api|utils)/)")
# What only CANN's compiler accepts in its own headers, and what a scratch copy of them says instead.
EDITS = {
    r"__gm__\s+(?=(const\s+)?char\b)": "",
    r"inline (__gm__ uint8_t\*) __gm__ (?=g_)": r"inline __aicore__ \1 ",
    r'"([+=]?)l"\(': r'"\1r"(',
    r"\bbisheng::cce::": "",
    r"__aicore__ (?=constexpr IsResetLoad3dConfig)": "__host_aicore__ ",
    r"\[host, aicore\]": " __host_aicore__",
    r"reinterpret_cast<(__gm__ const uint8_t\*)>": r"(\1)",
}
CATLASS_MACROS = "catlass/detail/macros.hpp"
# Intrinsics that the headers call, and that stub_fun.h may not list.
UNLISTED = ["copy_ubuf_to_gm_align_v2", "__get_entry_sys_cnt"] + [
    f"{tool}_prof_{end}" for tool in ("metrics", "asc") for end in ("start", "stop")
]
# What clang lets through, and the chip's compiler is reported to refuse.
REFUSED = {
    r"\bdouble\b": "the chip has no double",
    r"= (uitofp|fptoui) ": "the chip has no cast between a float and an unsigned integer",
}


@dataclass(frozen=True)
class Compiled:
    errors: str
    # The instructions of each kernel, with all that it calls.
    sizes: dict[str, int]

    def describe_sizes(self) -> list[str]:
        """A line for each kernel."""
        share = 100 / CACHE_INSTRUCTIONS
        return [
            f"\n         {size:6} instructions, {size * share:3.0f}% of the instruction cache: {name}"
            for name, size in self.sizes.items()
        ]


def declare_intrinsics(stubs: str) -> str:
    """Each takes any arguments: the toolkit's own declarations have lost their address spaces."""
    results = dict.fromkeys(UNLISTED, "uint64_t") | {"sqrt": "float"}
    results |= {name: result for result, name in re.findall(r"^(void\*?|u?int64_t|half|int) (\w+)\(", stubs, re.M)}
    functions = [f"template <typename... Any> __aicore__ {result} {name}(Any...);" for name, result in results.items()]
    return "\n".join(re.findall(r"typedef enum \{.*?\} \w+;", stubs, re.S) + functions)


def write_edited(text: str, path: Path) -> None:
    for pattern, replacement in EDITS.items():
        text = re.sub(pattern, replacement, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def lay_out(asc: Path, stubs: Path, catlass: Path | None, scratch: Path) -> None:
    """Fills `scratch` with the headers that clang takes in place of those in `asc` and `catlass`."""
    write_edited(declare_intrinsics(stubs.read_text(encoding="utf-8")), scratch / "intrinsics.h")
    for header in (path for folder in ("include", "impl") for path in (asc / folder).rglob("*.h")):
        name = header.relative_to(asc)
        text = header.read_text(encoding="utf-8", errors="replace") if USED.match(name.as_posix()) else ""
        write_edited(text, scratch / "asc" / name)
    if catlass:
        write_edited((catlass / CATLASS_MACROS).read_text(encoding="utf-8"), scratch / CATLASS_MACROS)


def functions_of(ir: str) -> dict[str, tuple[bool, list[str]]]:
    """By name, whether it is a kernel, and its instructions."""
    found = re.findall(r"^define ([^@]*)@([\w.$]+)[^\n]*\n(.*?)^\}", ir, re.M | re.S)
    return {name: ("amdgpu_kernel" in kind, re.findall(r"^  (\S.*)", body, re.M)) for kind, name, body in found}


def place_of(instruction: str, ir: str) -> str:
    node = re.search(r"!dbg (!\d+)", instruction)
    location = node and re.search(rf"^{node[1]} = .*?\(line: (\d+).*?scope: (!\d+)", ir, re.M)
    scope = location and re.search(rf"^{location[2]} = .*?file: (!\d+)", ir, re.M)
    file = scope and re.search(rf'^{scope[1]} = .*?filename: "(.*?)"', ir, re.M)
    return f"{file[1]}:{location[1]}" if location and file else "somewhere"


def inspect(ir: str) -> Compiled:
    functions = functions_of(ir)
    errors = [
        f"{place_of(instruction, ir)}: error: {reason}\n"
        for _, instructions in functions.values()
        for instruction in instructions
        for pattern, reason in REFUSED.items()
        if re.search(pattern, instruction)
    ]

    def size_of(name: str, counted: set[str]) -> int:
        counted.add(name)
        instructions = functions[name][1]
        callees = re.findall(r"@([\w.$]+)\(", "\n".join(instructions))
        return len(instructions) + sum(size_of(c, counted) for c in callees if c in functions and c not in counted)

    sizes = {name: size_of(name, set()) for name, (is_kernel, _) in functions.items() if is_kernel}
    if any(name.startswith("_Z") for name in sizes):
        readable = subprocess.check_output(["c++filt", "--no-params", *sizes], text=True).splitlines()
        sizes = dict(zip([name.replace("mindspeed_ops::", "") for name in readable], sizes.values(), strict=True))
    return Compiled("".join(dict.fromkeys(errors)), sizes)


def compile_for(core: str, clang: str, flags: list[str], text: str) -> Compiled:
    prelude = ["-include", str(ROOT / "build_support/check_device_prelude.h")]
    command = [clang, *FLAGS, *(f"-D{macro}" for macro in CORE_MACROS[core]), *prelude, *flags, "-"]
    # To clang, a function is either a kernel or a device function.
    text = text.replace("__global__ __aicore__", "__global__")
    result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8")
    return Compiled(result.stderr or "clang failed\n", {}) if result.returncode else inspect(result.stdout)
