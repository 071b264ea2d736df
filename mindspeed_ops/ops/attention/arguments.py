"""The arguments that dense and block-sparse attention share: their rules, and their checks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.samples import InPlace, Samples
from ..._core.tensors import Rule, Tensors, factors, floats, indices
from .bands import Scoring

# Of a sample call's results, against the reference.
TOLERANCE = 1e-2
# tanh comes from an exponential, so its absolute error grows with the cap.
MAX_SOFTCAP = 1000
SINKS = {"s_aux": floats("Hq")}
OFFSETS = {"cu_seqlens_q cu_seqlens_k": indices("N+1")}


def heads(queries: str, keys: str, names: str = "q k v") -> dict[str, Rule]:
    """The rules of q, k and v, from the axes that come before their heads."""
    q, k, v = names.split()
    return {
        q: factors(f"{queries},Hq,D", above_zero=("Hq", "D")),
        k: factors(f"{keys},Hk,D", like=q, above_zero=("Hk",)),
        v: factors(f"{keys},Hk,Dv", like=q),
    }


def saved(queries: str, lse: str, channels: str = "Dv", like: str = "q") -> dict[str, Rule]:
    """What a backward takes beside the forward's arguments."""
    float32 = dataclasses.replace(floats(lse), kernel_types=(torch.float32,))
    return {"out d_out residual": factors(f"{queries},Hq,{channels}", like=like), "lse d_lse": float32}


PACKED_RULES = heads("Tq", "Tk") | OFFSETS | SINKS | saved("Tq", "Hq,Tq")
PAGED_RULES = heads("Tq", "blocks,page") | OFFSETS | {"block_table": indices("N,pages")} | SINKS
CACHED_RULES = (
    heads("B,Lq", "rows,capacity", "q k_cache v_cache")
    | {
        "k": factors("B,Ln,Hk,D", like="q"),
        "v": factors("B,Ln,Hk,Dv", like="q"),
        "rotary_cos": floats("positions,pairs", above_zero=("positions", "pairs")),
        "rotary_sin": floats("positions,pairs", like="rotary_cos"),
        "cache_seqlens cache_batch_idx cache_leftpad": indices("B"),
        "block_table": indices("B,pages"),
    }
    | SINKS
)


def check_groups(call: Call) -> None:
    query_heads, key_heads = call.sizes["Hq"], call.sizes.get("Hk", 1)
    if query_heads % key_heads != 0:
        raise ValueError(
            f"{call.op}: the query heads must be a multiple of the key heads, got {query_heads} and {key_heads}"
        )


def scoring_of(call: Call, q: Tensor, scale: Any, causal: bool, window: Any, softcap: Any) -> Scoring:
    op = call.op
    check_groups(call)
    window = window.tolist() if isinstance(window, Tensor) else window
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"{op}: window_size must be a pair of integers, got {window!r}")
    left, right = (check.integer(op, "each side of window_size", side) for side in window)
    if left < -1 or right < -1:
        raise ValueError(f"{op}: each side of window_size must be -1 or more, got {window}")
    scale = check.optional_number(op, "softmax_scale", scale)
    # The scale is divided by it, in float32.
    cap, least = check.not_negative(op, "softcap", softcap), 1e-30 * max(1.0, abs(scale or 1.0))
    if cap != 0 and not least <= cap <= 1e30:
        raise ValueError(f"{op}: softcap must be zero, or from {least:g} to 1e+30, got {softcap}")
    return Scoring.of(q, scale, causal, (left, right), cap)


def dropout_of(op: str, dropout_p: Any) -> float:
    if not 0 <= (probability := check.number(op, "dropout_p", dropout_p)) < 1:
        raise ValueError(f"{op}: dropout_p must be from 0 up to 1, got {dropout_p}")
    return probability


def limit_of(call: Call, q: Tensor, scoring: Scoring, slopes: Tensor | None, dropout_p: float = 0.0) -> str | None:
    """Why no kernel takes these options, if none does."""
    if slopes is not None:
        shape = [call.sizes["N" if "N" in call.sizes else "B"], call.sizes["Hq"]]
        rank = check.rank(call.op, "alibi_slopes", slopes, ["Hq", "B,Hq"])
        if list(slopes.shape) != shape[-rank:] or slopes.device != q.device:
            got = f"{list(slopes.shape)} on {slopes.device}"
            raise ValueError(f"{call.op}: alibi_slopes must have shape {shape[1:]} or {shape} on {q.device}, got {got}")
        return "the kernels have no ALiBi"
    if scoring.softcap > MAX_SOFTCAP:
        return f"the kernels take a softcap up to {MAX_SOFTCAP}"
    return "the kernels have no dropout" if dropout_p > 0 else None


def beyond_the_kernels(slopes: Tensor | None, dropout_p: float = 0.0) -> dict[str, Any]:
    """The options that only a reference takes, if any is given."""
    return {} if slopes is None and dropout_p == 0 else {"slopes": slopes, "dropout_p": dropout_p}


def may_backpropagate(*tensors: Tensor | None) -> bool:
    """Whether a forward should keep what rounding takes from out. Under torch.func a tensor may not know."""
    tracked = any(tensor is not None and tensor.requires_grad for tensor in tensors)
    return torch.is_grad_enabled() and (tracked or torch._C._are_functorch_transforms_active())


class Options:
    """The checked options of a call that has a backward. `tensors` are the forward's first arguments."""

    def __init__(
        self,
        call: Call,
        tensors: tuple[Tensor | None, ...],
        dropout_p: Any,
        scale: Any,
        causal: bool,
        window: Any,
        softcap: Any,
        slopes: Tensor | None,
    ) -> None:
        first = cast(Tensor, tensors[0])
        scoring, dropout_p = scoring_of(call, first, scale, causal, window, softcap), dropout_of(call.op, dropout_p)
        self.limit = limit_of(call, first, scoring, slopes, dropout_p)
        self._arguments, self._keywords = (*tensors, *scoring), beyond_the_kernels(slopes, dropout_p)
        if "pages" not in call.sizes:
            self._keywords["keep_residual"] = may_backpropagate(*tensors)

    def run(self, forward: Callable[..., Any], return_attn_probs: bool) -> Tensor | tuple[Tensor, Tensor, Tensor]:
        """The third result is flash-attention's aid for testing dropout. Ours is empty."""
        out, lse, *_ = forward(*self._arguments, **self._keywords)
        return (out, lse, out.new_empty(0)) if return_attn_probs else out


def cached_call(op: str, table: Tensors, **arguments: Any) -> tuple[Call, Tensor | None]:
    """Checks a call on a cache. Also returns cache_seqlens as a tensor."""
    lengths = arguments["cache_seqlens"]
    if not isinstance(lengths, (Tensor, int, torch.SymInt, type(None))) and not hasattr(lengths, "__index__"):
        raise TypeError(f"{op}: cache_seqlens must be a tensor, got {type(lengths).__name__}; an integer serves too")
    call = Call(
        op, table, **{n: value for n, value in arguments.items() if n != "cache_seqlens" or isinstance(value, Tensor)}
    )
    needs = [
        ("k", "v"),
        ("v", "k"),
        ("k", "cache_seqlens"),
        ("rotary_cos", "rotary_sin"),
        ("rotary_sin", "rotary_cos"),
        ("rotary_cos", "k"),
    ]
    for name, needed in needs:
        if arguments[name] is not None and arguments[needed] is None:
            raise ValueError(f"{op}: {name} needs {needed}, which is None")
    sizes, is_paged, has_rows = (
        call.sizes,
        arguments["block_table"] is not None,
        arguments["cache_batch_idx"] is not None,
    )
    if is_paged and has_rows:
        raise ValueError(f"{op}: give block_table or cache_batch_idx, and not both")
    if not is_paged and not has_rows and sizes["rows"] < sizes["B"]:
        raise ValueError(f"{op}: the cache must have a row for each of the {sizes['B']} sequences, got {sizes['rows']}")
    if 2 * sizes.get("pairs", 0) > sizes["D"]:
        raise ValueError(f"{op}: rotary_cos must have at most {sizes['D'] // 2} columns, got {sizes['pairs']}")
    if lengths is None or isinstance(lengths, Tensor):
        return call, lengths
    capacity = sizes["capacity"] * sizes.get("pages", 1) - sizes.get("Ln", 0)
    if not 0 <= (length := check.integer(op, "cache_seqlens", lengths)) <= capacity:
        raise ValueError(
            f"{op}: cache_seqlens must lie between 0 and the {capacity} tokens that the new ones leave, got {length}"
        )
    return call, torch.full([sizes["B"]], length, dtype=torch.int64, device=arguments["q"].device)


def append(
    kernel: Callable[..., Tensor],
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor | None, Tensor | None],
    tables: tuple[Tensor | None, Tensor | None],
    places: tuple[Tensor | None, ...],
    scoring: Scoring,
    interleaved: bool,
) -> tuple[Tensor, int]:
    """Writes the new keys and values, if there are any. Returns q as rotated, and their count."""
    if new[0] is None:
        return q, 0
    advances = bool(scoring.left >= 0 or scoring.right >= 0)
    rotated = kernel(q, *caches, *new, *tables, *places, interleaved, advances)
    return q if tables[0] is None else rotated, new[0].shape[1]


def cached_sample(s: Samples) -> dict[str, Any]:
    def table(function: Callable[[Tensor], Tensor]) -> Tensor:
        return s.floats(160, 8, grad=False, through=function)

    return {
        "q": s.floats(2, 3, 4, 32, grad=False),
        "k_cache": InPlace(s.floats(6, 48, 2, 32, grad=False)),
        "v_cache": InPlace(s.floats(6, 48, 2, 32, grad=False)),
        "k": s.floats(2, 3, 2, 32, grad=False),
        "v": s.floats(2, 3, 2, 32, grad=False),
        "rotary_cos": table(torch.cos),
        "rotary_sin": table(torch.sin),
        "cache_seqlens": s.indices(130, 47),
        "block_table": s.indices([4, 0, 2], [1, 5, -1]),
        "causal": True,
    }


def packed_sample(s: Samples) -> dict[str, Any]:
    return {
        "q": s.floats(45, 4, 32),
        "k": s.floats(150, 2, 32),
        "v": s.floats(150, 2, 32),
        "cu_seqlens_q": s.indices(0, 20, 20, 45),
        "cu_seqlens_k": s.indices(0, 20, 23, 150),
        "max_seqlen_q": 25,
        "max_seqlen_k": 127,
        "causal": True,
    }
