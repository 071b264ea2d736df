"""The public names of the kda operators."""

__all__: list[str] = []
