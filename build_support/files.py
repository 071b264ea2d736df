"""Removing and copying trees whose modes CANN has set."""

from __future__ import annotations

import os
import shutil
from pathlib import Path


def remove_tree(folder: Path) -> None:
    """CANN's installer leaves folders that their owner cannot write to."""
    for parent, children, _ in os.walk(folder):
        for child in children:
            if not os.path.islink(path := os.path.join(parent, child)):
                os.chmod(path, 0o755)
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        folder.chmod(0o755)
        shutil.rmtree(folder)


def copy_plain(source: Path, destination: Path) -> None:
    """Copies a file or a tree as plain files that every user can read. A wheel cannot hold a symlink."""
    if source.is_dir():
        destination.mkdir(parents=True, exist_ok=True)
        for child in source.iterdir():
            copy_plain(child, destination / child.name)
    else:
        shutil.copyfile(source, destination)
    destination.chmod(0o755 if source.is_dir() or ".so" in source.suffixes else 0o644)
