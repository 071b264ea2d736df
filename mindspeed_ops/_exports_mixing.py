"""The public names of the mixing operators."""

from .ops.decode_kda import fused_recurrent_kda
from .ops.gates import fused_kda_gate
from .ops.mhc import hc_split_sinkhorn, mhc_head, mhc_post, mhc_pre_sinkhorn

__all__ = ["fused_kda_gate", "fused_recurrent_kda", "hc_split_sinkhorn", "mhc_head", "mhc_post", "mhc_pre_sinkhorn"]
