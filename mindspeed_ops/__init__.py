"""Fused operators for training large models on Huawei Ascend NPUs."""

# _bootstrap loads the libraries, and must come before anything that imports torch.
from . import _bootstrap, sim
from ._status import preload_kernels, status
from .integrations.transformers import patch_transformers
from .ops.convolution import causal_conv1d
from .ops.norms import l2norm, l2norm_bwd, l2norm_fwd, npu_add_rms_norm_bias, rms_norm, rms_norm_gated
from .utils import (
    autocast_custom_bwd,
    autocast_custom_fwd,
    get_aicore_num,
    get_available_device,
    get_vector_num,
    input_guard,
    is_arch35,
    prepare_chunk_indices,
)

__version__ = _bootstrap.runtime.manifest.version if _bootstrap.runtime.manifest else "unknown"
__all__ = [
    "autocast_custom_bwd",
    "autocast_custom_fwd",
    "causal_conv1d",
    "get_aicore_num",
    "get_available_device",
    "get_vector_num",
    "input_guard",
    "is_arch35",
    "l2norm",
    "l2norm_bwd",
    "l2norm_fwd",
    "npu_add_rms_norm_bias",
    "patch_transformers",
    "preload_kernels",
    "prepare_chunk_indices",
    "rms_norm",
    "rms_norm_gated",
    "sim",
    "status",
]

import importlib as _importlib
import pkgutil as _pkgutil

from . import ops as _ops

for _found in _pkgutil.iter_modules(_ops.__path__):
    _module = _importlib.import_module(f".ops.{_found.name}", __name__)
    globals().update({name: getattr(_module, name) for name in getattr(_module, "__all__", [])})

if _bootstrap.environment.flag("MINDSPEED_OPS_PRELOAD"):
    preload_kernels()
