"""DeepSeek's sparse attention (DSA), for training: an indexer lists keys for each query, and MLA attends to those.

Tokens are flat, there is one key head, and an index is a row of the whole tensor. So the ranges and the lists carry
all packing and causality.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.samples import Samples
from ..._core.tensors import CUBE_TYPES, Tensors, factors, floats, indices
from . import dsa_reference as reference
from .limits import MAX_LISTED, at_least_zero

# Probabilities and their gradients reach the cube in 16 bits.
TOLERANCE = 1e-2
QUERIES = {"q": factors("T,H,D", above_zero=("H", "D"))}
INDEXER = QUERIES | {"k": factors("Tk,D", like="q"), "weights": floats("T,H")}
ATTENTION = Tensors(
    QUERIES
    | {
        "kv": factors("Tk,D", like="q"),
        "indices": indices("T,K"),
        "sinks": floats("H"),
        "out dout residual": factors("T,H,Dv", like="q"),
        "lse": floats("T,H", (torch.float32,)),
    },
    kernels=("sparse_mla_forward", "sparse_mla_backward"),
)
CHOICE = Tensors(INDEXER | {"starts ends": indices("T")}, kernels=["lightning_indexer_kernel"])
LOSS = Tensors(
    INDEXER
    | {
        "indices": indices("T,K"),
        "target": floats("T,K"),
        "dscores": floats("T,K", (torch.float32,)),
        "dloss": floats("", (torch.float32,)),
    },
    kernels=("indexer_kl_loss_forward", "indexer_kl_loss_backward"),
)
COMPRESSION = Tensors(
    {
        "kv gate": floats("T,C"),
        "position_bias": floats("r,C", above_zero=("r",)),
        "cu_seqlens": indices("N+1"),
        "dout": floats("G,W"),
    },
    kernels=("compress_kv_forward", "compress_kv_backward"),
)


def _sample_lists(s: Samples) -> Tensor:
    return s.indices(*([(7 * slot * (query + 1)) % 47 - 3 for slot in range(21)] for query in range(5)))


def _indexer_sample(s: Samples, grad: bool) -> dict[str, Any]:
    weights = s.floats(5, 3, grad=grad, through=lambda x: x / 8)
    return {"q": s.floats(5, 3, 24, grad=grad), "k": s.floats(40, 24, grad=grad), "weights": weights}


@operator(
    CHOICE.kernels,
    lambda s: (
        _indexer_sample(s, False)
        | {"topk": 9, "starts": s.indices(0, 0, 3, 20, 20), "ends": s.indices(9, 17, 40, 33, 50)}
    ),
    CUBE_TYPES,
)
def lightning_indexer(
    q: Tensor, k: Tensor, weights: Tensor, topk: int, starts: Tensor, ends: Tensor
) -> tuple[Tensor, Tensor]:
    """Lists each query's best keys by the score `sum(weights[t, h] * relu(q[t, h] @ k[j]))` over the heads.

    A tie goes to the lower key, and a key whose score is NaN is left out. There is no gradient.

    Args:
        q: The queries, `[T, H, D]`.
        k: The keys, `[Tk, D]`, in the type of `q`.
        weights: Each head's weight, `[T, H]`. The weights carry any scale, and may be negative.
        topk: The length of each list.
        starts: Each query's first key, as integers `[T]`.
        ends: One past each query's last key, `[T]`. The ranges are clipped to the keys that exist.

    Returns:
        The int32 indices and the float32 scores, both `[T, topk]`: the best first, then -1 and -inf.
    """
    op = "lightning_indexer"
    call = Call(op, CHOICE, q=q, k=k, weights=weights, starts=starts, ends=ends)
    topk = at_least_zero(op, "topk", topk)
    limit = f"the kernel takes topk up to {MAX_LISTED}" if topk > MAX_LISTED else None
    return call.choose(reference.lightning_indexer_kernel, limit)(q, k, weights, starts, ends, topk)


def _attention_sample(s: Samples) -> dict[str, Any]:
    tensors = {"q": s.floats(5, 3, 40), "kv": s.floats(40, 40), "indices": _sample_lists(s), "sinks": s.floats(3)}
    return tensors | {"scale": 0.15, "v_dim": 24, "return_probs": True}


@operator(ATTENTION.kernels, _attention_sample, CUBE_TYPES, TOLERANCE, results="Any")
def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    v_dim: int = 512,
    sinks: Tensor | None = None,
    return_probs: bool = False,
) -> tuple[Tensor, ...]:
    """Attends from each query to the rows of `kv` that it lists, each of which is both a key and a value.

    Args:
        q: The queries, `[T, H, D]`.
        kv: The rows that all heads share, `[Tk, D]`, in the type of `q`.
        indices: Each query's rows, as integers `[T, K]` in any order. An index outside `[0, Tk)` is padding, and a
            repeat counts each time.
        scale: The factor of the logits `q @ row`.
        v_dim: How many of a row's first channels are also its value.
        sinks: A logit for each head, `[H]`, that adds to the softmax's denominator.
        return_probs: Whether to return the probabilities too.

    Returns:
        The output `[T, H, v_dim]`, and the log-sum-exp `[T, H]`, which includes the sink. With `return_probs`, also the
        probabilities summed over the heads, `[T, K]`. The last two are float32 and have no gradient.
    """
    op = "sparse_mla"
    call = Call(op, ATTENTION, q=q, kv=kv, indices=indices, sinks=sinks)
    scale, v_dim = check.number(op, "scale", scale), check.count(op, "v_dim", v_dim)
    if v_dim > q.shape[2]:
        raise ValueError(f"{op}: v_dim must be from 1 to the {q.shape[2]} channels, got {v_dim}")
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, kv, sinks))
    attend = call.choose(reference.sparse_mla_forward)
    out, lse, probs, _ = attend(q, kv, indices, sinks, scale, v_dim, bool(return_probs), trains)
    return (out, lse, probs) if return_probs else (out, lse)


@operator(
    LOSS.kernels,
    lambda s: (
        _indexer_sample(s, True)
        | {"indices": _sample_lists(s), "target": s.floats(5, 21, grad=False, through=torch.exp)}
    ),
    CUBE_TYPES,
    TOLERANCE,
)
def indexer_kl_loss(q: Tensor, k: Tensor, weights: Tensor, indices: Tensor, target: Tensor) -> Tensor:
    """Returns the indexer's loss, `KL(y || softmax(scores))` on each query's listed keys.

    The scores are those of `lightning_indexer`. A query with no keys, or whose target sums to zero, adds zero.

    Args:
        q: The indexer's queries, `[T, H, D]`.
        k: The indexer's keys, `[Tk, D]`, in the type of `q`.
        weights: Each head's weight, `[T, H]`.
        indices: Each query's keys, as integers `[T, K]`. An index outside `[0, Tk)` is padding.
        target: A constant `[T, K]`, such as the probabilities of `sparse_mla`. Scaled to sum to 1 over the listed keys,
            it is `y`.

    Returns:
        The mean over all `T` queries, as a float32 scalar.
    """
    call = Call("indexer_kl_loss", LOSS, q=q, k=k, weights=weights, indices=indices, target=target)
    return call.choose(reference.indexer_kl_loss_forward)(q, k, weights, indices, target)[0]


def _compression_sample(s: Samples) -> dict[str, Any]:
    tensors = {"kv": s.floats(45, 40), "gate": s.floats(45, 40), "position_bias": s.floats(4, 40)}
    return tensors | {"cu_seqlens": s.indices(0, 14, 17, 45), "overlap": True}


@operator(COMPRESSION.kernels, _compression_sample)
def compress_kv(
    kv: Tensor, gate: Tensor, position_bias: Tensor, cu_seqlens: Tensor, overlap: bool = False
) -> tuple[Tensor, Tensor]:
    """Pools each whole group of `r` tokens of a sequence as `sum(softmax(gate + position_bias) * kv)`.

    Each channel has its own softmax.

    Args:
        kv: The values, `[T, C]`.
        gate: Their logits, `[T, C]`.
        position_bias: A logit for each place in a group, `[r, C]`.
        cu_seqlens: The offsets of the `N` sequences, `[N + 1]`. They start at 0, and may end before the last token.
        overlap: Whether one softmax spans the last half of this group's channels and the first half of the previous
            group's in its sequence. The result is then `C / 2` wide.

    Returns:
        The groups in `T // r` rows, with zeros after the last, and the sequences' offsets among those rows.
    """
    op = "compress_kv"
    call = Call(op, COMPRESSION, kv=kv, gate=gate, position_bias=position_bias, cu_seqlens=cu_seqlens)
    if overlap and kv.shape[1] % 2 != 0:
        raise ValueError(f"{op}: with overlap the channels must be even, got {kv.shape[1]}")
    return call.choose(reference.compress_kv_forward)(kv, gate, position_bias, cu_seqlens, bool(overlap))
