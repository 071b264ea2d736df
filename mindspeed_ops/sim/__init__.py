"""The host target's tools for kernel authors: a choice of chip, checked mode, and an estimate of device time."""

from ._profile import KernelEstimate, Profile, profile
from ._settings import checked, chip

__all__ = ["KernelEstimate", "Profile", "checked", "chip", "profile"]
