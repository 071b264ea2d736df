from ...ops.cross_entropy import FusedCrossEntropyLossFunction

__all__ = ["FusedCrossEntropyLossFunction"]
