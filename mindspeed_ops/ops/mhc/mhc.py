"""Hyper-connections (mHC): N residual streams, collapsed before each block and mixed after it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.opaque import opaque
from ..._core.operators import operator
from ..._core.precision import beside, of_one_type, wide, widen
from ..._core.samples import Samples
from ..._core.tensors import CUBE_TYPES, Tensors, factors, floats

SINKHORN = Tensors(
    {
        "mixes": floats("...,M"),
        "hc_scale": floats("3"),
        "hc_base": floats("M"),
        "dpre dpost": floats("...,N"),
        "dcomb": floats("...,N,N"),
    },
    kernels=("sinkhorn_forward", "sinkhorn_backward"),
    rows=["..."],
)
POST = Tensors(
    {
        "x dy": floats("...,N,D", above_zero=("N", "D")),
        "h_res": floats("...,N,N"),
        "h_out": floats("...,D"),
        "h_post": floats("...,N"),
    },
    kernels=("mhc_post_forward", "mhc_post_backward"),
    rows=["..."],
)


def _collapse_tensors(name: str, mixes: str, scales: int) -> Tensors:
    rules = {
        "x": factors("...,N,D", above_zero=("N", "D")),
        "phi": floats(f"{mixes},N*D"),
        "alpha": floats(str(scales)),
        "bias": floats(mixes),
        "saved": floats(f"{mixes}+1,...", (torch.float32,)),
        "dh_in": factors("...,D", like="x"),
        "dh_post": floats("...,N", (torch.float32,)),
        "dh_res": floats("...,N*N", (torch.float32,)),
    }
    return Tensors(rules, kernels=(f"{name}_forward", f"{name}_backward"), rows=["..."])


PRE = _collapse_tensors("mhc_pre", "2*N+N*N", 3)
HEAD = _collapse_tensors("mhc_head", "N", 1)


@opaque(lambda x, phi, **_: wide(x.new_empty(*x.shape[:-2], phi.shape[0])))
def _hyper_mixes(x: Tensor, phi: Tensor, norm_eps: float) -> Tensor:
    row = wide(x).flatten(-2)
    return (row @ phi.to(row.dtype).T) * (row.square().mean(-1, keepdim=True) + norm_eps).rsqrt()


def _collapse(x: Tensor, pre: Tensor) -> Tensor:
    return (pre[..., None] * x).sum(-2)


def sinkhorn_forward(
    mixes: Tensor, hc_scale: Tensor, hc_base: Tensor, hc_mult: int, iterations: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    widths = [hc_mult, hc_mult, hc_mult * hc_mult]
    groups = zip(wide(mixes).split(widths, -1), wide(hc_scale), wide(hc_base).split(widths), strict=True)
    pre, post, comb = (scale * group + base for group, scale, base in groups)
    comb = comb.unflatten(-1, (hc_mult, hc_mult)).softmax(-1) + eps
    for step in range(2 * iterations - 1):
        comb = comb / (comb.sum(-1 if step % 2 else -2, keepdim=True) + eps)
    return (pre.sigmoid() + eps).to(mixes.dtype), (2 * post.sigmoid()).to(mixes.dtype), comb.to(mixes.dtype)


def mhc_pre_forward(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, iterations: int, hc_eps: float, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    streams = wide(x)
    pre, post, comb = sinkhorn_forward(
        _hyper_mixes(streams, phi, norm_eps), alpha, bias, x.shape[-2], iterations, hc_eps
    )
    return _collapse(streams, pre).to(x.dtype), post, comb.flatten(-2)


def mhc_post_forward(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> Tensor:
    y = wide(h_post)[..., None] * wide(h_out)[..., None, :]
    if h_res is None:
        return (y + x).to(x.dtype)
    # A sum of products, since autocast would narrow a matmul.
    rows = wide(h_res).unbind(-2)
    for weights, stream in zip(rows, wide(x).unbind(-2), strict=True):
        y = y + weights[..., None] * stream[..., None, :]
    return y.to(x.dtype)


def mhc_head_forward(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, hc_eps: float, norm_eps: float
) -> tuple[Tensor]:
    streams = wide(x)
    pre = torch.sigmoid(alpha * _hyper_mixes(streams, phi, norm_eps) + bias) + hc_eps
    return (_collapse(streams, pre).to(x.dtype),)


@operator(
    SINKHORN.kernels,
    lambda s: {"mixes": s.floats(2, 70, 24), "hc_scale": s.floats(3), "hc_base": s.floats(24), "sinkhorn_iters": 3},
)
def hc_split_sinkhorn(
    mixes: Tensor, hc_scale: Tensor, hc_base: Tensor, hc_mult: int = 4, sinkhorn_iters: int = 20, eps: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    """Turns a hyper-connection's projected values into its three sets of weights.

    The values form groups of `N`, `N` and `N * N`. Each group is scaled and shifted to give `z`. Then
    `pre = sigmoid(z) + eps`, `post = 2 * sigmoid(z)`, and `comb` is `softmax(z) + eps` along each row, balanced by
    Sinkhorn's iteration.

    Args:
        mixes: The projected values, `[..., 2 * N + N * N]`.
        hc_scale: The scale of each group, `[3]`.
        hc_base: The shift of each value, `[2 * N + N * N]`.
        hc_mult: The number of streams, `N`.
        sinkhorn_iters: `comb` is divided by its column sums, and then `sinkhorn_iters - 1` times by its row sums and
            its column sums.
        eps: Also added to each of those sums.

    Returns:
        `(pre, post, comb)`, of shapes `[..., N]`, `[..., N]` and `[..., N, N]`, in the type of `mixes`.
    """
    op = "hc_split_sinkhorn"
    call = Call(op, SINKHORN, mixes=mixes, hc_scale=hc_scale, hc_base=hc_base)
    call.sizes["N"] = streams = check.count(op, "hc_mult", hc_mult)
    iterations, eps = check.count(op, "sinkhorn_iters", sinkhorn_iters), check.not_negative(op, "eps", eps)
    if mixes.shape[-1] != (width := (2 + streams) * streams):
        raise ValueError(f"{op}: mixes must have shape [..., {width}] for hc_mult={streams}, got {list(mixes.shape)}")
    hc_scale, hc_base = beside(mixes, hc_scale, hc_base)
    return call.choose(sinkhorn_forward)(mixes, hc_scale, hc_base, streams, iterations, eps)


def _collapse_sample(s: Samples, mixes: int, scales: int) -> dict[str, Any]:
    return {
        "x": s.floats(2, 21, 4, 136),
        "phi": s.floats(mixes, 4 * 136, dtype=torch.float32, through=lambda values: values / 32),
        "alpha": s.floats(scales, dtype=torch.float32),
        "bias": s.floats(mixes, dtype=torch.float32),
    }


@operator(
    PRE.kernels,
    lambda s: _collapse_sample(s, 24, 3) | {"hc_mult": 4, "num_iters": 3},
    CUBE_TYPES,
)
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
    """Collapses the residual streams into a block's input, and computes the weights for `mhc_post`.

    Each token's streams are flattened, normalised by an RMS norm without a weight, and multiplied by `phi.T`. The
    result becomes the weights `pre`, `post` and `comb` as in `hc_split_sinkhorn`.

    Args:
        x: The streams, `[..., N, D]`.
        phi: The projection, `[2 * N + N * N, N * D]`.
        alpha: The scale of each of the three groups, `[3]`.
        bias: The shift of each projected value, `[2 * N + N * N]`.
        hc_mult: The number of streams, `N`.
        num_iters: The number of Sinkhorn iterations.
        hc_eps: The `eps` of `hc_split_sinkhorn`.
        norm_eps: The epsilon of the norm.

    Returns:
        `(h_in, h_post, h_res)`. `h_in` is the sum of `pre[i] * x[i]`, as `[..., D]` in the type of `x`. `h_post` is
        `post`, `[..., N]`, and `h_res` is `comb` flattened to `[..., N * N]`. Those two are float32.
    """
    op = "mhc_pre_sinkhorn"
    streams, iterations = check.count(op, "hc_mult", hc_mult), check.count(op, "num_iters", num_iters)
    if isinstance(x, Tensor) and x.dim() >= 2 and x.shape[-2] != streams:
        raise ValueError(f"{op}: x must have shape [..., {streams}, D] for hc_mult={streams}, got {list(x.shape)}")
    call = Call(op, PRE, x=x, phi=phi, alpha=alpha, bias=bias)
    hc_eps, norm_eps = check.not_negative(op, "hc_eps", hc_eps), check.not_negative(op, "norm_eps", norm_eps)
    return call.choose(mhc_pre_forward)(x, phi, alpha, bias, iterations, hc_eps, norm_eps)[:3]


@operator(HEAD.kernels, lambda s: _collapse_sample(s, 4, 1), CUBE_TYPES)
def mhc_head(
    x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor, hc_eps: float = 1e-6, norm_eps: float = 1e-6
) -> Tensor:
    """Collapses the residual streams at the end of the model. It computes only the `h_in` of `mhc_pre_sinkhorn`.

    Args:
        x: The streams, `[..., N, D]`.
        phi: The projection, `[N, N * D]`.
        alpha: The scale, `[1]`.
        bias: The shift, `[N]`.
        hc_eps: Added to each weight.
        norm_eps: The epsilon of the norm.

    Returns:
        `[..., D]`, in the type of `x`.
    """
    op = "mhc_head"
    call = Call(op, HEAD, x=x, phi=phi, alpha=alpha, bias=bias)
    hc_eps, norm_eps = check.not_negative(op, "hc_eps", hc_eps), check.not_negative(op, "norm_eps", norm_eps)
    return call.choose(mhc_head_forward)(x, phi, alpha, bias, hc_eps, norm_eps)[0]


def _post_sample(s: Samples) -> dict[str, Any]:
    return {
        "x": s.floats(2, 21, 4, 136),
        "h_res": s.floats(2, 21, 4, 4, dtype=torch.float32),
        "h_out": s.floats(2, 21, 136),
        "h_post": s.floats(2, 21, 4, dtype=torch.float32),
    }


@operator(POST.kernels, _post_sample)
def mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> Tensor:
    """Mixes the residual streams, and adds a block's output to each.

    Stream `j` becomes `h_post[j] * h_out + sum(h_res[i, j] * x[i] for i)`.

    Args:
        x: The streams, `[..., N, D]`.
        h_res: The mixing matrix, `[..., N, N]` or flattened to `[..., N * N]`. `None` means the identity.
        h_out: The block's output, `[..., D]`.
        h_post: The weight of that output in each stream, `[..., N]`.

    Returns:
        The new streams, with the shape and type of `x`.
    """
    if isinstance(x, Tensor) and isinstance(h_res, Tensor) and x.dim() == h_res.dim() + 1 >= 2:
        streams = x.shape[-2]
        h_res = h_res.unflatten(-1, (streams, streams)) if h_res.shape[-1] == streams * streams else h_res
    call = Call("mhc_post", POST, x=x, h_res=h_res, h_out=h_out, h_post=h_post)
    wide_x, wide_out = of_one_type(x, h_out)
    return call.choose(mhc_post_forward)(wide_x, widen(h_res), wide_out, widen(h_post)).to(x.dtype)
