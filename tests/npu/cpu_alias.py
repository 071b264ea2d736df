"""Runs PyTorch's own operators for `npu` tensors on the CPU, since sim/acl_runtime has none but copies.

That runtime's device memory is host memory, so a CPU tensor can lie over it.
Usage: python -m cpu_alias SCRIPT [ARGUMENTS]
"""

import ctypes
import runpy
import sys
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import mindspeed_ops  # noqa: F401  It must come before the first use of the device.

OVERRIDE = {"allow_override": True} if torch.__version__ >= "2.8" else {}
# These allocate, copy or describe memory, which torch_npu can do on this runtime.
LEFT_ALONE = ("empty", "new_empty", "copy_", "_copy_from", "_to_copy", "set_", "resize_", "record_stream", "is_set_to")
LEFT_ALONE += ("_local_scalar_dense", "is_pinned", "_pin_memory", "_has_compatible_shallow_copy_type")


def _alias(tensor):
    storage = tensor.untyped_storage()
    if not tensor.is_npu or not storage.nbytes():
        return tensor.cpu()
    memory = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=torch.uint8)
    return torch.empty(0, dtype=tensor.dtype).set_(
        memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def on_the_cpu(function):
    def run(*args, **kwargs):
        torch.npu.synchronize()
        aliases = {id(value): _alias(value) for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)}
        originals = {id(aliases[id(value)]): value for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)}
        args, kwargs = tree_map_only(torch.Tensor, lambda value: aliases[id(value)], (args, kwargs))
        result = function(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

        def back(value):
            return originals[id(value)] if id(value) in originals else value.contiguous().npu()

        return tree_map_only(torch.Tensor, back, result)

    return run


def _registered(key):
    for name in torch._C._dispatch_get_registrations_for_dispatch_key(key):
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and hasattr(torch.ops.aten, packet) and not packet.startswith(LEFT_ALONE):
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def _count(x, *args):
    return torch.histc(x.float(), *args).to(x.dtype)


def _rotary(x, cos, sin, mode):
    assert mode == "interleave"
    return x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin


# What torch_npu's fused operators compute. A call has passed their real schemas by the time that it gets here.
FUSED = {
    "npu_rms_norm": lambda x, gamma, eps=1e-6: (torch.rms_norm(x, gamma.shape, gamma, eps), x.new_empty(0)),
    "npu_swiglu": lambda x: torch.nn.functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "npu_rotary_mul": _rotary,
    "npu_moe_gating_top_k_softmax": lambda x, finished, k: (*x.float().softmax(-1).topk(k), x.new_empty(0)),
    "npu_cross_entropy_loss": lambda x, labels: (
        torch.nn.functional.cross_entropy(x.float(), labels).to(x.dtype)[None],
        *[x.new_empty(0)] * 3,
    ),
}


def install():
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            for operator in _registered(key):
                if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd"):
                    library.impl(operator, _decomposed(operator), key, **OVERRIDE)
                elif key == "PrivateUse1" and not operator.is_view:
                    library.impl(operator, on_the_cpu(operator), key, **OVERRIDE)
        # An NPU counts integers too, and transformers relies on that.
        library.impl("histc", on_the_cpu(_count), "AutogradPrivateUse1", **OVERRIDE)
        fused = torch.library.Library("npu", "IMPL")
        for name, function in FUSED.items():
            fused.impl(name, function, "AutogradPrivateUse1", **OVERRIDE)
    return library, fused


def _decomposed(operator):
    return lambda *args, **kwargs: operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


if __name__ == "__main__":
    registrations = install()
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
