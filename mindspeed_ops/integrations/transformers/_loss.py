"""The LM head and its loss as one operator.

The model's own forward still runs, and adds the auxiliary loss. Given labels, its head computes the loss in place of
the logits, and its loss function passes that on. The work is in the head because a sharded or offloaded weight is
only whole there.
"""

from __future__ import annotations

import functools
import threading
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.lm_head import linear_cross_entropy
from ._choice import type_on_cube
from ._swap import by_name, find, forward_name, is_replaced, positional_names, replace, replace_forward, rewrite_calls

# What a forward carries from the model to its head, and from there to its loss function.
_running = threading.local()


def _causal_loss(hidden: Tensor, weight: Tensor, call: dict[str, Any], cube_dtype: torch.dtype | None) -> Tensor:
    ignore_index, labels, items = (
        call.get("ignore_index", -100),
        call.get("shift_labels"),
        call.get("num_items_in_batch"),
    )
    if labels is None:
        labels = nn.functional.pad(call["labels"][..., 1:], (0, 1), value=ignore_index)
    dtype = type_on_cube(hidden, cube_dtype)
    loss = linear_cross_entropy(
        hidden.flatten(0, -2).to(dtype),
        # The operator rounds a float32 weight itself, and keeps its gradient in float32.
        weight if weight.dtype == torch.float32 else weight.to(dtype),
        labels.flatten().to(hidden.device),
        ignore_index,
        "mean" if items is None else "sum",
    )
    if items is None:
        return loss
    return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


def _begin(
    names: tuple[str, ...], cube_dtype: torch.dtype | None, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    call = by_name(names, args, kwargs)
    if call.get("labels") is None:
        # An interrupt skips the hook that ends a call.
        return _end()
    if not is_replaced(model.lm_head) or model.loss_function is not _loss_from_head:
        raise RuntimeError(
            "patch_transformers: lm_head or loss_function has changed since linear_cross_entropy was patched in; "
            "call undo() before such a change"
        )
    _running.request = call, cube_dtype


def _head(head: nn.Linear, hidden: Tensor) -> Tensor | None:
    request = getattr(_running, "request", None)
    if request is None:
        return nn.functional.linear(hidden, head.weight)
    _running.loss = _causal_loss(hidden, head.weight, *request)
    return None


def _loss_from_head(logits: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    if logits is None:
        return _running.loss
    # A caller with logits of its own, or one that called `forward` itself and so passed the hooks by.
    from transformers.loss.loss_utils import ForCausalLMLoss

    return ForCausalLMLoss(logits, *args, **kwargs)


def _end(*_: object) -> None:
    _running.request = _running.loss = None


def _check(model: Any) -> None:
    from transformers.loss.loss_utils import ForCausalLMLoss

    head = model.lm_head
    forward = getattr(getattr(head, forward_name(head)), "__func__", None)
    if forward is not nn.Linear.forward or head.bias is not None:
        raise ValueError(
            "patch_transformers: linear_cross_entropy needs an lm_head that is a plain Linear with no bias, "
            f"no adapter and no tensor parallelism, got {head}"
        )
    if model.loss_function is not ForCausalLMLoss:
        raise ValueError(
            f"patch_transformers: linear_cross_entropy needs transformers' own loss_function, got {model.loss_function}"
        )


def patch_loss(model: nn.Module, cube_dtype: torch.dtype | None, undo: ExitStack) -> None:
    owners = find(model, "ForCausalLM", "ForConditionalGeneration")
    if not owners:
        raise ValueError(
            f"patch_transformers: linear_cross_entropy needs a model with an LM head, got {type(model).__name__}"
        )
    for owner in owners:
        _check(owner)
        replace_forward(owner.lm_head, _head, undo)
        replace(owner, "_loss_function", _loss_from_head, undo)
        rewrite_calls(owner, functools.partial(_begin, positional_names(owner), cube_dtype), undo)
        undo.callback(owner.register_forward_hook(_end, always_call=True).remove)
