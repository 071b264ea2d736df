"""Builds the operators of tests/sim/op_host, and calls them through their aclnn entry points."""

import ctypes
import functools

import torch
from processes import ROOT, python

BUILD = """
from build_support import native, target, toolchain
host, tools = target.Target("host"), toolchain.Toolchain.inspect()
print(native.build_project(host, tools, {"BUILD_TEST_KERNELS": "1"}, "test_kernels"))
"""
ACL_TYPES = {torch.float32: 0, torch.float16: 1}


@functools.cache
def folder():
    return python(BUILD, cwd=ROOT).stdout.splitlines()[-1]


def load():
    library = ctypes.CDLL(f"{folder()}/libtest_kernels.so")
    library.aclCreateTensor.restype = ctypes.c_void_p
    library.aclGetRecentErrMsg.restype = ctypes.c_char_p

    def convert(value):
        if not torch.is_tensor(value):
            return ctypes.c_bool(value) if isinstance(value, bool) else ctypes.c_int64(value)
        sizes, strides = ((ctypes.c_int64 * value.dim())(*numbers) for numbers in (value.shape, value.stride()))
        dims, data = ctypes.c_uint64(value.dim()), ctypes.c_void_p(value.data_ptr())
        dtype, offset = ACL_TYPES[value.dtype], ctypes.c_int64(0)
        return ctypes.c_void_p(library.aclCreateTensor(sizes, dims, dtype, strides, offset, 2, sizes, dims, data))

    def check(status):
        if status != 0:
            raise RuntimeError(library.aclGetRecentErrMsg().decode())

    def call(name, *arguments):
        size, executor = ctypes.c_uint64(), ctypes.c_void_p()
        check(
            library[f"aclnn{name}GetWorkspaceSize"](
                *map(convert, arguments), ctypes.byref(size), ctypes.byref(executor)
            )
        )
        workspace = torch.empty(size.value, dtype=torch.uint8)
        check(library[f"aclnn{name}"](ctypes.c_void_p(workspace.data_ptr()), size, executor, None))

    return call
