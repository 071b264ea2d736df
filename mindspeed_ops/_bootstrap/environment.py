"""The environment variables that the package reads and sets."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from .problem import Problem

OPP_PATH = "ASCEND_CUSTOM_OPP_PATH"


def flag(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def export_line(vendor: Path) -> str:
    """A shell command that puts the vendor package ahead of whatever the variable holds."""
    return f'export {OPP_PATH}={shlex.quote(str(vendor))}"${{{OPP_PATH}:+:${OPP_PATH}}}"'


def check_carriable(vendor: Path) -> None:
    if ":" in str(vendor):
        raise Problem(
            f"{OPP_PATH} separates its entries with ':', so it cannot carry {vendor}",
            "Install mindspeed_ops under a path without a colon.",
        )


def add_to_opp_path(vendor: Path) -> bool:
    """Leaves the vendor package on the path once, and the other entries in order. True if it was there before."""
    check_carriable(vendor)
    entries = [entry for entry in os.environ.get(OPP_PATH, "").split(":") if entry]
    ours = [os.path.exists(entry) and os.path.realpath(entry) == os.path.realpath(vendor) for entry in entries]
    others = [entry for entry, is_ours in zip(entries, ours, strict=True) if not is_ours]
    others.insert(ours.index(True) if any(ours) else 0, str(vendor))
    os.environ[OPP_PATH] = ":".join(others)
    return any(ours)
