"""The test's side of sim/acl_runtime. Only processes that run under the rig import this."""

import contextlib
import ctypes

import torch

_runtime = ctypes.CDLL("libascendcl.so")
_runtime.HostAclCounter.restype = ctypes.c_int64
COUNTERS = ["init_calls", "device_to_host_copies", "host_waits", "tasks_on_0", "tasks_on_1"]
# The runtime has no built-in operators but copies. These are the ones that tests and autograd use.
BORROWED = ["add.Tensor", "add_.Tensor", "cat", "fill_.Scalar", "mul_.Scalar", "sum", "sum.dim_IntList", "zero_"]
# And these serve the binding, for odd head sizes and for pools with strided slots.
BORROWED += ["constant_pad_nd", "arange", "arange.start", "arange.start_step", "argmax", "ge.Scalar", "lt.Scalar"]
BORROWED += ["logical_and", "where.self", "index_select", "index_put_", "mul.Tensor", "mul.Scalar"]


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


@contextlib.contextmanager
def launches_refused():
    _runtime.HostAclRefuseLaunches(1)
    try:
        yield
    finally:
        _runtime.HostAclRefuseLaunches(0)


def pytest_configure(config):
    from cpu_alias import OVERRIDE, on_the_cpu

    config.borrowed = library = torch.library.Library("aten", "IMPL")
    for name in BORROWED:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(name, on_the_cpu(operator), "PrivateUse1", **OVERRIDE)
