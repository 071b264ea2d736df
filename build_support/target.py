"""Which target a build is for."""

from __future__ import annotations

import os
import re
import runpy
import shutil
import subprocess
from dataclasses import dataclass

from . import ROOT, VERSION, BuildError
from .cann import Cann, cann_is_present, find_cann

# Importing the package would load torch and the libraries that are yet to be built.
compute_unit = runpy.run_path(str(ROOT / "mindspeed_ops/_core/chips.py"))["compute_unit"]
CHOICES = "an Atlas A2 chip such as ascend910b1, an A3 chip such as ascend910_9382, host or none"


@dataclass(frozen=True)
class Target:
    name: str
    reason: str = ""
    cann: Cann | None = None

    @property
    def version(self) -> str:
        return f"{VERSION}+{self.name.replace('_', '.')}"

    @property
    def native(self) -> bool:
        return self.name != "none"

    @property
    def is_chip(self) -> bool:
        return self.name not in ("host", "none")


def npu_smi(*arguments: str) -> dict[str, str]:
    """The first value of each "name : value" line."""
    try:
        result = subprocess.run(["npu-smi", "info", *arguments], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"npu-smi failed ({error}); set SOC_VERSION to {CHOICES}") from error
    lines = re.findall(r"^\s*([^:\n]+?)\s*:[ \t]*(.*?)\s*$", result.stdout, flags=re.MULTILINE)
    return dict(reversed(lines)) if result.returncode == 0 else {}


def detect_chip() -> str | None:
    card = npu_smi("-l").get("NPU ID") if shutil.which("npu-smi") else None
    if card is None:
        return None
    board = npu_smi("-t", "board", "-i", card, "-c", "0") or npu_smi("-t", "board", "-i", card)
    if "Chip Name" not in board:
        raise BuildError(f"npu-smi lists card {card} but not its chip; set SOC_VERSION to {CHOICES}")
    # An A3 calls itself Ascend910, and gives its model apart.
    model = board.get("NPU Name", "")
    return board["Chip Name"] + (f"_{model}" if model.isdecimal() else "")


def chip_target(chip: str, reported: bool) -> Target:
    unit, source = compute_unit(chip, reported), "npu-smi reports" if reported else "SOC_VERSION is"
    if unit == "ascend950":
        raise BuildError(f"{source} {chip!r}, an Ascend 950, which has no kernels yet; SOC_VERSION=none runs without")
    if unit is None:
        raise BuildError(f"{source} {chip!r}, which is not a supported chip; set SOC_VERSION to {CHOICES}")
    return Target(unit, f"{source} {chip}", find_cann(oldest=(9, 0), purpose=f"a build for {unit}"))


def select_target() -> Target:
    if chosen := os.environ.get("SOC_VERSION", "").strip():
        if chosen.lower() in ("host", "none"):
            return Target(chosen.lower(), "SOC_VERSION says so")
        return chip_target(chosen, reported=False)
    if chip := detect_chip():
        return chip_target(chip, reported=True)
    if cann_is_present():
        raise BuildError(f"CANN is installed, but no chip was found to build for; set SOC_VERSION to {CHOICES}")
    return Target("host", "found no NPU and no CANN, so the kernels will run on CPU tensors, through sim/")
