"""The public names of the mixing operators."""

__all__: list[str] = []
