"""The test's side of sim/acl_runtime. Only processes that run under the rig import this."""

import contextlib
import ctypes

import torch
from torch.utils._pytree import tree_map_only

_runtime = ctypes.CDLL("libascendcl.so")
_runtime.HostAclCounter.restype = ctypes.c_int64
COUNTERS = ["init_calls", "device_to_host_copies", "host_waits", "tasks_on_0", "tasks_on_1"]
# The runtime has no built-in operators but copies. These are the ones that tests and autograd use.
BORROWED = ["add.Tensor", "add_.Tensor", "cat", "fill_.Scalar", "mul_.Scalar", "sum", "sum.dim_IntList", "zero_"]


def counters():
    return {name: _runtime.HostAclCounter(index) for index, name in enumerate(COUNTERS)}


@contextlib.contextmanager
def streams_held():
    """No device work starts inside. Anything that waits for the device there never returns."""
    _runtime.HostAclHoldStreams(1)
    try:
        yield
    finally:
        _runtime.HostAclHoldStreams(0)


def _through_the_cpu(operator):
    def run(*args, **kwargs):
        first = args[0] if torch.is_tensor(args[0]) else args[0][0]
        result = operator(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs)
        return first.copy_(result) if operator._schema.is_mutable else result.to(first.device)

    return run


def pytest_configure(config):
    config.borrowed = library = torch.library.Library("aten", "IMPL")
    for name in BORROWED:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(name, _through_the_cpu(operator), "PrivateUse1", allow_override=True)
