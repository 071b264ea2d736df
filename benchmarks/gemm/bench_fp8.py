from __future__ import annotations

from collections.abc import Callable

import torch
from case import Case, Estimate, Work, factor, floats, ones
from torch import Tensor

import mindspeed_ops as ops
from gemm.bench_gemm import gemm
from mindspeed_ops._core.fp8 import decode as decode_e4m3
from mindspeed_ops.ops.gemm.fp8_cast import fp8_cast

FP8 = torch.float8_e4m3fn
Pair = tuple[Tensor, Tensor]


def fp8_gemm(a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor) -> tuple[Tensor, ...]:
    d = torch.empty(len(a), len(b), dtype=torch.bfloat16, device=a.device)
    ops.fp8_gemm_nt((a, sfa), (b, sfb), d)
    return (d,)


def widen(values: Tensor) -> Tensor:
    """An A2 cannot cast FP8, so there eager code works on the bits."""
    return values.view(FP8).float() if values.is_cpu else decode_e4m3(values)


def eager_dequantize(values: Tensor, scales: Tensor) -> Tensor:
    tiles = widen(values).view(len(scales), -1, scales.shape[1], 128)
    return tiles.mul_(scales[:, None, :, None]).view(values.shape)


def eager_gemm(a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor) -> tuple[Tensor, ...]:
    return (torch.mm(factor(eager_dequantize(a, sfa)), factor(eager_dequantize(b, sfb)).t()),)


def random_bytes(*shape: int) -> Tensor:
    return torch.randn(shape).to(FP8).view(torch.uint8)


def factors(m: int, n: int, k: int, values: Callable[..., Tensor] = random_bytes) -> list[Tensor]:
    return [values(m, k), torch.rand(m, k // 128), values(n, k), torch.rand(n // 128, k // 128)]


def zero_bytes(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.uint8)


def cast(function: Callable[[Tensor, bool], Pair]) -> Callable[[Tensor], tuple[Tensor, ...]]:
    def as_bytes(x: Tensor) -> tuple[Tensor, ...]:
        values, scales = function(x, False)
        return values.view(torch.uint8), scales

    return as_bytes


def eager_cast(x: Tensor, _: bool) -> Pair:
    if not x.is_cpu:
        return fp8_cast(x, 1, 128, False)
    tiles = x.view(len(x), -1, 128)
    scales = tiles.abs().float().amax(2).clamp(1e-4) / 448
    return (tiles * (1.0 / scales[..., None])).to(FP8).view(x.shape), scales


def logits(q: Tensor, keys: Tensor, scales: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor]:
    return (ops.fp8_mqa_logits(q, (keys, scales), weights, starts, ends),)


def eager_logits(q: Tensor, keys: Tensor, scales: Tensor, weights: Tensor, *_: Tensor) -> tuple[Tensor]:
    scores = (widen(q) @ widen(keys).t()).relu_()
    return ((weights[:, None] @ scores)[:, 0] * scales,)


def indexer(queries: int, keys: int) -> list[Tensor]:
    """Every query sees every key."""
    bounds = [torch.full([queries], bound, dtype=torch.int32) for bound in (0, keys)]
    return [
        random_bytes(queries, 64, 128),
        random_bytes(keys, 128),
        torch.rand(keys),
        torch.randn(queries, 64),
        *bounds,
    ]


def paged_logits(q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor) -> tuple[Tensor]:
    return (ops.fp8_paged_mqa_logits(q, cache, weights, lengths, table, None, 64 * table.shape[1]),)


def paged_indexer(batch: int, keys: int) -> list[Tensor]:
    table = torch.randperm(batch * keys // 64, dtype=torch.int32).view(batch, -1)
    cache = zero_bytes(table.numel(), 64, 1, 132)
    return [zero_bytes(batch, 1, 64, 128), cache, torch.ones(batch, 64), torch.full([batch], keys), table]


def masked(a: Tensor, sfa: Tensor, b: Tensor, sfb: Tensor) -> tuple[Tensor, ...]:
    d = torch.empty(*a.shape[:2], b.shape[1], dtype=torch.bfloat16)
    ops.m_grouped_fp8_gemm_nt_masked((a, sfa), (b, sfb), d, torch.full([len(a)], a.shape[1]), a.shape[1])
    return (d,)


def experts(count: int, rows: int, goal: float, n: int = 7168, k: int = 2048) -> Estimate:
    return Estimate(
        "fp8 masked gemm",
        f"{count} experts of {n}x{k}, {rows} rows each",
        masked,
        lambda: [torch.stack([tensor] * count) for tensor in factors(rows, n, k, zero_bytes)],
        Work(count * (rows * k + n * k + 2 * rows * n), goal, 2 * count * rows * n * k, most_traffic=1.3),
        slow=True,
    )


def dense(m: int, n: int, k: int, goals: tuple[float, float], traffic: float, slow: bool) -> list[Estimate]:
    """Beside the same product in bfloat16."""
    shape, flops, read, written = f"{m}x{n}x{k}", 2 * m * n * k, (m + n) * k, 2 * m * n
    narrow, wide = Work(read + written, goals[0], flops, traffic), Work(2 * read + written, goals[1], flops)
    return [
        Estimate("fp8 gemm", shape, fp8_gemm, lambda: factors(m, n, k, zero_bytes), narrow, slow=slow),
        Estimate("gemm", shape, gemm, lambda: ones((m, k), (n, k), grad=False), wide, slow=slow),
    ]


def einsum(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    d = a.new_empty(len(a), *b.shape[:2])
    ops.einsum("bhr,hdr->bhd", a, b, d)
    return (d,)


CASES = [
    Case("fp8 gemm", fp8_gemm, eager_gemm, lambda rows: factors(rows, 2048, 2048), 1024, compiles=False, grows=False),
    Case("fp8 gemm, few rows", fp8_gemm, eager_gemm, lambda rows: factors(rows, 7168, 4096), 16, compiles=False),
    Case(
        "per_token_cast_to_fp8",
        cast(ops.per_token_cast_to_fp8),
        cast(eager_cast),
        lambda rows: floats((rows, 2048), grad=False),
        1024,
    ),
    Case(
        "dequantize_fp8",
        lambda *pair: (ops.dequantize_fp8(*pair),),
        lambda values, scales: (eager_dequantize(values, scales).bfloat16(),),
        lambda rows: factors(1, rows, 2048)[2:],
        1024,
    ),
    Case("fp8_mqa_logits", logits, eager_logits, lambda rows: indexer(rows, 2048), 32, compiles=False),
    Case(
        "einsum",
        einsum,
        lambda a, b: (torch.einsum("bhr,hdr->bhd", factor(a), factor(b)),),
        lambda rows: floats((rows, 16, 512), (16, 128, 512), grad=False),
        256,
        compiles=False,
    ),
]
ROWS, COLS = 4096, 7168
ESTIMATES = [
    *dense(4096, 4096, 2048, (0.69, 0.82), 2.4, slow=True),
    *dense(16, 7168, 4096, (0.32, 0.7), 1.4, slow=False),
    experts(8, 32, 0.4),
    experts(2, 1024, 0.35),
    *(
        Estimate(
            function.__name__,
            f"{ROWS}x{COLS}",
            cast(function),
            lambda: ones((ROWS, COLS), grad=False),
            Work(3 * ROWS * COLS, 0.7),
            slow=True,
        )
        for function in (ops.per_token_cast_to_fp8, ops.per_block_cast_to_fp8, ops.per_channel_cast_to_fp8)
    ),
    Estimate(
        "dequantize_fp8",
        f"{ROWS}x{COLS}",
        lambda *pair: (ops.dequantize_fp8(*pair),),
        lambda: factors(1, ROWS, COLS, zero_bytes)[2:],
        Work(3 * ROWS * COLS, 0.7),
    ),
    Estimate(
        "fp8_mqa_logits",
        "384 queries of 64x128, 4096 keys",
        logits,
        lambda: indexer(384, 4096),
        Work(384 * (8192 + 4 * 4096) + 4096 * 132, 0.3, 2 * 384 * 4096 * 8192, most_traffic=3.8),
        slow=True,
    ),
    Estimate(
        "fp8_paged_mqa_logits",
        "48 sequences of 8192 keys, 64x128",
        paged_logits,
        lambda: paged_indexer(48, 8192),
        Work(48 * 8192 * 136, 0.25, 2 * 48 * 8192 * 8192, most_traffic=1.3),
        slow=True,
    ),
    Estimate(
        "einsum",
        "bhr,hdr->bhd, 512x128x512x128",
        einsum,
        lambda: ones((512, 128, 512), (128, 128, 512), grad=False),
        Work(2 * 128 * (512 * 512 + 128 * 512 + 512 * 128), 0.67, 2 * 512 * 128 * 512 * 128),
        slow=True,
    ),
]
