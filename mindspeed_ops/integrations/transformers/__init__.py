"""Swaps our operators into a Qwen3-Next, Qwen3.5 or Qwen3.5-MoE model of transformers."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch import nn

from ... import _checks as check
from ..._tensors import CUBE_TYPES
from ..._undo import Undoable
from ._delta_net import patch_delta_nets
from ._loss import patch_loss
from ._moe import patch_moe
from ._norms import patch_norms
from ._packing import patch_packing
from ._swap import find, is_replaced

__all__ = ["Patch", "patch_transformers"]


class Patch(Undoable):
    """What `patch_transformers` changed. `undo()` restores the model."""


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch_transformers: model must be a torch.nn.Module, got {type(model).__name__}")
    known = find(model, "RMSNorm", "RMSNormGated", "TopKRouter")
    if not known:
        raise ValueError(f"patch_transformers: model must be a Qwen3-Next or Qwen3.5, got {type(model).__name__}")
    if any(map(is_replaced, known)):
        raise ValueError("patch_transformers: model is patched already; call undo() on the earlier patch first")
    activations = [layer.activation for layer in find(model, "GatedDeltaNet")]
    for activation in activations + [
        experts.config.hidden_act for experts in find(model, "Experts") if hasattr(experts, "config")
    ]:
        check.one_of("patch_transformers", "the model's hidden_act", activation, ("silu", "swish"))


def patch_transformers(
    model: nn.Module, *, linear_cross_entropy: bool = False, cube_dtype: torch.dtype | None = None
) -> Patch:
    """Makes this model, and no other, run our operators. Its parameters and its state dict do not change.

    With `linear_cross_entropy`, a call with labels returns the loss and no logits. The kernels on the cube take 16-bit
    types only: outside autocast, `cube_dtype` lets a float32 model round their inputs to that type.
    """
    _check_model(model)
    check.one_of("patch_transformers", "linear_cross_entropy", linear_cross_entropy, (False, True))
    check.one_of("patch_transformers", "cube_dtype", cube_dtype, (None, *CUBE_TYPES))
    with ExitStack() as undo:
        if linear_cross_entropy:
            patch_loss(model, cube_dtype, undo)
        patch_norms(model, undo)
        patch_packing(model, undo)
        patch_delta_nets(model, cube_dtype, undo)
        patch_moe(model, cube_dtype, undo)
        return Patch(undo.pop_all())
