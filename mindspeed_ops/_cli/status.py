"""What was loaded, and what each operator will run."""

from __future__ import annotations

from dataclasses import dataclass

from .._bootstrap import runtime
from .._bootstrap.problem import Problem
from .._core.dispatch import load_problem
from .._core.operators import OPERATORS
from .._core.text import format_table
from ..compat.stand_ins import overwritten, provided


@dataclass(frozen=True)
class Status:
    target: str | None
    location: str | None
    # "loaded", "failed" or "skipped", by path within `location`.
    libraries: dict[str, str]
    # "kernel" or "reference", for tensors on the target's device.
    operators: dict[str, str]
    problems: list[Problem]
    # The groups of import paths that `provide` has turned to our operators.
    provided: tuple[str, ...] = ()

    def __str__(self) -> str:
        tables = [[("target", self.target or "unknown"), ("location", self.location or "unknown")]]
        tables[0] += [("provided", ", ".join(self.provided))] if self.provided else []
        tables += [[("library", "state"), *self.libraries.items()]] if self.libraries else []
        tables += [[("operator", "backend"), *self.operators.items()]]
        problems = [f"problem: {problem.message}\nremedy:  {problem.remedy}" for problem in self.problems]
        return "\n\n".join([*map(format_table, tables), *problems])

    __repr__ = __str__


def _library_state(path: str) -> str:
    if path not in runtime.libraries:
        return "skipped"
    return "failed" if isinstance(runtime.libraries[path], Problem) else "loaded"


def status() -> Status:
    """Reports how the package was loaded, without touching the device. The result prints as a table.

    Returns:
        An object with the wheel's `target` and `location`, the state of its `libraries`, whether each of the
        `operators` runs a kernel or its reference, the groups of stand-ins that are `provided`, and any `problems`.
    """
    manifest = runtime.manifest
    return Status(
        target=manifest.target if manifest else None,
        location=str(manifest.root) if manifest else None,
        libraries={
            library.path: _library_state(library.path) for library in (manifest.our_libraries if manifest else [])
        },
        operators={name: "reference" if load_problem(name) else "kernel" for name in OPERATORS},
        problems=[*runtime.problems, *overwritten()],
        provided=provided(),
    )
