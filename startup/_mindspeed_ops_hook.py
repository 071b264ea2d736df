"""Imports mindspeed_ops, which then obeys the launcher's variables, just before a process first needs it.

mindspeed_ops.pth runs this in every Python that has those variables, so it imports nothing that takes time.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The top-level packages in which something is patched or provided.
AWAITED = frozenset(
    {
        "cann_ops_transformer",
        "causal_conv1d",
        "fla",
        "mindspeed",
        "mindspeed_llm",
        "mindspeed_mm",
        "transformers",
        "triton_ascend_kernels",
        "trl",
        "verl",
    }
)
# Each of these imports the other, and we import both. So we come after them, and only for stand-ins in torch_npu.
TORCH = ("torch", "torch_npu")


def _import_the_package() -> None:
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in TORCH)
    if not any(getattr(spec, "_initializing", False) for spec in specs):
        __import__("mindspeed_ops")


class _ThenImport:
    """Stands in for a module's loader until that module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        module.__spec__._initializing = False
        if "torch_npu" in sys.modules and "mindspeed_ops" not in sys.modules:
            _import_the_package()


class _Finder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        is_torch = name in TORCH and "torch_npu" in os.environ.get("MINDSPEED_OPS_PROVIDE", "")
        if not (is_torch or name in AWAITED) or "mindspeed_ops" in sys.modules:
            return None
        if not is_torch:
            _import_the_package()
        # The stand-ins' finders are in front now, where this import would not look again.
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if is_torch and spec is not None and spec.loader is not None:
            spec.loader = _ThenImport(spec.loader)  # type: ignore[assignment]
        return spec


sys.meta_path.insert(0, _Finder())
