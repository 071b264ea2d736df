"""The block copies move bytes, so they take a tensor of any type."""

from __future__ import annotations

import torch

ANY_TYPE = tuple(dict.fromkeys(value for value in vars(torch).values() if isinstance(value, torch.dtype)))
