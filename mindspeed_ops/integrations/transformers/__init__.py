"""Swaps our operators into a model of transformers. `_table.py` says which, for each family."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

import torch
from torch import nn

from ..._core import checks as check
from ..._core.collectives import require_group
from ..._core.tensors import CUBE_TYPES
from ._adapter import Request
from ._engine import Patch, chose_kernels, patch
from ._interface import register as register_transformers_attention

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = ["Patch", "patch_transformers", "register_transformers_attention"]


def patch_transformers(
    model: nn.Module,
    *,
    linear_cross_entropy: bool | Literal["train"] = False,
    cube_dtype: torch.dtype | None = None,
    attention: bool = False,
    skip_recompute: bool | None = None,
    context_parallel: ProcessGroup | None = None,
) -> Patch:
    """Makes this model, and no other, run our operators. Its parameters and its state dict do not change.

    With `linear_cross_entropy`, a call with labels returns the loss and no logits; with "train", only in training mode.
    The kernels on the cube take 16-bit types only: outside autocast, `cube_dtype` lets a float32 model round their
    inputs to that type. With `attention`, full attention runs our kernel too, whatever the config names.
    With `skip_recompute`, the delta rules keep their intermediates for a faster backward; by default they do so under
    activation checkpointing. With `context_parallel`, which implies `attention`, every rank of that group passes the
    same batch and computes its part: the loss is the whole batch's, and the logits are this rank's.
    Print the result to see what was patched.
    """
    op = "patch_transformers"
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: model must be a torch.nn.Module, got {type(model).__name__}")
    check.one_of(op, "linear_cross_entropy", linear_cross_entropy, (False, True, "train"))
    check.one_of(op, "cube_dtype", cube_dtype, (None, *CUBE_TYPES))
    check.one_of(op, "attention", attention, (False, True))
    check.one_of(op, "skip_recompute", skip_recompute, (None, False, True))
    group_name = None
    if context_parallel is not None:
        require_group(op, "context_parallel", context_parallel)
        group_name, attention = context_parallel.group_name, True
    options = linear_cross_entropy, cube_dtype, attention, not chose_kernels(model), skip_recompute
    return patch(model, Request(*options, context_parallel=group_name))
