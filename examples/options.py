"""The command line that both examples have."""

from __future__ import annotations

import argparse
import codecs
import re
from pathlib import Path


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above zero, got {text!r}")
    return int(text)


def above_zero(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"must be above zero, got {text}")
    return float(text)


def add_training_options(parser: argparse.ArgumentParser, **defaults: float) -> None:
    parser.add_argument("text", nargs="?", type=Path, help="a text file (default: Python's own language reference)")
    parser.add_argument("--steps", type=positive)
    parser.add_argument("--batch-size", type=positive)
    parser.add_argument("--length", type=positive, help="tokens in a sequence")
    parser.add_argument("--learning-rate", type=above_zero)
    parser.set_defaults(**defaults)


def read_bytes(path: Path | None) -> bytes:
    """Without a file, the language reference that Python ships for `help()`."""
    if path is not None:
        # A file that Windows has saved trains as the same text does elsewhere.
        return re.sub(rb"\r\n?", b"\n", path.read_bytes().removeprefix(codecs.BOM_UTF8))
    from pydoc_data.topics import topics

    return "\n".join(topics.values()).encode()


def text_of(parser: argparse.ArgumentParser, options: argparse.Namespace) -> bytes:
    try:
        return read_bytes(options.text)
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
