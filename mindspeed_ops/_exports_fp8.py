"""The public names of the fp8 operators."""

__all__: list[str] = []
