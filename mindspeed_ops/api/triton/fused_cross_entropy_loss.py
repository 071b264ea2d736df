from ...ops.loss.cross_entropy import FusedCrossEntropyLossFunction

__all__ = ["FusedCrossEntropyLossFunction"]
