"""Sets up the tests' stand-in for an NPU: the real torch_npu, on sim/acl_runtime, with our NPU binding.

Usage: python -m build_support.npu_rig, after a host build. Its last line is JSON: the variables that select the rig,
or why this machine cannot have one. Everything stays under build/, since a Python that finds torch_npu and no CANN
cannot import torch.
"""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path

from . import native, run_quietly
from .files import remove_tree
from .stage import stage
from .target import Target
from .toolchain import Toolchain

TESTED_VERSIONS = {"2.7": "2.7.1", "2.10": "2.10.0", "2.13": "2.13.0"}


def install_torch_npu(site: Path, version: str) -> None:
    if not any(site.glob(f"torch_npu-{version}.dist-info")):
        remove_tree(site)
        run_quietly(
            sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, f"torch_npu=={version}"
        )


def prepare() -> dict[str, object]:
    host, toolchain = Target("host"), Toolchain.inspect()
    if toolchain.torch_minor not in TESTED_VERSIONS:
        return {"unavailable": f"the host runtime serves torch_npu {', '.join(TESTED_VERSIONS)} only"}
    if (toolchain.torch_root / "lib/libtorch_cuda.so").exists():
        return {"unavailable": "torch_npu needs a CPU build of torch, and this is a CUDA build"}
    if any(Path(sys.base_prefix, "conda-meta").glob("pytorch-*")) and toolchain.torch_root.is_relative_to(
        sys.base_prefix
    ):
        return {"unavailable": "torch_npu's wheel crashes beside conda's torch, which has another pybind11"}
    folder = native.build_folder(host, toolchain)
    rig = folder / "npu_rig"
    install_torch_npu(rig / "site", TESTED_VERSIONS[toolchain.torch_minor])
    extra = {"TORCH_NPU_ROOT": rig / "site/torch_npu"}
    built = native.build_project(host, toolchain, extra, "install", "npu_extension", "acl_runtime")

    # The host's vendor package and sim/, under the NPU binding.
    remove_tree(installed := rig / "installed")
    shutil.copytree(folder / "installed", installed)
    shutil.copy(built / f"csrc/npu_extension/mindspeed_ops_C{toolchain.extension_suffix}", installed)
    stage(installed, rig / "package", Target("ascend910b"), toolchain)
    return {
        "PYTHONPATH": str(rig / "site"),
        "LD_LIBRARY_PATH": str(built / "acl_runtime"),
        "MINDSPEED_OPS_LIB_DIR": str(rig / "package"),
    }


if __name__ == "__main__":
    print(json.dumps(prepare()))
