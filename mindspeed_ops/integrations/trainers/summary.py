"""The summary of a run, from the records of its processes."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypedDict

from ..._core.operators import OPERATORS
from ..transformers._account import Group, format_groups


class Record(TypedDict):
    """One process's part, in JSON's types."""

    # For each model: its model_type, and how many modules of a class run what, or were left why.
    models: list[tuple[str, list[tuple[Group, int]]]]
    kernels: dict[str, int]
    operators: list[str]
    fallbacks: dict[str, int]


NOTHING = (
    "nothing was patched: no process called a model of transformers. "
    "A command that starts another Python needs mindspeed_ops installed there too."
)


def _models(records: Sequence[Record]) -> list[str]:
    """Ranks hold the same model, so a count is that of one model."""
    by_type: dict[str, Counter[Group]] = defaultdict(Counter)
    for record in records:
        for model_type, groups in record["models"]:
            by_type[model_type] |= Counter({Group(*group): count for group, count in groups})
    lines = []
    for model_type, counts in by_type.items():
        is_patched = any(group.is_patched for group in counts)
        lines += [f"Model {model_type}" + ", unpatched" * (not is_patched)]
        lines += [f"  {line}" for line in format_groups(counts)]
    return lines or [NOTHING]


def _kernels(records: Sequence[Record]) -> list[str]:
    calls = sum((Counter(record["kernels"]) for record in records), Counter[str]())
    operators = sorted({name for record in records for name in record["operators"]} & set(OPERATORS))
    rows = sorted(
        (", ".join(name for name in operators if kernel in OPERATORS[name].kernels), kernel, count)
        for kernel, count in calls.items()
    )
    width = max((len(row[0]) for row in rows), default=0)
    return [
        f"Kernel calls: {calls.total()}",
        *(f"{count:7} {names:{width}}  {kernel}" for names, kernel, count in rows),
    ]


def summarise(records: Sequence[Record]) -> str:
    fallbacks = sum((Counter(record["fallbacks"]) for record in records), Counter[str]())
    return "\n".join(
        [
            "mindspeed_ops: summary" + f" of {len(records)} processes" * (len(records) > 1),
            *_models(records),
            *_kernels(records),
            f"Fallbacks: {fallbacks.total()}",
            *(f"{count:7} {reason}" for reason, count in fallbacks.most_common()),
        ]
    )
