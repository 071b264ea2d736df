"""The hyper-connections of CANN's package for transformers, which MindSpeed-LLM's DeepSeek-V4 calls."""

from __future__ import annotations

import importlib

from ...ops.mhc import mhc
from ._group import Group, Hook, alias

PACKAGE, OPS = "cann_ops_transformer", "cann_ops_transformer.ops"


def _import_ops(*_: object) -> None:
    """Callers import the package alone."""
    importlib.import_module(OPS)


def _hook_for(name: str) -> Hook | None:
    return _import_ops if name == PACKAGE else None


GROUP = Group(
    supplies={PACKAGE: {}, OPS: {"mhc_pre_sinkhorn": alias(mhc.mhc_pre_sinkhorn), "mhc_post": alias(mhc.mhc_post)}},
    hook_for=_hook_for,
)
