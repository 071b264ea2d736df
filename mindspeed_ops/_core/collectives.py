"""The four collectives that both HCCL and gloo have, and a check that the ranks of a group agree."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, distributed
from torch._compile import _disable_dynamo
from torch.utils._python_dispatch import _disable_current_modes

from .device import get_available_device

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Function = TypeVar("Function", bound=Callable[..., Any])
# The ranks compare texts of this length. It holds a line for each argument of any operator.
MESSAGE_BYTES = 2048
SHOWN_VALUES = 8


def never_compiled(function: Function) -> Function:
    """A compiler would drop a collective whose result this rank does not use, and the other ranks would hang."""
    disabled = _disable_dynamo(function)

    def run(*args: Any, **kwargs: Any) -> Any:
        # Calling `disabled` imports all of Dynamo, which a process that compiles nothing can do without.
        return (disabled if "torch._dynamo" in sys.modules else function)(*args, **kwargs)

    # Dynamo limits how often it compiles one code object, which all these functions would share.
    run.__code__ = run.__code__.replace()
    return cast(Function, functools.update_wrapper(run, function))


def require_group(op: str, name: str, group: object) -> None:
    if not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
        raise TypeError(f"{op}: {name} must be a ProcessGroup that this rank is in, got {type(group).__name__}")


def wait(pending: Tensor) -> Tensor:
    """On an NPU it is the stream that waits, and the host goes on."""
    return torch.ops._c10d_functional.wait_tensor(pending)  # type: ignore[no-any-return]


def start_all_gather(own: Tensor, group: ProcessGroup) -> Tensor:
    """Stacks the ranks' tensors. The result may be read only through `wait`."""
    gather = torch.ops._c10d_functional.all_gather_into_tensor
    return gather(own.contiguous()[None], group.size(), group.group_name)  # type: ignore[no-any-return]


def all_gather(own: Tensor, group: ProcessGroup) -> Tensor:
    return wait(start_all_gather(own, group))


def reduce_scatter(stacked: Tensor, group: ProcessGroup) -> Tensor:
    """Rank r gets the sum of every rank's `stacked[r]`."""
    scatter = torch.ops._c10d_functional.reduce_scatter_tensor
    return wait(scatter(stacked.contiguous(), "sum", group.size(), group.group_name))[0]


def all_reduce(own: Tensor, group: ProcessGroup) -> Tensor:
    return wait(torch.ops._c10d_functional.all_reduce(own.contiguous(), "sum", group.group_name))


def all_to_all(stacked: Tensor, group: ProcessGroup) -> Tensor:
    """Rank r gets every rank's `stacked[r]`, stacked."""
    rows = [1] * group.size()
    return wait(torch.ops._c10d_functional.all_to_all_single(stacked.contiguous(), rows, rows, group.group_name))


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def describe(value: Any) -> str:
    """An argument as the ranks compare it. Of a tensor that is only its type and shape, so nothing waits."""
    if isinstance(value, Tensor):
        tracked = " with a gradient" * (value.requires_grad and torch.is_grad_enabled())
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}{tracked}"
    if isinstance(value, (tuple, list)):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return repr(float(value)).removesuffix(".0")
    return repr(value) if value is None or isinstance(value, (bool, str)) else f"a {type(value).__name__}"


def describe_contents(value: Any) -> str:
    """Also tells tensors of different values apart, for which it waits for the device."""
    if not isinstance(value, Tensor) or value.numel() == 0:
        return describe(value)
    host = value.detach().cpu().contiguous()
    if host.numel() <= SHOWN_VALUES:
        return str(host.tolist())
    return f"{describe(value)} with the digest {_digest(ctypes.string_at(host.data_ptr(), host.nbytes))}"


def require_agreement(op: str, facts: Mapping[str, str], group: ProcessGroup) -> None:
    """Raises on every rank, or on none. It is one collective of a fixed size, so the group stays usable."""
    if group.size() == 1:
        return
    text = "\n".join(f"{name} is {fact}" for name, fact in {"the call": op, **facts}.items()).encode()
    ending = f"\nthe digest of the others is {_digest(text)}".encode()
    message = bytearray((text[: MESSAGE_BYTES - len(ending)] + ending).ljust(MESSAGE_BYTES, b"\0"))
    device = "cpu" if torch.device("cpu") in group._device_types else get_available_device()
    # Selective checkpointing replays a region's operators in order, and this one runs only the first time.
    with _disable_current_modes():
        gathered = all_gather(torch.frombuffer(message, dtype=torch.int32).to(device), group).cpu()
    texts = [ctypes.string_at(row.data_ptr(), MESSAGE_BYTES) for row in gathered]
    first, *others = (each.rstrip(b"\0").decode(errors="replace").splitlines() for each in texts)
    for rank, lines in enumerate(others, 1):
        for ours, theirs in zip(first, lines, strict=False):
            if ours != theirs:
                raise ValueError(f"{op}: the ranks must agree, but on rank 0 {ours}, and on rank {rank} {theirs}")
