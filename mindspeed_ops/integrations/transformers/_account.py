"""What each module of a model runs, or why it was left."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn

from ._swap import CHANGES, Changes
from ._watch import known


class Group(NamedTuple):
    """What the modules of one line have in common."""

    kind: str
    is_patched: bool
    note: str


def _has_maths_of_its_own(module: nn.Module) -> bool:
    """Containers and PyTorch's layers are not worth a line."""
    return any(True for _ in module.parameters(recurse=False)) and not isinstance(
        module, nn.Linear | nn.Embedding | nn.LayerNorm | nn.Conv1d | nn.Conv2d | nn.Conv3d
    )


def account_of(model: nn.Module, refreshes: bool = True) -> Iterator[tuple[str, Group]]:
    """By the modules' names."""
    for name, module in model.named_modules():
        changes = vars(module).get(CHANGES, Changes())
        if refreshes and changes.watch is not None:
            changes.watch.refresh()
        if note := changes.runs or changes.left:
            yield name, Group(type(module).__name__, bool(changes.runs), note)
        elif _has_maths_of_its_own(module) and not known(module):
            yield name, Group(type(module).__name__, False, "it is not in the table")


def format_groups(counts: Mapping[Group, int]) -> list[str]:
    width, lines = max((len(group.kind) for group in counts), default=0), []
    for title, is_patched in (("Patched:", True), ("Left as it was:", False)):
        rows = [(count, group) for group, count in counts.items() if group.is_patched == is_patched]
        lines += [title] * bool(rows) + [f"{count:5} {group.kind:{width}}  {group.note}" for count, group in rows]
    return lines
