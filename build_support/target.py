"""Which target a build is for."""

from __future__ import annotations

import os
from dataclasses import dataclass

from . import BuildError


@dataclass(frozen=True)
class Target:
    name: str

    @property
    def native(self) -> bool:
        return self.name != "none"


def select_target() -> Target:
    name = os.environ.get("SOC_VERSION", "").strip().lower() or "host"
    if name not in ("host", "none"):
        raise BuildError(f"SOC_VERSION must be host or none, got {name!r}")
    return Target(name)
