"""MindSpeed's patcher replaces some of fla's functions as it starts. These changes keep ours in their place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from ._group import Names
from ._imports import rebind

MODULE = "mindspeed.patch_utils"


def _stand_in_for(patch: Any, modules: Mapping[str, Names]) -> object | None:
    return modules.get(patch.orig_module_name, {}).get(patch.orig_func_name)


def sparing(modules: Mapping[str, Names], apply_patch: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(apply_patch)
    def apply_unless_provided(patch: Any) -> None:
        if _stand_in_for(patch, modules) is None:
            apply_patch(patch)

    return apply_unless_provided


def take_back(modules: Mapping[str, Names], patcher: ModuleType, undo: ExitStack) -> None:
    """A patch that came first has spread to the modules that import its name, such as Megatron's layer."""
    for patch in getattr(getattr(patcher, "MindSpeedPatchesManager", None), "patches_info", {}).values():
        if (ours := _stand_in_for(patch, modules)) is not None:
            rebind(patch.orig_func_name, getattr(patch, "final_patch_func", None), ours, undo)
