"""Rewrites a source's direct launches, which only CANN's compiler can parse, as calls of mindspeed_sim::Direct.

Usage: direct.py SOURCE NAME OUTPUT, where NAME is what messages call the source.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

LAUNCH = re.compile(r"(\w+)(<[^<>;]*>)?\s*<<<([^;]*?)>>>")


def rewrite(source: str, name: str) -> str:
    for kernel in {launch[1] for launch in LAUNCH.finditer(source)}:
        if not re.search(rf"__mix__\(1, 2\) void {kernel}\(", source):
            sys.exit(f"{name}: {kernel} must be defined in this file, as __global__ __mix__(1, 2)")
    return f'#line 1 "{name}"\n' + LAUNCH.sub(r'::mindspeed_sim::Direct("\1\2", \1\2, \3)', source)


if __name__ == "__main__":
    text = rewrite(Path(sys.argv[1]).read_text(encoding="utf-8"), sys.argv[2])
    Path(sys.argv[3]).write_text(f'#include "sim/direct.h"\n{text}', encoding="utf-8")
