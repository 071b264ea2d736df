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
    """Makes one transformers model run our operators. Its parameters and its state dict do not change.

    Args:
        model: A model of a supported family.
        linear_cross_entropy: Whether to fuse the LM head with the loss. A call with labels then returns the loss and no
            logits. With `"train"`, that happens only in training mode.
        cube_dtype: The 16-bit type to which a float32 model rounds the inputs of the cube's kernels outside autocast.
            Without it, those operators run their float32 references.
        attention: Whether full attention runs our kernel, whatever the config's `attn_implementation` is.
        skip_recompute: Whether the delta rules save their intermediate values for a faster backward. By default they do
            so only under activation checkpointing.
        context_parallel: A process group whose ranks all pass the same batch, and each compute a part of it. The loss
            is that of the whole batch, and the logits are this rank's. It implies `attention`.

    Returns:
        A handle. `patched` maps each patched module's name to what it runs, `left` maps the others to a reason, and
        printing the handle summarises both. Its `undo()`, or the end of a `with` block, restores the model.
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
