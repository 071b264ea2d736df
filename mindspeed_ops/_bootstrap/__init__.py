"""Finds the binaries, sets CANN's path variable, and loads the libraries and the extension, once for each process."""

from __future__ import annotations

import sys
import types
import warnings

from . import environment
from .loader import Runtime, load

__all__ = ["environment", "process", "runtime"]

# PyTorch cannot unregister an operator, so what was loaded must outlive a reload of this package.
process = sys.modules.setdefault("_mindspeed_ops_process", types.ModuleType("_mindspeed_ops_process")).__dict__
_runtimes: dict[str, Runtime] = process.setdefault("runtimes", {})

if __file__ not in _runtimes:
    _runtimes[__file__] = load()
    for _problem in _runtimes[__file__].problems:
        warnings.warn(f"mindspeed_ops: {_problem}", RuntimeWarning, stacklevel=2)

runtime = _runtimes[__file__]
