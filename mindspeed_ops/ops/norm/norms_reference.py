from __future__ import annotations

import torch
from torch import Tensor

from ..._core.precision import wide


def _rms_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    x = wide(x)
    rstd = torch.rsqrt(x.square().sum(-1, keepdim=True) / max(x.shape[-1], 1) + eps)
    y = x * rstd
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, rstd.detach()


def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    total = wide(x1) + x2
    x = total.to(torch.promote_types(x1.dtype, x2.dtype))
    # The norm sees the rounded sum, and its gradient skips the rounding.
    y, rstd = _rms_norm(total + (x - total).detach(), gamma, beta, epsilon)
    return y.to(x.dtype), rstd, x


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    return _rms_norm(x, weight, None, eps)[0].to(x.dtype)


def prenorm_dtype(x: Tensor, residual: Tensor | None, residual_in_fp32: bool) -> torch.dtype:
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return torch.promote_types(dtype, torch.float32) if residual_in_fp32 else dtype


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None = None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor | tuple[Tensor, Tensor]:
    total = wide(x) if residual is None else wide(x) + residual
    gate = torch.sigmoid(wide(g)) if activation == "sigmoid" else torch.nn.functional.silu(wide(g))
    y = (_rms_norm(total, weight, bias, eps)[0] * gate).to(x.dtype)
    return (y, total.to(prenorm_dtype(x, residual, residual_in_fp32), copy=True)) if prenorm else y


def l2norm_fwd(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    values = wide(x)
    rstd = torch.rsqrt(values.square().sum(-1) + eps)
    return (values * rstd.unsqueeze(-1)).to(x.dtype if output_dtype is None else output_dtype), rstd.detach()


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    return l2norm_fwd(x, eps, output_dtype)[0]


def l2norm_bwd(y: Tensor, rstd: Tensor, dy: Tensor, eps: float = 1e-6) -> Tensor:
    along_y = (wide(dy) * y).sum(-1, keepdim=True)
    return (rstd.unsqueeze(-1) * (dy - y * along_y)).to(y.dtype)
