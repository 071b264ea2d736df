"""The variables through which the launcher reaches every process of a run."""

from __future__ import annotations

import os
from collections.abc import Collection

from ..._core import checks as check

PATCH, LEAVE, PROVIDE = "MINDSPEED_OPS_PATCH", "MINDSPEED_OPS_LEAVE", "MINDSPEED_OPS_PROVIDE"
# The launcher's folder, in which each process keeps its part of the summary.
RECORDS = "MINDSPEED_OPS_RECORDS"
PARTS = ("attention", "loss")


def names_in(variable: str, allowed: Collection[str]) -> list[str]:
    names = [name.strip() for name in os.environ.get(variable, "").split(",") if name.strip()]
    for name in names:
        check.one_of("mindspeed_ops", f"each name in {variable}", name, tuple(allowed))
    return names
