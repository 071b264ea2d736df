"""Reads each family's list of its kernels, `op_kernel/<family>/kernels.txt`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from . import ROOT, BuildError

KERNELS = ROOT / "op_kernel"


@dataclass(frozen=True)
class Binding:
    """One line of a list: names in `torch.ops`, and the entry files of the kernels that they launch."""

    operators: list[str]
    vendor: list[Path]
    direct: list[Path]


def read_line(line: str, listing: Path) -> Binding:
    if line.count("|") != 2:
        raise BuildError(f"{listing}: a line must read `operators | vendor kernels | direct kernels`, got {line!r}")
    operators, *columns = (column.split() for column in line.split("|"))
    vendor, direct = ([(listing.parent / name).resolve() for name in column] for column in columns)
    for entry in vendor + direct:
        if not entry.is_file():
            raise BuildError(f"{listing} names {entry}, which does not exist")
    return Binding(operators, vendor, direct)


def bindings() -> list[Binding]:
    return [
        read_line(line, listing)
        for listing in sorted(KERNELS.glob("*/kernels.txt"))
        for line in listing.read_text(encoding="utf-8").splitlines()
        if line.strip() and not line.startswith("#")
    ]


def vendor_kernels() -> list[Path]:
    return sorted({entry for binding in bindings() for entry in binding.vendor})


def direct_kernels() -> list[Path]:
    return sorted({entry for binding in bindings() for entry in binding.direct})


def op_type(entry: Path) -> str:
    """The op type of `clipped_swiglu.cpp` is MindspeedClippedSwiglu."""
    return "Mindspeed" + "".join(word.capitalize() for word in entry.stem.split("_"))


def cmake_definitions() -> dict[str, str]:
    def listed(entries: list[Path]) -> str:
        return ";".join(entry.relative_to(KERNELS).as_posix() for entry in entries)

    return {
        "VENDOR_KERNELS": listed(vendor_kernels()),
        "VENDOR_OP_TYPES": ";".join(map(op_type, vendor_kernels())),
        "DIRECT_KERNELS": listed(direct_kernels()),
    }
