"""The simulated chip and its mode. They hold for the whole process."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import re
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from .._bootstrap import process, runtime
from .._bootstrap.environment import flag

# Cube cores, vector cores, MHz, and MiB of L2 cache.
CHIPS = {
    name: figures
    for names, figures in {
        ("ascend910b1", "ascend910_9391", "ascend910_9392"): (24, 48, 1850, 192),
        ("ascend910b2", "ascend910_9381", "ascend910_9382"): (24, 48, 1800, 192),
        ("ascend910b3", "ascend910_9372"): (20, 40, 1800, 192),
        ("ascend910b4",): (20, 40, 1500, 96),
        ("ascend910_9362",): (20, 40, 1500, 168),
    }.items()
    for name in names
}


@dataclasses.dataclass(frozen=True)
class Settings:
    cube_cores: int = 24
    vector_cores: int = 48
    megahertz: int = 1850
    cache_mebibytes: int = 192
    checked: bool = False
    estimating: bool = False


def library() -> ctypes.CDLL:
    loaded = runtime.libraries.get("lib/libmindspeed_sim.so")
    if not isinstance(loaded, ctypes.CDLL):
        cause = loaded or runtime.blocker or "this wheel is for a chip"
        raise RuntimeError(f"mindspeed_ops.sim needs the wheel built with SOC_VERSION=host: {cause}")
    return loaded


# The changes in force, oldest first. Blocks in different threads may end in any order, so none restores a snapshot.
_changes: list[dict[str, Any]] = process.setdefault("sim_changes", [])
_lock = process.setdefault("sim_lock", threading.RLock())


def current() -> Settings:
    with _lock:
        return Settings(**{name: value for change in _changes for name, value in change.items()})


def _apply() -> None:
    library().mindspeed_sim_configure(*map(int, dataclasses.astuple(current())))


def _begin(change: dict[str, Any]) -> None:
    library()
    with _lock:
        if change.get("estimating") and current().estimating:
            raise RuntimeError("mindspeed_ops.sim.profile is open already, and profiles do not nest")
        _changes.append(change)
        _apply()


@contextlib.contextmanager
def changed(**change: Any) -> Iterator[None]:
    _begin(change)
    try:
        yield
    finally:
        with _lock:
            _changes[:] = [other for other in _changes if other is not change]
            _apply()


def chip(soc: str = "ascend910b1", vector_cores: int | None = None) -> contextlib.AbstractContextManager[None]:
    """Returns a context manager inside which the simulator acts as another chip.

    Args:
        soc: The chip's name, as for `SOC_VERSION`.
        vector_cores: Another number of vector cores, from 1 to 1024. There are then half as many cube cores.
    """
    name = "ascend" + re.sub(r"^ascend", "", str(soc).strip().lower())
    if name not in CHIPS:
        raise ValueError(f"soc must be one of {', '.join(CHIPS)}, got {soc!r}")
    if vector_cores is not None and not (isinstance(vector_cores, int) and 1 <= vector_cores <= 1024):
        raise ValueError(f"vector_cores must be a whole number from 1 to 1024, got {vector_cores!r}")
    cube, vector, megahertz, cache = CHIPS[name]
    if vector_cores is not None:
        cube, vector = (vector_cores + 1) // 2, vector_cores
    return changed(cube_cores=cube, vector_cores=vector, megahertz=megahertz, cache_mebibytes=cache)


def checked(enabled: bool = True) -> contextlib.AbstractContextManager[None]:
    """Returns a context manager inside which a kernel raises if it breaks a rule of the chip."""
    return changed(checked=bool(enabled))


if flag("MINDSPEED_OPS_CHECK"):
    try:
        _begin({"checked": True})
    except RuntimeError as error:
        warnings.warn(f"MINDSPEED_OPS_CHECK has no effect: {error}", RuntimeWarning, stacklevel=1)
