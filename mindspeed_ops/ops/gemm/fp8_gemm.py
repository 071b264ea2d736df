"""DeepGEMM's FP8 GEMMs. A factor is a pair of FP8 values and their scales, and a transposed one has both transposed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call, call_kernel_as
from ..._core.fp8 import (
    BLOCK,
    check_scales,
    depth_per_word,
    fp8_bytes,
    fp8_scales,
    rows_per_scale,
    sample_pair,
    sample_scales,
    sample_values,
    unpair,
)
from ..._core.indices import ceil_div, entries, readable
from ..._core.operators import Function, operator
from ..._core.samples import InPlace, Samples
from ..._core.tensors import Rule, Tensors, floats, indices
from . import fp8_gemm_reference as reference

# Each value times its scale is rounded to bfloat16.
TOLERANCE = 4e-3


def _product(a: str, b: str, d: str, **others: Rule) -> dict[str, Rule]:
    def scales(layout: str, suffix: str) -> Rule:
        return fp8_scales(",".join(size if size == "G" else size + suffix for size in layout.split(",")))

    factors = {"a": fp8_bytes(a), "sfa": scales(a, "a"), "b": fp8_bytes(b), "sfb": scales(b, "b")}
    return {**factors, "d": floats(d), **others}


def _plain(layout: str) -> dict[str, Rule]:
    return _product("K,M" if layout[0] == "t" else "M,K", "N,K" if layout[1] == "t" else "K,N", "M,N", c=floats("M,N"))


def _by_depth(a: str, sfa: str, b: str, sfb: str) -> dict[str, Rule]:
    rules = {"a": fp8_bytes(a), "sfa": fp8_scales(sfa), "b": fp8_bytes(b), "sfb": fp8_scales(sfb)}
    return rules | {"d c": floats("G,M,N"), "ks_tensor": indices("G")}


# The kernels take each factor as [(G,) M or N, K], as a view, and read it without a copy.
PLAIN = {layout: Tensors(_plain(layout), ["fp8_gemm"] * (layout == "nt")) for layout in ("nt", "nn", "tn", "tt")}
SPLIT_HEADS = Tensors(_product("M,K", "N,K", "M,W"), ["fp8_gemm_split_heads"])
INDEXED = {
    "nt": Tensors(_product("M,K", "G,N,K", "M,N", m_indices=indices("M")), ["fp8_gemm_indexed"]),
    "nn": Tensors(_product("M,K", "G,K,N", "M,N", m_indices=indices("M"))),
}
MASKED = Tensors(_product("G,M,K", "G,N,K", "G,M,N", masked_m=indices("G")), ["fp8_gemm_masked"])
BY_DEPTH_KERNELS = Tensors(_by_depth("M,K", "M,Ka", "N,K", "N,Kb"), ["fp8_gemm_by_depth"]).kernels
BY_DEPTH = Tensors(_by_depth("K,M", "Ka,M", "K,N", "Kb,N"))
BY_DEPTH_FLAT = Tensors(_by_depth("MK", "M,Ka", "NK", "N,Kb"), ["fp8_gemm_by_depth_flat"])


def _factors(
    op: str, table: Tensors, layout: str, a: Any, b: Any, recipe: Sequence[int] | None, **others: Any
) -> tuple[Call, tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Checks a call, and gives its factors as the kernels take them."""
    (a, sfa), (b, sfb) = unpair(op, "a", a), unpair(op, "b", b)
    call = Call(op, table, a=a, sfa=sfa, b=b, sfb=sfb, **others)
    m, n, k = call.sizes["M"], call.sizes["N"], call.sizes["K"]
    transposes_a, transposes_b = layout[0] == "t", layout[1] == "n"
    check_scales(op, "sfa", sfa, m, ceil_div(k, depth_per_word(sfa)), transposes_a)
    check_scales(
        op, "sfb", sfb, ceil_div(n, rows_per_scale(op, recipe, sfb)), ceil_div(k, depth_per_word(sfb)), transposes_b
    )
    return call, (a.mT, sfa.mT) if transposes_a else (a, sfa), (b.mT, sfb.mT) if transposes_b else (b, sfb)


def _gemm(layout: str, a: Any, b: Any, d: Tensor, c: Tensor | None, recipe: Sequence[int] | None) -> None:
    op = f"fp8_gemm_{layout}"
    call, a, b = _factors(op, PLAIN[layout], layout, a, b, recipe, d=d, c=c)
    call_kernel_as({"fp8_gemm": op}, call.choose(reference.fp8_gemm), *a, *b, d, None if c is d else c, c is d)


def _gemm_sample(layout: str) -> Callable[[Samples], dict[str, Any]]:
    return lambda s: {
        "a": sample_pair(s, 150, 20, tile=(BLOCK, 1)) if layout[0] == "t" else sample_pair(s, 20, 150),
        "b": sample_pair(s, *((140, 150) if layout[1] == "t" else (150, 140)), tile=(BLOCK, BLOCK)),
        "d": InPlace(s.floats(20, 140, grad=False)),
        "c": s.floats(20, 140, dtype=torch.float32, grad=False) if layout[0] == "t" else None,
    }


def _operator(kernels: Sequence[str], sample: Any) -> Callable[[Function], Function]:
    return operator(kernels, sample, tolerance=TOLERANCE, overwrites=("d",))


@_operator(PLAIN["nt"].kernels, _gemm_sample("nt"))
def fp8_gemm_nt(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Computes `d = c + a @ b.T` for FP8 matrices with block scales.

    Args:
        a: The values, `[M, K]`, and their scales, one for each 1x128 tile.
        b: The values, `[N, K]`, and their scales, by default one for each 128x128 tile.
        d: Receives the result, `[M, N]`, in any float type.
        c: An optional addend, `[M, N]`. It may be `d`.
        recipe: `(1, 1, 128)` if `b` has a scale for each 1x128 tile.
        compiled_dims: Has no effect.
        disable_ue8m0_cast: Has no effect, because float32 scales are always used as given.
    """
    _gemm("nt", a, b, d, c, recipe)


@_operator(PLAIN["nt"].kernels, _gemm_sample("nn"))
def fp8_gemm_nn(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Computes `d = c + a @ b` for `a [M, K]` and `b [K, N]`. See `fp8_gemm_nt`."""
    _gemm("nn", a, b, d, c, recipe)


@_operator(PLAIN["nt"].kernels, _gemm_sample("tn"))
def fp8_gemm_tn(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Computes `d = c + a.T @ b` for `a [K, M]` and `b [K, N]`. See `fp8_gemm_nt`."""
    _gemm("tn", a, b, d, c, recipe)


@_operator(PLAIN["nt"].kernels, _gemm_sample("tt"))
def fp8_gemm_tt(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Computes `d = c + a.T @ b.T` for `a [K, M]` and `b [N, K]`. See `fp8_gemm_nt`."""
    _gemm("tt", a, b, d, c, recipe)


def _integers(op: str, name: str, values: Any) -> list[int]:
    if not isinstance(values, (tuple, list)):
        raise TypeError(f"{op}: {name} must be a list of integers, got {type(values).__name__}")
    return [check.integer(op, f"each of {name}", value) for value in values]


def _skip_sample(s: Samples) -> dict[str, Any]:
    return {
        "a": sample_pair(s, 20, 150),
        "b": sample_pair(s, 140, 150),
        "d": InPlace(s.floats(20, 160, grad=False)),
        "head_splits": (32, 10, 38),
        "recipe": (1, 1, BLOCK),
    }


@_operator(SPLIT_HEADS.kernels, _skip_sample)
def fp8_gemm_nt_skip_head_mid(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Computes `fp8_gemm_nt`, and leaves a gap in the middle of each head of the result.

    Args:
        head_splits: `(left, mid, right)`. Each `left + right` columns of the product are one head. In `d`, its two
            parts are `mid` columns apart, and those columns are not changed.
    """
    op = "fp8_gemm_nt_skip_head_mid"
    call, a, b = _factors(op, SPLIT_HEADS, "nt", a, b, recipe, d=d)
    splits, n = _integers(op, "head_splits", head_splits), call.sizes["N"]
    if len(splits) != 3 or min(splits) < 0 or splits[0] + splits[2] == 0 or n % (splits[0] + splits[2]) != 0:
        raise ValueError(
            f"{op}: head_splits must be (left, mid, right), where left + right divides the {n} rows of b, "
            f"got {head_splits}"
        )
    if call.sizes["W"] != (width := n // (splits[0] + splits[2]) * sum(splits)):
        raise ValueError(f"{op}: d must have shape [{call.sizes['M']}, {width}], got {list(d.shape)}")
    call.choose(reference.fp8_gemm_split_heads)(*a, *b, d, *splits)


def _indexed(layout: str, a: Any, b: Any, d: Tensor, m_indices: Tensor, recipe: Sequence[int] | None) -> None:
    op = f"m_grouped_fp8_gemm_{layout}_contiguous"
    call, a, b = _factors(op, INDEXED[layout], layout, a, b, recipe, d=d, m_indices=m_indices)
    call_kernel_as({"fp8_gemm_indexed": op}, call.choose(reference.fp8_gemm_indexed), *a, *b, d, m_indices)


def _indexed_sample(*b: int) -> Callable[[Samples], dict[str, Any]]:
    return lambda s: {
        "a": sample_pair(s, 30, 150),
        "b": sample_pair(s, 3, *b, tile=(BLOCK, BLOCK)),
        "d": InPlace(s.floats(30, 50, grad=False)),
        "m_indices": s.indices(*[2] * 17, *[-1] * 3, *[0] * 10),
    }


@_operator(INDEXED["nt"].kernels, _indexed_sample(50, 150))
def m_grouped_fp8_gemm_nt_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    m_indices: Tensor,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Computes `m_grouped_bf16_gemm_nt_contiguous` for FP8 factors, which are given as in `fp8_gemm_nt`."""
    _indexed("nt", a, b, d, m_indices, recipe)


@_operator(INDEXED["nt"].kernels, _indexed_sample(150, 50))
def m_grouped_fp8_gemm_nn_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    m_indices: Tensor,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """Computes `m_grouped_fp8_gemm_nt_contiguous` for a `b` of shape `[G, K, N]`."""
    _indexed("nn", a, b, d, m_indices, recipe)


def _masked_sample(s: Samples) -> dict[str, Any]:
    return {
        "a": sample_pair(s, 3, 20, 150),
        "b": sample_pair(s, 3, 50, 150, tile=(BLOCK, BLOCK)),
        "d": InPlace(s.floats(3, 20, 50, grad=False)),
        "masked_m": s.indices(17, 0, 1),
        "expected_m": 6,
    }


@_operator(MASKED.kernels, _masked_sample)
def m_grouped_fp8_gemm_nt_masked(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    max_block_n: int = 256,
    enable_overlap: bool = False,
    signal: Tensor | None = None,
) -> None:
    """Computes `m_grouped_bf16_gemm_nt_masked` for FP8 factors, which are given as in `fp8_gemm_nt`.

    `enable_overlap=True` is refused, and `max_block_n` and `signal` have no effect.
    """
    op = "m_grouped_fp8_gemm_nt_masked"
    call, a, b = _factors(op, MASKED, "nt", a, b, recipe, d=d, masked_m=masked_m)
    check.unsupported(op, {"enable_overlap": enable_overlap}, {"enable_overlap": False})
    call.choose(reference.fp8_gemm_masked)(*a, *b, d, masked_m)


def _k_grouped(
    flat: bool, a: Any, b: Any, d: Tensor, ks: Any, ks_tensor: Tensor, c: Tensor | None, recipe: Sequence[int]
) -> None:
    op = f"k_grouped_fp8_gemm_{'nt' if flat else 'tn'}_contiguous"
    (a, sfa), (b, sfb), ks = unpair(op, "a", a), unpair(op, "b", b), _integers(op, "ks", ks)
    call = Call(op, BY_DEPTH_FLAT if flat else BY_DEPTH, a=a, sfa=sfa, b=b, sfb=sfb, d=d, c=c, ks_tensor=ks_tensor)
    if rows_per_scale(op, recipe, sfb) != 1:
        raise ValueError(f"{op}: recipe must be (1, 1, 128), got {recipe!r}")
    if len(ks) != call.sizes["G"] or any(k < 0 or k % BLOCK != 0 for k in ks):
        raise ValueError(f"{op}: ks must be a multiple of 128 for each of the {call.sizes['G']} groups, got {ks}")
    if readable(ks_tensor) and entries(ks_tensor) != ks:
        raise ValueError(f"{op}: ks_tensor must hold ks, which is {ks}, got {ks_tensor.tolist()}")
    for name, values, scales, rows in (("a", a, sfa, call.sizes["M"]), ("b", b, sfb, call.sizes["N"])):
        shape = [sum(ks) * rows] if flat else [sum(ks), rows]
        if list(values.shape) != shape:
            raise ValueError(f"{op}: {name} must have shape {shape} for these ks, got {list(values.shape)}")
        check_scales(op, f"sf{name}", scales, rows, sum([ceil_div(k, depth_per_word(scales)) for k in ks]), not flat)
    rest = (d, ks, None if c is d else c, c is d)
    if flat:
        call.choose(reference.fp8_gemm_by_depth_flat)(a, sfa, b, sfb, *rest)
    else:
        call.choose(reference.fp8_gemm_by_depth)(a.t(), sfa.t(), b.t(), sfb.t(), *rest)


def _k_grouped_sample(flat: bool) -> Callable[[Samples], dict[str, Any]]:
    def factor(s: Samples, rows: int) -> tuple[Tensor, Tensor]:
        if flat:
            return sample_values(s, 384 * rows), sample_scales(s, rows, 3)
        return sample_pair(s, 384, rows, tile=(BLOCK, 1))

    return lambda s: {
        "a": factor(s, 20),
        "b": factor(s, 50),
        "d": InPlace(s.floats(3, 20, 50, grad=False)),
        "ks": [256, 0, 128],
        "ks_tensor": s.indices(256, 0, 128),
        "c": s.floats(3, 20, 50, dtype=torch.float32, grad=False),
    }


@_operator(BY_DEPTH_KERNELS, _k_grouped_sample(False))
def k_grouped_fp8_gemm_tn_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    ks: Sequence[int],
    ks_tensor: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
) -> None:
    """Computes `d[g] = c[g] + a_g.T @ b_g` for FP8 factors whose rows are split into groups.

    Args:
        a: The values, `[sum(ks), M]`, and their scales, one for each 128x1 tile. Packed int32 scales start a new word
            for each group.
        b: The values, `[sum(ks), N]`, and their scales likewise.
        d: Receives the results, `[G, M, N]`.
        ks: The number of rows in each group. Each is a multiple of 128.
        ks_tensor: The same numbers as a tensor.
        c: An optional addend. It may be `d`.
    """
    _k_grouped(False, a, b, d, ks, ks_tensor, c, recipe)


@_operator(BY_DEPTH_FLAT.kernels, _k_grouped_sample(True))
def k_grouped_fp8_gemm_nt_contiguous(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    ks: Sequence[int],
    ks_tensor: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = (1, 1, 128),
    compiled_dims: str = "mn",
) -> None:
    """Computes `d[g] = c[g] + a_g @ b_g.T`, with the other arguments of `k_grouped_fp8_gemm_tn_contiguous`.

    Args:
        a: Flat values that hold each group's `[M, ks[g]]` in turn, and the scales, `[M, sum(ks) / 128]`.
        b: Flat values that hold each group's `[N, ks[g]]` in turn, and the scales, `[N, sum(ks) / 128]`.
    """
    _k_grouped(True, a, b, d, ks, ks_tensor, c, recipe)
