"""DTensors. A kernel whose table names its `rows` runs on each rank's shard of those, with no communication."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._bootstrap import runtime
from .kernels import overload_of
from .layouts import FREE, Layout
from .tensors import TABLES
from .torch_ops import is_new

Strategy = tuple[list[Any], list[Any]]
_registered = False


def register_once_loaded() -> None:
    """Importing DTensor takes a second, so that is left to the programs that use it."""
    global _registered
    if _registered or "torch.distributed.tensor" not in sys.modules or runtime.extension is None:
        return
    _registered = True
    if not is_new("sharding"):
        return
    from torch.distributed.tensor.experimental import register_sharding

    register_sharding(torch.ops.mindspeed_ops.dependence.default)(_as_it_lies)
    for name, table in TABLES.items():
        if table.rows is not None and name in runtime.operators:
            register_sharding(overload_of(name))(functools.partial(_strategies, name))


def _as_it_lies(tensor: Any, earlier: Any = None) -> list[Strategy]:
    """For the kernel that only ties an empty result to its inputs."""
    from torch.distributed.tensor import Replicate

    return [([Replicate()], [placement, earlier and Replicate()]) for placement in set(tensor.placements)]


def _dim_of(layout: Layout, rank: int, size: str, index: int) -> int | None:
    """Where a tensor has a named size, or entry `index` of those that "..." stands for."""
    if size == FREE:
        return len(layout.head) + index if layout.is_free else None
    places = [*enumerate(layout.head), *enumerate(layout.tail, rank - len(layout.tail))]
    return next((dim for dim, formula in places if formula.text == size), None)


def _strategies(name: str, *arguments: Any) -> list[Strategy]:
    """The results' and the arguments' placements on one dimension of a mesh, for each way to run the kernel."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    kernel, table = overload_of(name), TABLES[name]
    names = [parameter.name for parameter in kernel._schema.arguments]
    specs = {i: spec for i, spec in enumerate(arguments) if hasattr(spec, "placements")}
    layouts = {i: table.rules[names[i]].layout for i in specs}

    def result_shapes(grown: dict[int, int | None]) -> list[torch.Size]:
        given = list(arguments)
        for i, spec in specs.items():
            shape = [size + (dim == grown.get(i)) for dim, size in enumerate(spec.shape)]
            given[i] = torch.empty(shape, dtype=spec.tensor_meta.dtype, device="meta")
        results = kernel(*given)
        return [result.shape for result in (results if isinstance(results, tuple) else [results])]

    def placement(shape: torch.Size, grown: torch.Size) -> Any:
        # A result that does not grow with the rows is a sum over them, or else was not asked for.
        dim = next((dim for dim, size in enumerate(shape) if size != grown[dim]), None)
        return Shard(dim) if dim is not None else Partial() if shape.numel() else Replicate()

    def of_arguments(dims: dict[int, int | None]) -> list[Any]:
        chosen = {i: Replicate() if (dim := dims.get(i)) is None else Shard(dim) for i in specs}
        return [chosen.get(i) for i in range(len(arguments))]

    shapes = result_shapes({})
    strategies = [([Replicate() for _ in shapes], of_arguments({}))]
    free = max(len(spec.shape) - len(layouts[i].head + layouts[i].tail) for i, spec in specs.items())
    for size in table.rows or ():
        for index in range(free if size == FREE else 1):
            dims = {i: _dim_of(layouts[i], len(spec.shape), size, index) for i, spec in specs.items()}
            strategies.append((list(map(placement, shapes, result_shapes(dims))), of_arguments(dims)))
    return strategies


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def change_shards(function: Callable[..., Tensor], x: Any, *tables: Any) -> Tensor:
    """Runs a function that changes the rows of x in place, given tables that have the first dimensions of x.

    DTensor itself may hand a kernel a redistributed copy of x, and so lose the change.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate

    rows: list[Any] = [p if p.is_shard() and p.dim < x.dim() - 1 else Replicate() for p in x.placements]
    shared = [p.is_shard() and p.dim >= tables[0].dim() - 1 for p in rows]
    placements, gradients = (
        [other if s else p for p, s in zip(rows, shared, strict=True)] for other in (Replicate(), Partial())
    )
    local_tables = (table.redistribute(placements=placements).to_local(grad_placements=gradients) for table in tables)
    changed = function(x.redistribute(placements=rows).to_local().clone(), *local_tables)
    whole = DTensor.from_local(changed, x.device_mesh, rows, shape=x.shape, stride=x.stride())
    x.copy_(whole.redistribute(placements=x.placements))
    return x  # type: ignore[no-any-return]
