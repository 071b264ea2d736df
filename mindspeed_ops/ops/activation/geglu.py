"""The GeGLU of the Gemma models."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.precision import of_one_type, wide
from ..._core.tensors import Tensors, floats

TENSORS = Tensors({"gate up dy": floats("...,I")}, kernels=("geglu_forward", "geglu_backward"), rows=["...", "I"])


def geglu_forward(gate: Tensor, up: Tensor) -> Tensor:
    return (torch.nn.functional.gelu(wide(gate), approximate="tanh") * wide(up)).to(gate.dtype)


@operator(TENSORS.kernels, lambda s: {"gate": s.floats(3, 21, 301), "up": s.floats(3, 21, 301)})
def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `gelu(gate, approximate="tanh") * up`, for two tensors of one shape.

    If their types differ, the result is float32.
    """
    call = Call("geglu", TENSORS, gate=gate, up=up)
    gate, up = of_one_type(gate, up)
    return call.choose(geglu_forward)(gate, up)
