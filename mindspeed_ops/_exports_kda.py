"""The public names of the kda operators."""

from .ops.kda import chunk_kda

__all__ = ["chunk_kda"]
