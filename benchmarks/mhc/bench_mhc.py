"""A DeepSeek-V4 hyper-connection: 4 streams of 4096, and 20 iterations. The eager forms follow transformers."""

from __future__ import annotations

import torch
from case import Case, Estimate, Work, floats, ones
from torch import Tensor
from torch.nn import functional

from mindspeed_ops import hc_split_sinkhorn, mhc_head, mhc_post, mhc_pre_sinkhorn

TOKENS, STREAMS, HIDDEN, MIXES, ITERATIONS, EPS = 2048, 4, 4096, 24, 20, 1e-6
# Of one stream over all the tokens, and of one row of phi.
STREAM_BYTES, PHI_ROW_BYTES = 2 * TOKENS * HIDDEN, 4 * STREAMS * HIDDEN


def eager_sinkhorn(mixes: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    widths = [STREAMS, STREAMS, STREAMS * STREAMS]
    pre, post, comb = (m * a + b for m, a, b in zip(mixes.split(widths, -1), alpha, bias.split(widths), strict=True))
    comb = comb.unflatten(-1, (STREAMS, STREAMS)).softmax(-1) + EPS
    comb = comb / (comb.sum(-2, keepdim=True) + EPS)
    for _ in range(ITERATIONS - 1):
        comb = comb / (comb.sum(-1, keepdim=True) + EPS)
        comb = comb / (comb.sum(-2, keepdim=True) + EPS)
    return pre.sigmoid() + EPS, 2 * post.sigmoid(), comb


def eager_mixes(x: Tensor, phi: Tensor) -> Tensor:
    row = x.flatten(-2).float()
    return functional.linear(row * torch.rsqrt(row.square().mean(-1, keepdim=True) + EPS), phi)


def eager_pre(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    pre, post, comb = eager_sinkhorn(eager_mixes(x, phi), alpha, bias)
    return (pre[..., None] * x).sum(-2).to(x.dtype), post, comb.flatten(-2)


def eager_head(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    pre = torch.sigmoid(eager_mixes(x, phi) * alpha + bias) + EPS
    return ((pre[..., None] * x).sum(-2).to(x.dtype),)


def eager_post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> tuple[Tensor, ...]:
    return (h_post.to(x.dtype)[..., None] * h_out[..., None, :] + h_res.to(x.dtype).mT @ x,)


def pre(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return mhc_pre_sinkhorn(x, phi, alpha, bias, STREAMS, ITERATIONS)


def head(x: Tensor, phi: Tensor, alpha: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return (mhc_head(x, phi, alpha, bias),)


def post(x: Tensor, h_res: Tensor, h_out: Tensor, h_post: Tensor) -> tuple[Tensor, ...]:
    return (mhc_post(x, h_res, h_out, h_post),)


def wide(*shapes: tuple[int, ...], scale: float = 1) -> list[Tensor]:
    return [(scale * torch.randn(shape)).requires_grad_() for shape in shapes]


def parameters(mixes: int) -> list[Tensor]:
    return [*wide((mixes, STREAMS * HIDDEN), scale=0.01), *wide((3 if mixes == MIXES else 1,), (mixes,))]


def sinkhorn_inputs(rows: int) -> list[Tensor]:
    return wide((rows, MIXES), (3,), (MIXES,))


def post_inputs(x: Tensor, h_out: Tensor) -> list[Tensor]:
    h_res, h_post = wide((len(x), STREAMS, STREAMS), (len(x), STREAMS))
    return [x, h_res, h_out, h_post]


def collapse_estimate(name: str, mixes: int, goals: tuple[float, float]) -> Estimate:
    phi_bytes = mixes * PHI_ROW_BYTES
    # The projections' flops make the traffic count only what misses the L2 cache.
    flops = 2 * TOKENS * mixes * STREAMS * HIDDEN
    return Estimate(
        name,
        f"{TOKENS}x{STREAMS}x{HIDDEN}",
        pre if mixes == MIXES else head,
        lambda: [*ones((TOKENS, STREAMS, HIDDEN)), *parameters(mixes)],
        Work((STREAMS + 1) * STREAM_BYTES + phi_bytes, goals[0], flops, most_traffic=1.1),
        # The gradient of pre needs x and dh_in before anything else can start, so both are read twice.
        Work((2 * STREAMS + 1) * STREAM_BYTES + 2 * phi_bytes, goals[1], 2 * flops, most_traffic=1.7),
        slow=mixes != MIXES,
    )


# torch.compile would unroll the iterations, which takes minutes.
CASES = [
    Case("mHC pre", pre, eager_pre, lambda rows: [*floats((rows, STREAMS, HIDDEN)), *parameters(MIXES)], 512, False),
    Case("mHC head", head, eager_head, lambda rows: [*floats((rows, STREAMS, HIDDEN)), *parameters(STREAMS)], 512),
    Case("mHC post", post, eager_post, lambda rows: post_inputs(*floats((rows, STREAMS, HIDDEN), (rows, HIDDEN))), 512),
    Case("Sinkhorn", hc_split_sinkhorn, eager_sinkhorn, sinkhorn_inputs, TOKENS, compiles=False),
]
ESTIMATES = [
    collapse_estimate("mHC pre", MIXES, (0.5, 0.32)),
    collapse_estimate("mHC head", STREAMS, (0.58, 0.35)),
    Estimate(
        "mHC post",
        f"{TOKENS}x{STREAMS}x{HIDDEN}",
        post,
        lambda: post_inputs(*ones((TOKENS, STREAMS, HIDDEN), (TOKENS, HIDDEN))),
        Work((2 * STREAMS + 1) * STREAM_BYTES, 0.9),
        Work((3 * STREAMS + 2) * STREAM_BYTES, 0.66),
    ),
    # These tensors are so small that the launches and the iterations' latency are all of the time.
    Estimate(
        "Sinkhorn",
        f"{TOKENS}x{MIXES}",
        hc_split_sinkhorn,
        lambda: sinkhorn_inputs(TOKENS),
        Work(2 * 4 * TOKENS * MIXES, 0.01),
        Work(3 * 4 * TOKENS * MIXES, 0.005),
    ),
]
