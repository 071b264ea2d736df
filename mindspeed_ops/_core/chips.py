"""The names of Ascend chips. The build reads this file too, so it imports nothing from the package."""

from __future__ import annotations

import re


def compute_unit(chip: str, reported: bool = True) -> str | None:
    """CANN's name for the family of a chip in any usual spelling, or None for one that we do not know.

    CANN calls the A2 family ascend910b. A device that has `reported` that name, with no digit, is the first 910.
    """
    name = re.sub(r"[\s_-]", "", chip.lower()).removeprefix("ascend").removeprefix("atlas")
    if re.fullmatch(r"a2(g\d)?|910b\d\w*", name) or (name == "910b" and not reported):
        return "ascend910b"
    if re.fullmatch(r"a3|910c|91093(\d\w*)?", name):
        return "ascend910_93"
    return "ascend950" if re.match(r"950|91095", name) else None
