from ...ops.delta_rule import solve_tril

__all__ = ["solve_tril"]
