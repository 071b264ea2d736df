"""Our operators under other packages' import paths, so that a training script needs no change."""

from __future__ import annotations

import functools
import sys
import warnings
from contextlib import ExitStack

from ..._bootstrap import process
from ..._bootstrap.problem import Problem
from ..._core import checks as check
from ..._core.undo import Undoable
from . import _transformers, causal_conv1d, fla, kda, mindspeed
from ._imports import Finder

__all__ = ["GROUPS", "Provision", "overwritten", "provide", "provided"]

GROUPS = {
    "fla": fla.MODULES,
    "causal_conv1d": causal_conv1d.MODULES,
    "mindspeed": mindspeed.MODULES | kda.MINDSPEED_MODULES,
}
# A module with one of these globals has chosen its function for good.
_BOUND_NAMES = {
    "fla": (
        "fused_recurrent_gated_delta_rule",
        "torch_recurrent_gated_delta_rule",
        "fused_recurrent_kda",
        "recurrent_kimi_delta_attention",
    ),
    "causal_conv1d": ("causal_conv1d_fn",),
    "mindspeed": ("chunk_gated_delta_rule", "causal_conv1d", "chunk_kda"),
}
_provided: list[str] = process.setdefault("provided", [])


class Provision(Undoable):
    """What `provide` changed. Modules that have imported a stand-in keep it after `undo()`."""


def provided() -> tuple[str, ...]:
    return tuple(_provided)


def _is_ours(value: object) -> bool:
    """transformers 5.27 keeps its choice in a wrapper's closure."""
    held = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    return any(str(getattr(each, "__module__", "")).startswith("mindspeed_ops.") for each in [value, *held])


def _has_bound_its_own(group: str, name: str, names: dict[str, object]) -> bool:
    if name.partition(".")[0] in ("mindspeed_ops", group) or name in GROUPS[group]:
        return False
    bound = [names[key] for key in _BOUND_NAMES[group] if key in names]
    if group == "mindspeed":
        return any(getattr(value, "__module__", None) in GROUPS[group] for value in bound)
    # MindSpeed-LLM's Megatron layer has a fallback of that name, and never looks for fla.
    asks = group != "fla" or name.rpartition(".")[2].startswith("modeling_") or _BOUND_NAMES[group][0] in names
    return asks and bool(bound) and not any(map(_is_ours, bound))


def _warn_if_late(group: str) -> None:
    modules = sys.modules.copy().items()
    if late := [name for name, module in modules if _has_bound_its_own(group, name, getattr(module, "__dict__", {}))]:
        warnings.warn(
            f"mindspeed_ops.provide({group!r}) came after {', '.join(late)} had chosen its functions, and does not "
            "reach it. Call provide before that import, or start the script with `python -m mindspeed_ops run`.",
            RuntimeWarning,
            stacklevel=3,
        )


def provide(*names: str) -> Provision:
    """From now on, the import paths of each group lead to our operators: "fla", "causal_conv1d" or "mindspeed".

    Call it before the model's code is imported. A group that is provided already is left to its first handle.
    """
    for name in names:
        check.one_of("provide", "each name", name, tuple(GROUPS))
    with ExitStack() as undo:
        for name in names:
            if name in _provided:
                continue
            _warn_if_late(name)
            is_package = name in _transformers.AVAILABILITY
            hook_for = functools.partial(_transformers.hook_for, name) if is_package else lambda _: None
            # A stack of its own, since later imports add to it.
            Finder(GROUPS[name], not is_package, hook_for, undo.enter_context(ExitStack())).install()
            _provided.append(name)
            undo.callback(_provided.remove, name)
        return Provision(undo.pop_all())


def overwritten() -> list[Problem]:
    """The stand-ins that something has replaced since, as MindSpeed's patcher may."""
    return [
        Problem(f"{path}.{name} was provided, and has been replaced since", "Call provide after whatever patches it.")
        for group in _provided
        for path, names in GROUPS[group].items()
        for name, value in names.items()
        if path in sys.modules and callable(value) and not _is_ours(getattr(sys.modules[path], name, None))
    ]
