"""The public names of the attention operators."""

__all__: list[str] = []
