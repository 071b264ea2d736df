"""Context parallelism: one packed row of tokens, cut into equal, consecutive parts over the ranks of a group."""

from .._core.context import CPContext
from ._attention import context_parallel_attention
from ._batch import shard_batch
from ._context import build_cp_context
from ._loss import reduce_loss

__all__ = ["CPContext", "build_cp_context", "context_parallel_attention", "reduce_loss", "shard_batch"]
