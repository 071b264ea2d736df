"""DeepSeek's sparse attention. The eager forms are transformers' own steps."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from case import Case, Estimate, Work, factor, floats, ones
from torch import Tensor

import mindspeed_ops as ops

RANK, ROTARY, PLAIN, INDEX_DIM = 512, 64, 128, 128
DIM, SCALE = RANK + ROTARY, (PLAIN + ROTARY) ** -0.5
KEYS, LISTED = 16384, 2048
# The host's cases keep the models' share of one key in eight.
HOST_HEADS, HOST_TOKENS, HOST_LISTED = 16, 1024, 128


def choose(q: Tensor, k: Tensor, weights: Tensor, topk: int = HOST_LISTED) -> tuple[Tensor, ...]:
    ends = torch.arange(len(k) - len(q), len(k), dtype=torch.int32, device=q.device) + 1
    return (ops.lightning_indexer(q, k, weights, topk, torch.zeros_like(ends), ends)[1].nan_to_num(neginf=0),)


def all_scores(q: Tensor, k: Tensor, weights: Tensor) -> Tensor:
    return (weights.float()[:, None] @ (q.float() @ k.float().T).relu())[:, 0]


def eager_choice(q: Tensor, k: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
    later = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).triu(1)
    return (all_scores(q, k, weights).masked_fill(later, -torch.inf).topk(HOST_LISTED).values.nan_to_num(neginf=0),)


def indexer_inputs(tokens: int, grad: bool = False) -> list[Tensor]:
    q, k, weights = floats((tokens, HOST_HEADS, INDEX_DIM), (tokens, INDEX_DIM), (tokens, HOST_HEADS), grad=False)
    return [tensor.requires_grad_(grad) for tensor in (q, k, weights / 64)]


def causal_lists(tokens: int) -> Tensor:
    """One key from each of as many equal stretches of the past, so that none repeats."""
    slots, seen = torch.arange(HOST_LISTED), torch.arange(1, tokens + 1)[:, None]
    stretch = (seen // HOST_LISTED).clamp(min=1)
    keys = slots * stretch + torch.randint(tokens, (tokens, HOST_LISTED)) % stretch
    return keys.masked_fill(keys >= seen, -1).int()


def attend(q: Tensor, kv: Tensor, expansion: Tensor, lists: Tensor) -> tuple[Tensor, ...]:
    absorbed = torch.einsum("thn,rhn->thr", factor(q[..., :PLAIN]), factor(expansion[..., :PLAIN]))
    out = ops.sparse_mla(torch.cat([absorbed.to(q.dtype), q[..., PLAIN:]], -1), kv, lists, SCALE)[0]
    return (torch.einsum("thr,rhv->thv", factor(out), factor(expansion[..., PLAIN:])).to(q.dtype),)


def eager_attention(q: Tensor, kv: Tensor, expansion: Tensor, lists: Tensor) -> tuple[Tensor, ...]:
    plain, values = torch.einsum("tr,rhn->htn", factor(kv[:, :RANK]), factor(expansion)).chunk(2, -1)
    keys = torch.cat([plain, factor(kv[:, RANK:]).expand(len(plain), -1, -1)], -1)
    mask = lists.new_zeros(len(q), len(kv) + 1, dtype=torch.bool).scatter(1, lists.long() + 1, True)[:, 1:]
    out = F.scaled_dot_product_attention(factor(q.transpose(0, 1))[None], keys[None], values[None], mask, scale=SCALE)
    return (out[0].transpose(0, 1).to(q.dtype),)


def attention_inputs(tokens: int) -> list[Tensor]:
    expansion = (torch.randn(RANK, HOST_HEADS, 2 * PLAIN) / RANK**0.5).bfloat16().requires_grad_()
    return [*floats((tokens, HOST_HEADS, PLAIN + ROTARY), (tokens, DIM)), expansion, causal_lists(tokens)]


def loss(*arguments: Tensor) -> tuple[Tensor, ...]:
    return (ops.indexer_kl_loss(*arguments),)


def eager_loss(q: Tensor, k: Tensor, weights: Tensor, lists: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    scores = all_scores(q, k, weights).gather(1, lists.long().clamp(min=0)).masked_fill(lists < 0, -1e30)
    wanted = F.normalize(target.masked_fill(lists < 0, 0), p=1)
    return (F.kl_div(scores.log_softmax(1), wanted, reduction="batchmean"),)


def loss_inputs(tokens: int) -> list[Tensor]:
    return [*indexer_inputs(tokens, True), causal_lists(tokens), torch.rand(tokens, HOST_LISTED)]


def compress(kv: Tensor, gate: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    return ops.compress_kv(kv, gate, bias, torch.tensor([0, len(kv)], device=kv.device), True)[:1]


def eager_compression(kv: Tensor, gate: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    def members(groups: Tensor, absent: float) -> Tensor:
        return torch.cat([F.pad(groups[:-1, :, :RANK], (0, 0, 0, 0, 1, 0), value=absent), groups[..., RANK:]], 1)

    shares = members(gate.unflatten(0, (-1, 4)) + bias.float(), -torch.inf).softmax(1).to(kv.dtype)
    return ((shares * members(kv.unflatten(0, (-1, 4)), 0)).sum(1),)


def random_lists(queries: int, length: int, keys: int) -> Tensor:
    return torch.rand(queries, keys).topk(length).indices.int()


def attention_estimate(
    heads: int, queries: int, goals: tuple[float, float], traffic: tuple[float, float], soc: str
) -> Estimate:
    """The backward has five products, three of them as wide as the keys."""
    pairs, moved = queries * heads * LISTED, 2 * (queries * heads * (DIM + RANK) + KEYS * DIM)
    return Estimate(
        "sparse_mla",
        f"{queries} queries, {heads}x{DIM}, {LISTED} of {KEYS} keys" + ", on a 910B4" * (soc == "ascend910b4"),
        lambda *arguments: ops.sparse_mla(*arguments, SCALE)[:1],  # type: ignore[call-arg]
        lambda: [*ones((queries, heads, DIM), (KEYS, DIM)), random_lists(queries, LISTED, KEYS)],
        Work(moved, goals[0], 2 * pairs * (DIM + RANK), traffic[0], soc),
        Work(2 * moved, goals[1], 2 * pairs * (3 * DIM + 2 * RANK), traffic[1], soc),
        slow=True,
    )


def windowed_estimate(queries: int, tokens: int) -> Estimate:
    """DeepSeek-V4's last 128 tokens and 512 compressed entries, with sinks, and with the probabilities for its loss."""
    keys, pairs = tokens + tokens // 4, queries * 64 * 640
    moved = 2 * RANK * (2 * queries * 64 + queries + tokens // 4)

    def inputs() -> list[Tensor]:
        window = torch.arange(tokens - queries, tokens)[:, None] + torch.arange(-127, 1)
        lists = torch.cat([window.int(), tokens + random_lists(queries, 512, tokens // 4)], 1)
        return [*ones((queries, 64, RANK), (keys, RANK), (64,)), lists]

    return Estimate(
        "sparse_mla",
        f"{queries} queries, 64x{RANK}, 128 + 512 rows",
        lambda q, kv, sinks, lists: ops.sparse_mla(q, kv, lists, SCALE, RANK, sinks, True)[:1],
        inputs,
        Work(moved, 0.23, 4 * pairs * RANK, 3),
        Work(2 * moved, 0.24, 10 * pairs * RANK, 9),
        slow=True,
    )


def indexer_estimates(queries: int, loss_queries: int) -> list[Estimate]:
    def moved(count: int) -> int:
        return 2 * INDEX_DIM * (64 * count + KEYS) + 8 * count * LISTED

    def inputs(count: int, grad: bool) -> list[Tensor]:
        return ones((count, 64, INDEX_DIM), (KEYS, INDEX_DIM), (count, 64), grad=grad)

    products = 2 * loss_queries * 64 * INDEX_DIM * LISTED
    return [
        Estimate(
            "lightning_indexer",
            f"{queries} queries, 64x{INDEX_DIM}, {LISTED} of {KEYS} keys",
            functools.partial(choose, topk=LISTED),
            lambda: inputs(queries, False),
            Work(moved(queries), 0.25, 2 * queries * 64 * INDEX_DIM * KEYS, 4),
        ),
        Estimate(
            "indexer_kl_loss",
            f"{loss_queries} queries, 64x{INDEX_DIM}, {LISTED} of {KEYS} keys",
            loss,
            lambda: [
                *inputs(loss_queries, True),
                random_lists(loss_queries, LISTED, KEYS),
                torch.ones(loss_queries, LISTED),
            ],
            Work(moved(loss_queries), 0.08, products, 4),
            Work(2 * moved(loss_queries), 0.07, 3 * products, 14),
            slow=True,
        ),
    ]


def compression_estimate(tokens: int) -> Estimate:
    shapes, size = (*2 * [(tokens, 2 * RANK)], (4, 2 * RANK)), 2 * tokens * 2 * RANK
    forward, backward = Work(2 * size + size // 8, 0.5, 0, 1.5), Work(4 * size + size // 8, 0.5, 0, 1.75)
    return Estimate(
        "compress_kv", f"{tokens}x{2 * RANK} by 4, overlapping", compress, lambda: ones(*shapes), forward, backward
    )


CASES = [
    Case("lightning indexer", choose, eager_choice, indexer_inputs, HOST_TOKENS, compiles=False, most_rounds=7),
    Case("sparse MLA", attend, eager_attention, attention_inputs, HOST_TOKENS, compiles=False, most_rounds=3),
    Case("indexer loss", loss, eager_loss, loss_inputs, HOST_TOKENS, compiles=False, most_rounds=7),
    Case("compress_kv", compress, eager_compression, lambda rows: floats(*2 * [(rows, 2 * RANK)], (4, 2 * RANK)), 4096),
]
ESTIMATES = [
    attention_estimate(16, 180, (0.097, 0.08), (3.5, 25), "ascend910b4"),
    attention_estimate(128, 192, (0.35, 0.3), (3, 10), "ascend910b1"),
    windowed_estimate(480, 8192),
    *indexer_estimates(96, 240),
    compression_estimate(8192),
]
