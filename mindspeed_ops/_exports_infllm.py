"""The public names of the infllm operators."""

__all__: list[str] = []
