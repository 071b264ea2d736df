"""The LM head and its loss as one operator.

The model's own forward still runs, and adds the auxiliary loss. Given labels, its head computes the loss in place of
the logits, and its loss function passes that on. The work is in the head because a sharded or offloaded weight is
only whole there.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.tensors import CUBE_TYPES
from ...ops.loss.cross_entropy import fused_cross_entropy
from ...ops.loss.lm_head import linear_cross_entropy
from ._adapter import Adapter, LeftAlone, Part
from ._choice import type_for, type_on_cube
from ._context_parallel import cannot_cut, reduce_losses
from ._foreign import watches_calls
from ._rebinding import by_name, plain_forward
from ._self_attention import keep_padding_mask
from ._swap import clear, their_forward, wrap_forward

_running = threading.local()
# Gives the keywords of `linear_cross_entropy` for what a model's forward does to its logits.
LogitOptions = Callable[[Any], dict[str, float]]


def plain_logits(model: Any) -> dict[str, float]:
    return {}


def granite_logits(model: Any) -> dict[str, float]:
    return {"logit_scale": 1 / model.config.logits_scaling}


def cohere_logits(model: Any) -> dict[str, float]:
    return {"logit_scale": model.logit_scale}


def gemma_logits(model: Any) -> dict[str, float]:
    cap = model.config.final_logit_softcapping
    return {} if cap is None else {"softcap": cap}


class _Call:
    """What a forward carries from the model to its head, and from there to its loss function."""

    def __init__(
        self,
        head: nn.Module,
        arguments: dict[str, Any] | None,
        cube_dtype: torch.dtype | None,
        options: dict[str, float],
    ) -> None:
        self.head, self.cube_dtype, self.options = head, cube_dtype, options
        # The loss function's, if they are known before it is called.
        self.arguments = arguments
        self.hidden: Tensor | None = None
        self.loss: Tensor | None = None


LOSS_ARGUMENTS = ("labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels")


@contextmanager
def logits_unseen(model: nn.Module) -> Iterator[None]:
    """The caller of this model reads only its loss, so an automatic patch need not make the logits."""
    outer, _running.unseen = getattr(_running, "unseen", None), id(model)
    try:
        yield
    finally:
        _running.unseen = outer


def _causal_loss(operator: Any, x: Tensor, arguments: dict[str, Any], *weight: Tensor) -> Any:
    """x holds the logits, or the hidden states that `weight` projects."""
    ignore_index = arguments.get("ignore_index", -100)
    labels, items = arguments.get("shift_labels"), arguments.get("num_items_in_batch")
    if labels is None:
        labels = nn.functional.pad(arguments["labels"][..., 1:], (0, 1), value=ignore_index)
    reduction = "mean" if items is None else "sum"
    loss = operator(x.flatten(0, -2), *weight, labels.flatten().to(x.device), ignore_index, reduction)
    if items is None:
        return loss
    return loss / (items.to(loss.device) if isinstance(items, Tensor) else items)


def _head(is_automatic: bool, head: nn.Linear, forward: Any, hidden: Tensor) -> Any:
    call = getattr(_running, "call", None)
    if call is None or (is_automatic and type_on_cube(hidden, None) not in CUBE_TYPES):
        return forward(hidden)
    if call.arguments is None:
        call.hidden = hidden
        return None
    dtype = type_for("linear_cross_entropy", hidden, call.cube_dtype)
    # The operator rounds a float32 weight itself, and keeps its gradient in float32.
    weight = head.weight if head.weight.dtype == torch.float32 else head.weight.to(dtype)
    operator = functools.partial(linear_cross_entropy, **call.options)
    call.loss = _causal_loss(operator, hidden.to(dtype), call.arguments, weight)
    # A forward that scales or caps its logits needs something to work on.
    return hidden.new_empty(0) if call.options else None


def _is_no_logits(value: object) -> bool:
    return value is None or (isinstance(value, Tensor) and value.shape == (0,))


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(value for value in output if not _is_no_logits(value))
    return type(output)(**{name: value for name, value in output.items() if not _is_no_logits(value)})


def _loss_from_head(logits: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    if not _is_no_logits(logits):
        from transformers.loss.loss_utils import ForCausalLMLoss

        return ForCausalLMLoss(logits, *args, **kwargs)
    call = _running.call
    if call.arguments is None:
        call.arguments = by_name(LOSS_ARGUMENTS, args, kwargs)
        call.head(call.hidden)
        call.arguments = call.hidden = None
    return call.loss


def _fused_loss(logits: Tensor | None, *args: Any, **kwargs: Any) -> Any:
    if logits is None or _is_no_logits(logits):
        return _running.call.loss
    return _causal_loss(fused_cross_entropy, logits, by_name(LOSS_ARGUMENTS, args, kwargs))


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
    only_if_unseen: bool
    # A subclass's forward may give the loss function other labels than it was given.
    has_known_forward: bool
    # Why the loss cannot be fused any more. Calls without labels go on.
    refusal: str | None
    logit_options: LogitOptions

    def __call__(self, model: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments, call = by_name(self.argument_names, args, kwargs), None
        is_wanted = getattr(_running, "unseen", None) == id(model) if self.only_if_unseen else True
        if arguments.get("labels") is not None and is_wanted and (model.training or not self.only_in_training):
            if self.refusal:
                raise ValueError(self.refusal)
            known = arguments if self.has_known_forward else None
            call = _Call(model.lm_head, known, self.cube_dtype, self.logit_options(model))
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
        return _without_logits(output) if call is not None and call.options else output


def _needs_logits(model: nn.Module) -> RuntimeError:
    return RuntimeError(
        f"patch_transformers: the forward of {type(model).__name__} seems to use the logits itself, and "
        "linear_cross_entropy makes none; patch without it"
    )


def _foreign_loss(part: Part) -> str | None:
    from transformers.loss import loss_utils

    model = part.module
    if "loss_function" not in plain_forward(part.known).__code__.co_names:
        return "a forward that calls loss_function, which this version of transformers does not have"
    part.relies_on(vars(model), "_loss_function")
    part.relies_on(loss_utils.LOSS_MAPPING, *loss_utils.LOSS_MAPPING)
    part.relies_on(vars(loss_utils), "fixed_cross_entropy")
    if owner := part.owner_of(loss_utils.fixed_cross_entropy):
        return f"transformers' own loss_function, and {owner} has replaced its fixed_cross_entropy"
    if model.loss_function is not loss_utils.ForCausalLMLoss or part.owner_of(loss_utils.ForCausalLMLoss):
        return f"transformers' own loss_function, got {model.loss_function}"
    return None


def _describe(head: nn.Module) -> str:
    """An adapter's own description fills many lines."""
    kind = type(head)
    return str(head) if kind is nn.Linear else f"{kind.__module__}.{kind.__name__}"


def _foreign_head(part: Part, logit_options: LogitOptions, is_known: bool) -> str | None:
    model = part.module
    if logit_options(model) and not is_known:
        return "the model's own forward, since it scales or caps the logits"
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
            plain = "a plain Linear with no bias, no adapter and no tensor parallelism"
            return f"an lm_head that is {plain}, got {_describe(head)}"
    return None


def _fuse(part: Part, logit_options: LogitOptions, is_known: bool, refusal: str | None = None) -> None:
    model, request = part.module, part.request
    when = request.linear_cross_entropy == "train", request.is_automatic
    wrap_forward(model, _FusedLoss(part.argument_names, request.cube_dtype, *when, is_known, refusal, logit_options))
    for head in [] if refusal else _projections(model.lm_head):
        wrap_forward(head, functools.partial(_head, request.is_automatic))


def _fuse_unasked(part: Part, logit_options: LogitOptions, is_known: bool) -> str:
    """A trainer that passes labels may still read the logits."""
    if needs := _foreign_loss(part):
        raise LeftAlone(f"fused_cross_entropy needs {needs}")
    part.replace("_loss_function", _fused_loss)
    if needs := _foreign_head(part, logit_options, is_known) if is_known else "the model's own forward":
        return f"fused_cross_entropy (linear_cross_entropy needs {needs})"
    _fuse(part, logit_options, is_known)
    return "fused_cross_entropy, or linear_cross_entropy where Trainer reads no logits"


def _over_ranks(part: Part, logit_options: LogitOptions, group_name: str) -> str:
    fuses = part.request.linear_cross_entropy
    for head in _projections(part.module.lm_head) if fuses else ():
        clear(head)
    if obstacle := _foreign_loss(part) or (fuses and _foreign_head(part, logit_options, is_known=True)):
        raise cannot_cut(part.module, f"its loss needs {obstacle}")
    if fuses:
        _fuse(part, logit_options, is_known=True)
    reduce_losses(part, group_name, _loss_from_head)
    return "reduce_loss" + ", linear_cross_entropy" * bool(fuses) + " in training" * (fuses == "train")


@dataclass(frozen=True)
class CausalLM(Adapter):
    # As for its stack of layers.
    is_dense: bool = True
    logit_options: LogitOptions = plain_logits

    def apply(self, part: Part) -> str | None:
        model, request = part.module, part.request
        if request.attention and self.is_dense:
            part.replace("create_masks_for_generate", keep_padding_mask)
        if request.context_parallel is not None:
            return _over_ranks(part, self.logit_options, request.context_parallel)
        if not request.linear_cross_entropy:
            asked = "its LM head and loss are fused with linear_cross_entropy=True"
            raise LeftAlone("its loss was to be left" if request.is_automatic else asked)
        for head in _projections(model.lm_head):
            clear(head)
        owner = part.owner_of(part.known.forward) or part.owner_of(their_forward(model))
        is_known = type(model).forward is part.known.forward and not owner
        if request.is_automatic:
            return _fuse_unasked(part, self.logit_options, is_known)
        obstacle = _foreign_head(part, self.logit_options, is_known) or _foreign_loss(part)
        refusal = obstacle and f"patch_transformers: linear_cross_entropy needs {obstacle}"
        if refusal and part.is_first:
            raise ValueError(refusal)
        _fuse(part, self.logit_options, is_known, refusal)
        if refusal:
            raise LeftAlone(f"calls with labels are refused, since linear_cross_entropy needs {obstacle}")
        part.replace("_loss_function", _loss_from_head)
        condition = f", where the forward from {owner} calls lm_head" if owner else ""
        return "linear_cross_entropy" + " in training" * (request.linear_cross_entropy == "train") + condition
