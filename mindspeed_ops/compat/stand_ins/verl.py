"""verl's log-probabilities and entropy, under FSDP and under Megatron."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._core import checks as check
from ...ops.loss.cross_entropy import REDUCTIONS
from ...ops.loss.log_probs import fused_log_probs, linear_log_probs
from ..post_training import entropy_of, factors_of
from ._group import Group
from .npu import or_original

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def fused_linear_for_ppo(
    self: Any, hidden_states: Tensor, vocab_weights: Tensor, input_ids: Tensor, temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    # A token of our chunk takes under half the memory of one of verl's.
    log_probs, entropy = linear_log_probs(
        *factors_of(hidden_states, vocab_weights), input_ids, chunk_size=2 * self.chunk_size, temperature=temperature
    )
    return log_probs, entropy.to(hidden_states.dtype)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns flat `(log_probs, entropy)`. The reduction is of the first alone."""
    check.one_of("verl's linear_cross_entropy", "reduction", reduction := reduction.lower(), REDUCTIONS)
    rows, weight = factors_of(hidden.reshape(-1, hidden.shape[-1]), weight)
    if dist_process_group is not None and rows.requires_grad:
        # verl leaves each rank a part of this gradient, for the sequence-parallel gather to sum. Ours is whole.
        ranks = dist_process_group.size()
        rows.register_hook(lambda gradient: gradient / ranks)
    log_probs, entropy = linear_log_probs(
        rows, weight, labels.reshape(-1), process_group=dist_process_group, temperature=temperature
    )
    return log_probs if reduction == "none" else getattr(log_probs, reduction)(), entropy


def logprobs_from_logits(logits: Tensor, labels: Tensor, inplace_backward: bool = True) -> Tensor:
    """`inplace_backward` only allows the logits to be overwritten, and they never are."""
    return fused_log_probs(logits, labels)[0]


def entropy_from_logits(logits: Tensor) -> Tensor:
    return entropy_of(logits)


def _tensor_group() -> Any:
    return importlib.import_module("megatron.core.parallel_state").get_tensor_model_parallel_group()


def vocab_parallel_log_probs_from_logits(logits: Tensor, labels: Tensor) -> Tensor:
    return fused_log_probs(logits, labels, process_group=_tensor_group())[0]


def vocab_parallel_entropy(vocab_parallel_logits: Tensor) -> Tensor:
    return entropy_of(vocab_parallel_logits, _tensor_group())


# The functions that take a process group have no way back to verl's own, since the ranks must all go the same way.
GROUP = Group(
    amends={
        "verl.utils.experimental.torch_functional": {"FusedLinearForPPO.forward": or_original(fused_linear_for_ppo)},
        "verl.utils.kernel.linear_cross_entropy": {"linear_cross_entropy": lambda _: linear_cross_entropy},
        "verl.utils.torch_functional": {
            "logprobs_from_logits": or_original(logprobs_from_logits),
            "entropy_from_logits": or_original(entropy_from_logits),
        },
        "verl.utils.megatron.tensor_parallel": {
            "vocab_parallel_log_probs_from_logits": lambda _: vocab_parallel_log_probs_from_logits,
            "vocab_parallel_entropy": lambda _: vocab_parallel_entropy,
        },
    }
)
