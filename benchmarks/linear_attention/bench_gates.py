from __future__ import annotations

from case import Case, Estimate, Work, floats, ones
from torch import Tensor
from torch.nn import functional

from mindspeed_ops import gdn_beta_decay

TOKENS, HEADS = 16384, 32


def eager_gates(b: Tensor, a: Tensor, A_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, ...]:
    """As transformers' gated DeltaNet computes them."""
    return b.sigmoid(), -A_log.float().exp() * functional.softplus(a.float() + dt_bias)


def shapes(tokens: int) -> list[tuple[int, ...]]:
    return [(tokens, HEADS), (tokens, HEADS), (HEADS,), (HEADS,)]


CASES = [Case("gates", gdn_beta_decay, eager_gates, lambda rows: floats(*shapes(rows)), rows=TOKENS)]
# These tensors are so small that launches are much of the time.
ESTIMATES = [
    Estimate(
        "gates",
        f"{TOKENS}x{HEADS}",
        gdn_beta_decay,
        lambda: ones(*shapes(TOKENS)),
        Work(10 * TOKENS * HEADS, 0.31),
        # Reading g back is quicker than computing it again.
        Work(14 * TOKENS * HEADS, 0.18, most_traffic=1.3),
    )
]
