"""A model whose batches are cut over the ranks of a group. Every rank is given the whole batch, and keeps its part.

The context travels in place of a packed batch's offsets, as `cu_seq_lens_q` and in the masks. So it reaches every layer
that mixes tokens, also when a checkpointed backward runs that layer again after another batch's forward.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..._core.collectives import never_compiled
from ..._core.context import CPContext
from ...distributed import reduce_loss, shard_batch
from ...distributed._loss import sum_over_ranks
from ._adapter import LeftAlone, Part, agree, numbers, trial
from ._rebinding import by_name, globals_called_by
from ._swap import replace_forward, swap_of, wrap_forward

BALANCE = "load_balancing_loss_func"
# The batch of the running call, for its losses. No checkpoint runs those again.
_running = threading.local()


def cannot_cut(module: nn.Module, reason: object) -> ValueError:
    return ValueError(f"patch_transformers: context_parallel cannot serve this {type(module).__name__}: {reason}")


def require_fixed_rotary(stack: nn.Module) -> None:
    for module in stack.modules():
        kinds = str(getattr(module, "rope_type", ""))
        if "dynamic" in kinds or "longrope" in kinds:
            raise cannot_cut(stack, f"its rotary embedding ({kinds}) depends on the last position, which one rank has")


@never_compiled
def own_part(call: dict[str, Any], group_name: str) -> dict[str, Any]:
    """This rank's keywords. A model within another gets them cut already."""
    if isinstance(call.get("cu_seq_lens_q"), CPContext):
        return call
    group = distributed.distributed_c10d._resolve_process_group(group_name)  # type: ignore[attr-defined, arg-type]
    own, context = shard_batch(call, group)
    return own | {"cu_seq_lens_q": context, "cu_seq_lens_k": context, "use_cache": False}


def _enter(group_name: str, names: tuple[str, ...], _: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return forward(**own_part(by_name(names, args, kwargs), group_name))


def cut_calls(part: Part, group_name: str) -> None:
    wrap_forward(part.module, functools.partial(_enter, group_name, part.argument_names))


@dataclass(frozen=True)
class _Batch:
    context: CPContext
    # Of the whole batch, without the padding.
    tokens: int
    items: Tensor | int | None
    # This rank's, shifted.
    labels: Any
    ignore_index: int


@dataclass(frozen=True)
class _WithLosses:
    """Around a model with an LM head, and around the wrapper that fuses its loss, if it has one."""

    group_name: str
    argument_names: tuple[str, ...]
    inner: Callable[..., Any] | None

    def __call__(self, model: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = by_name(self.argument_names, args, kwargs)
        own = own_part(call, self.group_name)
        labels, items = own.get("shift_labels"), call.get("num_items_in_batch")
        batch = _Batch(own["cu_seq_lens_q"], call["input_ids"].numel(), items, labels, own.get("ignore_index", -100))
        if call.get("labels") is not None:
            # Divided by one item, the local loss is a sum.
            own |= {"labels": labels, "num_items_in_batch": 1}
        outer, _running.batch = getattr(_running, "batch", None), batch
        try:
            return forward(**own) if self.inner is None else self.inner(model, forward, **own)
        finally:
            _running.batch = outer


def _whole_loss(local_loss: Callable[..., Tensor], logits: Tensor | None, *_: Any, **__: Any) -> Tensor:
    """Some models do not pass their keywords on to the loss, which would then shift the labels again."""
    batch: _Batch = _running.batch
    classes = None if logits is None else logits.shape[-1]
    total = local_loss(logits, batch.labels, classes, 1, batch.ignore_index, batch.labels)
    if batch.items is None:
        return reduce_loss(total, (batch.labels != batch.ignore_index).sum(), batch.context)
    return reduce_loss(total, batch.items / batch.context.group.size(), batch.context)


def _usage(router_logits: tuple[Tensor, ...], tokens: int, top_k: int) -> Tensor:
    """`[2, experts]`: how often the first tokens choose each expert, and the sum of its probabilities."""
    device, layers = router_logits[0].device, []
    for logits in router_logits:
        probabilities = logits[:tokens].to(device).softmax(-1)
        chosen = probabilities.detach().topk(top_k).indices.flatten()
        sums = probabilities.sum(0, dtype=torch.float32)
        layers.append(torch.stack([torch.zeros_like(sums).index_add(0, chosen, sums.new_ones(len(chosen))), sums]))
    return torch.stack(layers).sum(0)


def _balance(usage: Tensor, rows: int) -> Tensor:
    shares, probabilities = (usage / rows).unbind()
    return (shares.detach() * probabilities).sum() * len(shares)


def _whole_balance(router_logits: Any, num_experts: int, top_k: int = 2, attention_mask: None = None) -> Tensor | int:
    """The routers' auxiliary loss is a product of two means over all tokens, and so no mean of the ranks' own."""
    if not isinstance(router_logits, tuple):
        return 0
    batch: _Batch = _running.batch
    real = max(batch.tokens - batch.context.group.rank() * batch.context.num_tokens, 0)
    usage = sum_over_ranks(_usage(router_logits, real, top_k), batch.context)
    return _balance(usage, batch.tokens * len(router_logits))


def _balance_over_ranks(part: Part, theirs: Any) -> None:
    with trial():
        logits = numbers(2, 7, 5).unbind()
        if not agree(theirs(logits, 5, 2, None), _balance(_usage(logits, 7, 2), 14)):
            raise LeftAlone(f"its {BALANCE} differs from the one that we know")
    replace_forward(part.module, part.rebound({BALANCE: _whole_balance}))


def reduce_losses(part: Part, group_name: str, local_loss: Callable[..., Tensor]) -> None:
    """For a model with an LM head. `local_loss` has the arguments of transformers' loss for causal models."""
    try:
        # Another forward might compute across tokens, or with the labels.
        part.require_known_forward(may_be_wrapped=True)
        if theirs := globals_called_by(part.known).get(BALANCE):
            _balance_over_ranks(part, theirs)
    except LeftAlone as reason:
        raise cannot_cut(part.module, reason) from reason
    wrap_forward(part.module, _WithLosses(group_name, part.argument_names, swap_of(part.module).wrapper))
    part.replace("_loss_function", functools.partial(_whole_loss, local_loss))
