"""A first call of every operator."""

from __future__ import annotations

import warnings

import torch

from .._bootstrap import runtime
from .dispatch import load_problem
from .operators import OPERATORS
from .samples import Samples, run_sample


def preload_kernels() -> bool:
    """Runs each operator once on the current device, so that no later call waits for set-up.

    A failure is a warning. Returns whether every operator ran its kernel.
    """
    failures = []
    for name, operator in OPERATORS.items():
        try:
            if problem := load_problem(name):
                raise problem
            assert runtime.manifest is not None and runtime.manifest.device is not None
            with torch.inference_mode(False), torch.enable_grad():
                run_sample(operator.function, operator.sample(Samples(runtime.manifest.device, torch.bfloat16)))
        except Exception as error:
            failures.append(f"{name}: {error}")
    if failures:
        warnings.warn("mindspeed_ops could not preload\n" + "\n".join(failures), RuntimeWarning, stacklevel=2)
    return not failures
