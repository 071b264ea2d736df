from ...ops.linear_attention.delta_rule import solve_tril

__all__ = ["solve_tril"]
