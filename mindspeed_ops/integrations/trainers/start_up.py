"""Obeys the launcher's variables, at the end of this package's import."""

from __future__ import annotations

from ..._bootstrap.environment import flag
from ...compat.stand_ins import GROUPS, provide
from .variables import LEAVE, PARTS, PATCH, PROVIDE, names_in


def obey_variables() -> None:
    provide(*names_in(PROVIDE, GROUPS))
    if flag(PATCH):
        from .auto_patch import auto_patch

        auto_patch(names_in(LEAVE, PARTS))
