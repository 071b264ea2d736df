"""DeepGEMM's three contractions of 16-bit tensors, on the GEMM."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call
from ..._core.operators import operator
from ..._core.samples import InPlace, Samples
from ..._core.tensors import CUBE_TYPES, Tensors, floats
from . import gemm_reference as reference
from .gemm import product_rules

SUMMED = "bmk,bnk->mn"
TABLES = {
    SUMMED: Tensors(product_rules("G,M,K", "G,N,K", "M,N") | {"c": floats("M,N")}),
    "bhr,hdr->bhd": Tensors(product_rules("M,G,K", "G,N,K", "M,G,N")),
    "bhd,hdr->bhr": Tensors(product_rules("M,G,K", "G,K,N", "M,G,N"), kernels=["gemm_heads"]),
}
SUMMED_KERNELS = Tensors(product_rules("G,M,K", "G,K,N", "M,N") | {"c": floats("M,N")}, ["gemm_summed"]).kernels


def _sample(s: Samples) -> dict[str, Any]:
    return {
        "expr": "bhr,hdr->bhd",
        "a": s.floats(20, 3, 40, grad=False),
        "b": s.floats(3, 50, 40, grad=False),
        "d": InPlace(s.floats(20, 3, 50, grad=False)),
    }


@operator((*SUMMED_KERNELS, "gemm_heads"), _sample, CUBE_TYPES, overwrites=("d",))
def einsum(expr: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, use_cublaslt: bool = False) -> None:
    """Writes one of DeepGEMM's three contractions into `d`. Strided operands are read without a copy.

    Args:
        expr: `"bmk,bnk->mn"`, `"bhr,hdr->bhd"` or `"bhd,hdr->bhr"`.
        a: The first operand.
        b: The second operand.
        d: Receives the result.
        c: An optional addend, for the first expression only. It may be `d`.
        use_cublaslt: Has no effect.
    """
    op = "einsum"
    check.one_of(op, "expr", expr, list(TABLES))
    if expr != SUMMED and c is not None:
        raise ValueError(f"{op}: only {SUMMED!r} takes a c, got one for {expr!r}")
    call = Call(op, TABLES[expr], a=a, b=b, d=d, **({"c": c} if expr == SUMMED else {}))
    if expr == SUMMED:
        call.choose(reference.gemm_summed)(a, b.mT, d, None if c is d else c, c is d)
    else:
        call.choose(reference.gemm_heads)(a, b.mT if expr == "bhr,hdr->bhd" else b, d)
