"""The public names of the routing operators."""

__all__: list[str] = []
