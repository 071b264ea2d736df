"""DeepGEMM's settings, which hold for the whole process."""

from __future__ import annotations

from ..._core import checks as check
from ..._core.device import get_aicore_num, get_num_cores, set_num_cores

_tc_util = 0
_compile_mode = 0


def _up_to(op: str, name: str, value: int, most: int) -> int:
    if not 0 <= (converted := check.integer(op, name, value)) <= most:
        raise ValueError(f"{op}: {name} must be 0 to {most}, got {value}")
    return converted


def set_num_sms(new_num_sms: int) -> None:
    """Caps the cube cores, as `set_num_cores` does. Zero means all."""
    set_num_cores(_up_to("set_num_sms", "new_num_sms", new_num_sms, get_aicore_num()) or None)


def get_num_sms() -> int:
    return get_num_cores()


def set_tc_util(new_tc_util: int) -> None:
    """Only stored: nothing throttles the cube."""
    global _tc_util
    _tc_util = _up_to("set_tc_util", "new_tc_util", new_tc_util, 100)


def get_tc_util() -> int:
    return _tc_util or 100


def set_compile_mode(new_compile_mode: int) -> None:
    """In mode 1, DeepGEMM's GEMMs and logits check their arguments and launch nothing."""
    global _compile_mode
    _compile_mode = _up_to("set_compile_mode", "new_compile_mode", new_compile_mode, 1)


def get_compile_mode() -> int:
    return _compile_mode
