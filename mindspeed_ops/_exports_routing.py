"""The public names of the routing operators, and of Kimi-K3's two small ones."""

from .ops.attn_res import attn_res
from .ops.gmm import npu_gmm, npu_gmm_v2, npu_groupmatmul_add_fp32
from .ops.permute import moe_permute, npu_moe_token_permute, npu_moe_token_unpermute
from .ops.situ import situ_glu
from .ops.topk import moe_biased_topk

__all__ = [
    "attn_res",
    "moe_biased_topk",
    "moe_permute",
    "npu_gmm",
    "npu_gmm_v2",
    "npu_groupmatmul_add_fp32",
    "npu_moe_token_permute",
    "npu_moe_token_unpermute",
    "situ_glu",
]
