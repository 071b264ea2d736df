"""What the stand-ins for TRL and for verl share."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..ops.loss.log_probs import fused_log_probs

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def factors_of(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """In the type that those libraries multiply in. A float32 weight stays, so that its gradient is not rounded."""
    device = hidden.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
    return hidden.to(dtype), weight if weight.dtype == torch.float32 else weight.to(dtype)


def entropy_of(logits: Tensor, process_group: ProcessGroup | None = None) -> Tensor:
    any_class = logits.new_zeros(logits.shape[:-1], dtype=torch.int32)
    return fused_log_probs(logits, any_class, process_group=process_group)[1]
