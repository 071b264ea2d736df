"""The LM head and its loss as one operator.

The model's own forward still runs, and adds the auxiliary loss. Given labels, its head computes the loss in place of
the logits, and its loss function passes that on. The work is in the head because a sharded or offloaded weight is
only whole there.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...ops.loss.lm_head import linear_cross_entropy
from ._adapter import Adapter, LeftAlone, Part
from ._choice import type_for
from ._foreign import watches_calls
from ._rebinding import by_name
from ._self_attention import keep_padding_mask
from ._swap import clear, their_forward, wrap_forward

_running = threading.local()


class _Call:
    """What a forward carries from the model to its head, and from there to its loss function."""

    def __init__(self, head: nn.Module, arguments: dict[str, Any] | None, cube_dtype: torch.dtype | None) -> None:
        self.head, self.cube_dtype = head, cube_dtype
        # The loss function's, if they are known before it is called.
        self.arguments = arguments
        self.hidden: Tensor | None = None
        self.loss: Tensor | None = None


def _causal_loss(hidden: Tensor, weight: Tensor, arguments: dict[str, Any], cube_dtype: torch.dtype | None) -> Tensor:
    ignore_index = arguments.get("ignore_index", -100)
    labels, items = arguments.get("shift_labels"), arguments.get("num_items_in_batch")
    if labels is None:
        labels = nn.functional.pad(arguments["labels"][..., 1:], (0, 1), value=ignore_index)
    dtype = type_for("linear_cross_entropy", hidden, cube_dtype)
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


def _head(head: nn.Linear, forward: Any, hidden: Tensor) -> Any:
    call = getattr(_running, "call", None)
    if call is None:
        return forward(hidden)
    if call.arguments is None:
        call.hidden = hidden
    else:
        call.loss = _causal_loss(hidden, head.weight, call.arguments, call.cube_dtype)
    return None


def _loss_from_head(logits: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    if logits is not None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        return ForCausalLMLoss(logits, *args, **kwargs)
    call = _running.call
    if call.arguments is None:
        names = ("labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels")
        call.arguments = by_name(names, args, kwargs)
        call.head(call.hidden)
        call.arguments = call.hidden = None
    return call.loss


def _projections(head: Any) -> list[Any]:
    """peft's `modules_to_save` keeps the head and a copy for each adapter, and calls one of them."""
    if hasattr(head, "modules_to_save") and hasattr(head, "original_module"):
        return [head.original_module, *head.modules_to_save.values()]
    return [head]


@dataclass(frozen=True)
class _FusedLoss:
    argument_names: tuple[str, ...]
    cube_dtype: torch.dtype | None
    only_in_training: bool
    # A subclass's forward may give the loss function other labels than it was given.
    has_known_forward: bool
    # Why the loss cannot be fused any more. Calls without labels go on.
    refusal: str | None

    def __call__(self, model: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments, call = by_name(self.argument_names, args, kwargs), None
        if arguments.get("labels") is not None and (model.training or not self.only_in_training):
            if self.refusal:
                raise ValueError(self.refusal)
            call = _Call(model.lm_head, arguments if self.has_known_forward else None, self.cube_dtype)
        outer, _running.call = getattr(_running, "call", None), call
        try:
            output = forward(*args, **kwargs)
        except (AttributeError, TypeError) as error:
            if call is None or self.has_known_forward or "NoneType" not in str(error):
                raise
            raise _needs_logits(model) from error
        finally:
            _running.call = outer
        if call is not None and call.hidden is not None:
            raise _needs_logits(model)
        return output


def _needs_logits(model: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"patch_transformers: the forward of {type(model).__name__} seems to use the logits itself, and "
        "linear_cross_entropy makes none; patch without it"
    )


def _obstacle(part: Part) -> str | None:
    from transformers.loss.loss_utils import ForCausalLMLoss

    model = part.module
    part.relies_on(vars(model), "_loss_function")
    # peft puts a further copy of the head here for each adapter.
    part.tables.append(getattr(model.lm_head, "modules_to_save", model.lm_head)._modules)
    for head in dict.fromkeys([model.lm_head, *_projections(model.lm_head)]):
        hooks = [head._forward_hooks, head._backward_pre_hooks, head._backward_hooks]
        part.tables += hooks
        if watches_calls(hooks):
            return "an lm_head with no hook on its logits and no tensor parallelism"
    for head in _projections(model.lm_head):
        part.relies_on(vars(head), "forward", "_old_forward")
        if type(head).forward is not nn.Linear.forward or their_forward(head) or head.bias is not None:
            return f"an lm_head that is a plain Linear with no bias, no adapter and no tensor parallelism, got {head}"
    if model.loss_function is not ForCausalLMLoss or part.owner_of(ForCausalLMLoss):
        return f"transformers' own loss_function, got {model.loss_function}"
    return None


@dataclass(frozen=True)
class CausalLM(Adapter):
    # As for its stack of layers.
    is_dense: bool = True

    def apply(self, part: Part) -> str | None:
        model, request = part.module, part.request
        if request.attention and self.is_dense:
            part.replace("create_masks_for_generate", keep_padding_mask)
        if not request.linear_cross_entropy:
            raise LeftAlone("its LM head and loss are fused with linear_cross_entropy=True")
        for head in _projections(model.lm_head):
            clear(head)
        obstacle = _obstacle(part)
        refusal = obstacle and f"patch_transformers: linear_cross_entropy needs {obstacle}"
        if refusal and part.is_first:
            raise ValueError(refusal)
        owner = part.owner_of(part.known.forward) or part.owner_of(their_forward(model))
        only_in_training = request.linear_cross_entropy == "train"
        is_known = type(model).forward is part.known.forward and not owner
        wrap_forward(model, _FusedLoss(part.argument_names, request.cube_dtype, only_in_training, is_known, refusal))
        if refusal:
            raise LeftAlone(f"calls with labels are refused, since linear_cross_entropy needs {obstacle}")
        for head in _projections(model.lm_head):
            wrap_forward(head, _head)
        part.replace("_loss_function", _loss_from_head)
        condition = f", where the forward from {owner} calls lm_head" if owner else ""
        return "linear_cross_entropy" + " in training" * only_in_training + condition
