"""The public names of the routing operators."""

from .ops.permute import moe_permute, npu_moe_token_permute, npu_moe_token_unpermute
from .ops.topk import moe_biased_topk

__all__ = ["moe_biased_topk", "moe_permute", "npu_moe_token_permute", "npu_moe_token_unpermute"]
