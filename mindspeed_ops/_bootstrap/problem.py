from __future__ import annotations

REBUILD = "Build mindspeed_ops again in this environment, with `bash build.sh`, and install that wheel."
REINSTALL = "Install the wheel again, with `pip install --force-reinstall --no-deps`."
SOURCE_CANN = (
    "Source CANN's set_env.sh before you start Python, "
    "for example `source /usr/local/Ascend/ascend-toolkit/set_env.sh`."
)
INSTALL_DRIVER = (
    "Run where the Ascend driver is installed, or mounted into the container, with its lib64/driver on LD_LIBRARY_PATH."
)


class Problem(Exception):
    """Something that keeps kernels from running, and what to do about it."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message, remedy)
        self.message = message
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.message}. {self.remedy}"
