from __future__ import annotations

from case import Case
from torch import Tensor

from linear_attention.bench_delta_rule import DIM, estimate, inputs
from mindspeed_ops import chunk_kda


def ours(*arguments: Tensor) -> tuple[Tensor, ...]:
    q, k, v, g, beta = arguments
    return chunk_kda(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)[:1]


def transformers_fallback(*arguments: Tensor) -> tuple[Tensor, ...]:
    from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention

    return (chunk_kimi_delta_attention(*arguments, use_qk_l2norm_in_kernel=True)[0],)


CASES = [Case("kda", ours, transformers_fallback, lambda rows: inputs(1, rows, 8, 8, DIM), 512, False, most_rounds=7)]
ESTIMATES = [
    estimate("kda", ours, (1, 2048, 32, 32, DIM), (220, 610)),
    estimate("kda", ours, (1, 512, 8, 8, DIM), (175, 380), slow=False),
]
