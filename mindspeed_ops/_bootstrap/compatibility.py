"""What must hold before any of our libraries is loaded."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
from types import ModuleType

from .environment import export_line
from .manifest import EXTENSION, Manifest
from .problem import INSTALL_DRIVER, REBUILD, SOURCE_CANN, Problem

CANN_LIBRARIES = ("libhccl", "libascendcl", "libacl_", "libge_runner", "libgraph", "libnnopbase", "libopapi")
DRIVER_LIBRARIES = ("libascend_hal", "libdrvdsmi", "libdcmi")


def remedy_for(error: BaseException) -> str | None:
    """If a library of the driver's or of CANN's is what failed to load."""
    # One of CANN's that needs the driver's names both.
    if any(library in str(error) for library in DRIVER_LIBRARIES):
        return INSTALL_DRIVER
    return SOURCE_CANN if any(library in str(error) for library in CANN_LIBRARIES) else None


def import_explaining_cann(name: str) -> ModuleType:
    """Imports torch or torch_npu. Once torch_npu is installed, neither loads without CANN's libraries."""
    try:
        return importlib.import_module(name)
    except (ImportError, RuntimeError, OSError) as error:
        cause: BaseException | None = error
        while cause is not None and remedy_for(cause) is None:
            cause = cause.__cause__ or cause.__context__
        if cause is None:
            raise
        missing = "the Ascend driver's" if remedy_for(cause) == INSTALL_DRIVER else "CANN's"
        raise ImportError(
            f"mindspeed_ops: torch_npu is installed, but {missing} libraries cannot be loaded "
            f"({str(cause).splitlines()[0]}). {remedy_for(cause)}"
        ) from error


def minor(version: str) -> list[str]:
    return version.split(".")[:2]


def check_loadable(manifest: Manifest) -> None:
    if token := re.search(r"\$(?:(?:ORIGIN|LIB|PLATFORM)\b|\{(?:ORIGIN|LIB|PLATFORM)\})", str(manifest.root), re.ASCII):
        raise Problem(
            f"the dynamic loader would expand {token[0]} in {manifest.root}, and so cannot open a library there",
            f"Install mindspeed_ops under a path without {token[0]}.",
        )


def check_abi(manifest: Manifest, torch: ModuleType) -> None:
    if minor(manifest.torch_version or "") != minor(torch.__version__):
        raise Problem(
            f"the wheel was built for torch {manifest.torch_version}, and this is {torch.__version__}", REBUILD
        )
    if manifest.cxx11_abi != (running := torch._C._GLIBCXX_USE_CXX11_ABI):
        raise Problem(
            f"the wheel was built with _GLIBCXX_USE_CXX11_ABI={manifest.cxx11_abi:d}, and this torch with "
            f"_GLIBCXX_USE_CXX11_ABI={running:d}",
            REBUILD,
        )
    if EXTENSION not in (built := [library.path for library in manifest.libraries if library.is_extension]):
        raise Problem(f"the wheel has {' and '.join(built)}, and this Python needs {EXTENSION}", REBUILD)


def require_torch_npu(manifest: Manifest) -> None:
    if "torch_npu" not in sys.modules and importlib.util.find_spec("torch_npu") is None:
        wanted = ".".join(minor(manifest.torch_version or ""))
        raise Problem(
            f"the wheel was built for {manifest.target}, and torch_npu is not installed",
            f"Run `pip install 'torch_npu=={wanted}.*'`.",
        )
    import_explaining_cann("torch_npu")


def check_namespace(manifest: Manifest, torch: ModuleType) -> None:
    """Registering a name that is taken would fail, and while the extension loads that would abort the process."""
    schemas_of = torch._C._jit_get_schemas_for_operator
    if taken := [name for name in manifest.operators if schemas_of(f"mindspeed_ops::{name}")]:
        raise Problem(
            f"torch.ops.mindspeed_ops already has {', '.join(taken)}, from another copy of mindspeed_ops or another "
            f"package, so the copy in {manifest.root} was not loaded",
            "Keep one of them on sys.path.",
        )


def npu_started_early(manifest: Manifest) -> Problem | None:
    """CANN reads its path variable once, when it runs its first operator."""
    torch_npu = sys.modules.get("torch_npu")
    if torch_npu is None or not torch_npu.npu.is_initialized():
        return None
    return Problem(
        "the NPU was in use before mindspeed_ops was imported, so CANN may not find our kernels",
        f"Import mindspeed_ops earlier, or run this before you start Python: {export_line(manifest.vendor)}",
    )
