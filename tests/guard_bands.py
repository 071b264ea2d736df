"""Tensors in the middle of larger ones, to show that a kernel stays inside them whatever its indices hold."""

import torch
from harness import DEVICE

WILD_IDS = [-2, -(2**31), 2**31 - 1, 2**32, 2**32 + 1, 2**62, -(2**63), 2**63 - 1]


def guarded(values):
    """The values on the device, with two blocks of NaN on each side, and the whole that holds all three."""
    band = values.new_full((2, *values.shape[1:]), float("nan"))
    whole = torch.cat([band, values, band]).to(DEVICE)
    return whole[2:-2], whole


def assert_bands_intact(whole):
    whole = whole.cpu()
    assert whole[:2].isnan().all() and whole[-2:].isnan().all()
