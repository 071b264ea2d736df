"""The Python and the PyTorch that a native build is tied to."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from . import OLDEST_TORCH, BuildError
from .target import Target

PROBE = "import json, torch; print(json.dumps([torch.__version__, torch.__file__, torch._C._GLIBCXX_USE_CXX11_ABI]))"


@dataclass(frozen=True)
class Toolchain:
    torch_version: str
    torch_root: Path
    cxx11_abi: bool
    extension_suffix: str

    @classmethod
    def inspect(cls) -> Toolchain:
        # With torch_npu installed, a plain `import torch` would need CANN's libraries.
        environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        probe = subprocess.run([sys.executable, "-c", PROBE], env=environment, capture_output=True, text=True)
        if probe.returncode != 0:
            cause = probe.stderr.strip().rpartition("\n")[2]
            raise BuildError(f"the build needs torch in {sys.executable}; install it, or use build.sh ({cause})")
        version, module, cxx11_abi = json.loads(probe.stdout.splitlines()[-1])
        if Version(version).release < Version(OLDEST_TORCH).release:
            raise BuildError(f"the build needs torch {OLDEST_TORCH} or later, found {version}")
        return cls(version, Path(module).parent, cxx11_abi, sysconfig.get_config_var("EXT_SUFFIX"))

    @property
    def torch_minor(self) -> str:
        return "{}.{}".format(*Version(self.torch_version).release)

    def requirements(self, target: Target) -> list[str]:
        return [f"{name}=={self.torch_minor}.*" for name in (["torch", "torch_npu"] if target.is_chip else ["torch"])]

    def cmake_definitions(self) -> dict[str, str | Path]:
        config = (self.torch_root / "share/cmake/Torch/TorchConfig.cmake").read_text()
        standard = re.search(r"CXX_STANDARD (\d+)", config)
        headers = Path(sysconfig.get_paths()["include"])
        if not (headers / "Python.h").exists():
            raise BuildError(f"Python.h is not in {headers}; install Python's headers (python3-dev or python3-devel)")
        return {
            "TORCH_ROOT": self.torch_root,
            # conda keeps the real headers in its prefix, beside pybind11's and SLEEF's, and links to a few of them.
            "TORCH_INCLUDE_DIR": (self.torch_root / "include/ATen").resolve().parent,
            "TORCH_CXX11_ABI": str(int(self.cxx11_abi)),
            "TORCH_CXX_STANDARD": standard[1] if standard else "20",
            "PYTHON_EXECUTABLE": sys.executable,
            "PYTHON_INCLUDE_DIR": headers,
            "PYTHON_EXTENSION_SUFFIX": self.extension_suffix,
        }
