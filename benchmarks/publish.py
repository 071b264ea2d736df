"""Writes a run's results into the docs, between their `<!-- name -->` marks, and draws the README's chart."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
LEFT, WIDTH, ROW = 250, 480, 20
LEAST, MOST = 0.25, 32.0


def position(ratio: float) -> float:
    return round(LEFT + WIDTH * math.log(min(max(ratio, LEAST), MOST) / LEAST) / math.log(MOST / LEAST), 1)


def chart(speed_ups: Mapping[str, float]) -> str:
    """Bars from 1x, on a logarithmic scale."""
    bottom = 30 + ROW * len(speed_ups)
    shapes = [
        '<text x="8" y="16" font-weight="bold">Speed against PyTorch eager, measured on a CPU through sim/</text>'
    ]
    for tick in (0.25, 0.5, 1, 2, 4, 8, 16, 32):
        shapes.append(f'<path d="M{position(tick)} 26V{bottom}" stroke="{"#555" if tick == 1 else "#ddd"}"/>')
        shapes.append(f'<text x="{position(tick)}" y="{bottom + 14}" text-anchor="middle">{tick}x</text>')
    for row, (name, ratio) in enumerate(sorted(speed_ups.items(), key=lambda item: -item[1])):
        top, (start, end) = 30 + ROW * row, sorted([position(1), position(ratio)])
        colour = "#4c78a8" if ratio >= 1 else "#f58518"
        shapes.append(f'<text x="{LEFT - 8}" y="{top + 11}" text-anchor="end">{escape(name)}</text>')
        shapes.append(f'<rect x="{start}" y="{top}" width="{end - start:.1f}" height="14" fill="{colour}"/>')
        shapes.append(f'<text x="{end + 5}" y="{top + 11}">{ratio:.1f}x</text>')
    size = f'width="{LEFT + WIDTH + 50}" height="{bottom + 22}"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([svg, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def fill(page: Path, blocks: Mapping[str, Sequence[str]]) -> None:
    text = page.read_text(encoding="utf-8")
    for name, lines in blocks.items():
        found = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, flags=re.S)
        if found is None:
            raise SystemExit(f"{page} has no marks for the table {name}, and was left as it is")
        text = text[: found.start(1)] + "".join(f"{line}\n" for line in ["", *lines, ""]) + text[found.end(1) :]
    page.write_text(text, encoding="utf-8")


def publish_measured(tables: Mapping[str, Sequence[str]], speed_ups: Mapping[str, float]) -> None:
    fill(ROOT / "docs/benchmarks.md", tables)
    (ROOT / "docs/speed.svg").write_text(chart(speed_ups), encoding="utf-8")


def publish_estimated(table: Sequence[str], headlines: Sequence[str]) -> None:
    fill(ROOT / "docs/benchmarks.md", {"estimates": table})
    fill(ROOT / "README.md", {"estimates": headlines})
