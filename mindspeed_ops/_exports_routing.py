"""The public names of the routing operators."""

from .ops.permute import moe_permute, npu_moe_token_permute, npu_moe_token_unpermute

__all__ = ["moe_permute", "npu_moe_token_permute", "npu_moe_token_unpermute"]
