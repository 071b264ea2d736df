from ...ops.linear_attention.delta_rule import chunk_scaled_dot_kkt_fwd

__all__ = ["chunk_scaled_dot_kkt_fwd"]
