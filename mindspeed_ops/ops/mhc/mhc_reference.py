from __future__ import annotations

import torch
from torch import Tensor

from ..._core.opaque import opaque
from ..._core.precision import wide


@opaque(lambda x, phi, **_: wide(x.new_empty(*x.shape[:-2], phi.shape[0])))
def _hyper_mixes(x: Tensor, phi: Tensor, norm_eps: float) -> Tensor:
    row = wide(x).flatten(-2)
    return (row @ phi.to(row.dtype).T) * (row.square().mean(-1, keepdim=True) + norm_eps).rsqrt()


def _collapse(x: Tensor, pre: Tensor) -> Tensor:
    return (pre[..., None] * x).sum(-2)


def hc_split_sinkhorn(
    mixes: Tensor, hc_scale: Tensor, hc_base: Tensor, hc_mult: int = 4, sinkhorn_iters: int = 20, eps: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    widths = [hc_mult, hc_mult, hc_mult * hc_mult]
    groups = zip(wide(mixes).split(widths, -1), wide(hc_scale), wide(hc_base).split(widths), strict=True)
    pre, post, comb = (scale * group + base for group, scale, base in groups)
    comb = comb.unflatten(-1, (hc_mult, hc_mult)).softmax(-1) + eps
    for step in range(2 * sinkhorn_iters - 1):
        comb = comb / (comb.sum(-1 if step % 2 else -2, keepdim=True) + eps)
    return (pre.sigmoid() + eps).to(mixes.dtype), (2 * post.sigmoid()).to(mixes.dtype), comb.to(mixes.dtype)


def mhc_pre_sinkhorn(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    hc_mult: int,
    num_iters: int,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    streams = wide(x)
    pre, post, comb = hc_split_sinkhorn(_hyper_mixes(streams, phi, norm_eps), alpha, bias, hc_mult, num_iters, hc_eps)
    return _collapse(streams, pre).to(x.dtype), post, comb.flatten(-2)


def mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> Tensor:
    y = wide(h_post)[..., None] * wide(h_out)[..., None, :]
    if h_res is None:
        return (y + x).to(x.dtype)
    # A sum of products, since autocast would narrow a matmul.
    rows = wide(h_res).reshape(*x.shape[:-1], x.shape[-2]).unbind(-2)
    for weights, stream in zip(rows, wide(x).unbind(-2), strict=True):
        y = y + weights[..., None] * stream[..., None, :]
    return y.to(x.dtype)


def mhc_head(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, hc_eps: float = 1e-6, norm_eps: float = 1e-6
) -> Tensor:
    streams = wide(x)
    pre = torch.sigmoid(alpha * _hyper_mixes(streams, phi, norm_eps) + bias) + hc_eps
    return _collapse(streams, pre).to(x.dtype)
