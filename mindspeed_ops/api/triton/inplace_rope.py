from ...ops.rotary.rotary import inplace_rope

__all__ = ["inplace_rope"]
