from ...ops.linear_attention.delta_rule import chunk_gated_delta_rule

__all__ = ["chunk_gated_delta_rule"]
