"""fla's convolution module, which Kimi's layers use, and its decoding step."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..._core import checks as check
from ..._core.tensors import Tensors, floats
from ...ops.linear_attention import convolution, decode

Results = tuple[Tensor, Tensor | None]
STEP = Tensors({"weight": floats("D,W"), "x residual": floats("...,D"), "cache": floats("N,D,W")})


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """A token for each row of cache `[N, D, W]`, which changes in place. x is `[N, D]`, `[N, 1, D]` or `[1, N, D]`."""
    op = "causal_conv1d_update"
    STEP.check(op, {"weight": weight, "x": x, "residual": residual, "cache": cache}, ["residual"])
    assert weight is not None
    if x.shape[:-1].numel() != len(cache):
        raise ValueError(f"{op}: x must have one token for each of the {len(cache)} rows of cache, got {list(x.shape)}")
    y = decode.causal_conv1d_update(x.reshape(-1, x.shape[-1]), cache, weight.t(), bias, activation).view(x.shape)
    return y if residual is None else (y + residual).to(x.dtype), cache


class ShortConvolution(nn.Conv1d):
    """A depthwise causal convolution over `[B, T, D]`, with the parameters of a Conv1d."""

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        check.one_of("ShortConvolution", "activation", activation, convolution.ACTIVATIONS)
        check.keywords("ShortConvolution", kwargs, {"dilation": 1, "stride": 1}, ["use_fast_conv1d"])
        layout: dict[str, Any] = {"padding": kernel_size - 1, "groups": hidden_size}
        super().__init__(hidden_size, hidden_size, kernel_size, **layout, bias=bias, device=device, dtype=dtype)
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size[0]

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> Results:
        """With one token for each sequence and gradients off, cache `[N, D, W]` changes in place."""
        # transformers' OLMo sends this, and its cache says the same.
        kwargs.pop("use_precomputed", None)
        check.rank("ShortConvolution", "x", x, ["B,T,D"])
        if mask is not None and cu_seqlens is not None:
            raise ValueError("ShortConvolution: mask marks padding, which packed sequences lack; got cu_seqlens too")
        x = x if mask is None else x * mask.unsqueeze(-1).to(x.dtype)
        sequences = len(x) if cu_seqlens is None else len(cu_seqlens) - 1
        decodes = cache is not None and not torch.is_grad_enabled() and x.shape[0] * x.shape[1] == sequences
        if decodes and cu_seqlens is None and not kwargs:
            return self.step(x, residual, cache, output_final_state)
        # Only a wait for the device could tell whether packed sequences have one token each, so they take this way.
        weight, keeps = self.weight.squeeze(1).t(), output_final_state or decodes
        y, final = convolution.causal_conv1d(
            x, weight, self.bias, residual, cache, self.activation, cu_seqlens, keeps, **kwargs
        )
        if decodes and cache is not None and final is not None:
            final = cache.copy_(final)
        return y, final if output_final_state else None

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> Results:
        """The caller promises one token for each sequence, so cu_seqlens tells nothing more."""
        if cache is None:
            cache = x.new_zeros(x.shape[:-1].numel(), self.hidden_size, self.kernel_size[0])
        y, _ = causal_conv1d_update(x, cache, residual, self.weight.squeeze(1), self.bias, self.activation)
        return y, cache if output_final_state else None
