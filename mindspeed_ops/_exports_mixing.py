"""The public names of the mixing operators."""

from .ops.decode_kda import fused_recurrent_kda
from .ops.gates import fused_kda_gate

__all__ = ["fused_kda_gate", "fused_recurrent_kda"]
