from __future__ import annotations

REBUILD = "Build mindspeed_ops again in this environment, with `bash build.sh`, and install that wheel."
REINSTALL = "Install the wheel again, with `pip install --force-reinstall --no-deps`."


class Problem(Exception):
    """Something that keeps kernels from running, and what to do about it."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message}. {self.remedy}"
