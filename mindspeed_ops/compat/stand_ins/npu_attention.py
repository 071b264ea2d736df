"""torch_npu's fused attention and its gradient. Each raises NoKernelError for a call that is left to torch_npu."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as check
from ..._core.dispatch import Call, NoKernelError
from ...ops.attention import arguments, attention

OP = "npu_fusion_attention"
UNBOUNDED = 2**31 - 1
# CANN stores each of a row's statistics this many times.
COPIES = 8
# The maximum of a row that sees no key. Ring attention subtracts one maximum from another, so it must be finite.
LEAST = torch.finfo(torch.float32).min
LAYOUTS = {"SBH": "S,B,H", "BSH": "B,S,H", "BSND": "B,S,N,D", "BNSD": "B,N,S,D", "TND": "T,N,D"}
CAUSAL_FROM_THE_START, CAUSAL_FROM_THE_END, BAND = 2, 3, 4


def _to_device(values: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory does not wait for the device."""
    return values if device.type == "cpu" else values.pin_memory().to(device, non_blocking=True)


def _lengths(totals: Sequence[int] | None, tokens: int) -> list[int]:
    if totals is None or isinstance(totals, Tensor):
        raise NoKernelError
    lengths = [end - start for start, end in itertools.pairwise([0, *map(operator.index, totals)])]
    if not lengths or min(lengths) < 0 or sum(lengths) != tokens:
        raise NoKernelError
    return lengths


class _Layout:
    """Takes a call's tensors to our layout, `[B, S, N, D]` or `[T, N, D]`, and its results back."""

    def __init__(
        self, name: str, heads: int, query: Tensor, key: Tensor, value: Tensor, totals: Sequence[Any], statistics: str
    ) -> None:
        check.one_of(OP, "input_layout", name, tuple(LAYOUTS))
        check.one_of(OP, "softmax_layout", statistics, ("", "TND") if name == "TND" else ("",))
        for tensor in (query, key, value):
            check.rank(OP, "each of query, key and value", tensor, [LAYOUTS[name]])
        self.name, self.heads, self._has_tokens_first = name, check.count(OP, "head_num", heads), statistics == "TND"
        self._batch = query.shape[1 if name == "SBH" else 0]
        if not (query.numel() and key.numel()):
            raise NoKernelError
        if name in ("SBH", "BSH"):
            key_heads = key.shape[2] * heads // query.shape[2]
            is_whole = key_heads and query.shape[2] * key_heads == key.shape[2] * heads
            if not is_whole or query.shape[2] % heads or value.shape[2] % key_heads:
                raise NoKernelError
            if name == "SBH" and not query.shape[1] == key.shape[1] == value.shape[1]:
                raise NoKernelError
        elif query.shape[name.index("N")] == heads:
            key_heads = key.shape[name.index("N")]
        else:
            raise NoKernelError
        self.qkv = self.ours(query, heads), self.ours(key, key_heads), self.ours(value, key_heads)
        if name == "TND":
            self.queries, self.keys = _lengths(totals[0], len(query)), _lengths(totals[1], len(key))
        elif any(each is not None and len(each) for each in totals):
            raise NoKernelError
        else:
            self.queries, self.keys = [self.qkv[0].shape[1]], [self.qkv[1].shape[1]]

    def ours(self, x: Tensor, heads: int) -> Tensor:
        if self.name == "SBH":
            # The batch counts as more heads, so neither an input nor the result is copied.
            return x.reshape(1, len(x), self._batch * heads, -1)
        if self.name == "BSH":
            return torch.unflatten(x, 2, (heads, -1))
        return x.transpose(1, 2) if self.name == "BNSD" else x

    def theirs(self, x: Tensor) -> Tensor:
        if self.name == "SBH":
            x = x.reshape(x.shape[1], self._batch, -1)
        elif self.name == "BSH":
            x = x.flatten(2)
        return (x.transpose(1, 2) if self.name == "BNSD" else x).contiguous()

    def offsets(self) -> tuple[Tensor, Tensor]:
        """`cu_seqlens` of the queries and of the keys."""
        if len(self.queries) != len(self.keys):
            raise NoKernelError
        totals = [[0, *itertools.accumulate(lengths)] for lengths in (self.queries, self.keys)]
        both = _to_device(torch.tensor(totals, dtype=torch.int32, device="cpu"), self.qkv[0].device)
        return both[0], both[1]

    def window(self, mask: Tensor | None, mode: int, before: int, after: int) -> tuple[int, int]:
        """In these modes the mask is a fixed triangle, which says nothing that the mode does not."""
        if mask is None:
            return -1, -1
        if mode == CAUSAL_FROM_THE_END or (mode == CAUSAL_FROM_THE_START and self.queries == self.keys):
            return -1, 0
        if mode != BAND or before < 0 or after < 0:
            raise NoKernelError
        return -1 if before >= max(self.keys) else before, -1 if after >= max(self.queries) else after

    def _places(self) -> Tensor:
        """Where each entry of our lse `[N, T]` lies among CANN's, which are `[N, length]` for each sequence in turn."""
        device, tokens = self.qkv[0].device, sum(self.queries)
        lengths = torch.tensor(self.queries, device="cpu")
        spans = torch.stack([lengths.cumsum(0) - lengths, lengths])
        start, length = _to_device(spans.repeat_interleave(lengths, 1, output_size=tokens), device)
        first: Tensor = torch.arange(tokens, device=device) + start * (self.heads - 1)
        return torch.flatten(first + torch.arange(self.heads, device=device)[:, None] * length)

    def statistic_shape(self) -> tuple[int, ...]:
        return (sum(self.queries), self.heads) if self.name == "TND" else (self._batch, self.heads, self.queries[0])

    def their_statistic(self, lse: Tensor) -> Tensor:
        if self._has_tokens_first:
            lse = lse.t()
        elif len(self.queries) > 1:
            lse = lse.new_empty(lse.numel()).index_copy_(0, self._places(), lse.flatten())
        # MindSpeed-MM frees and refills its storage, so it cannot be an expanded view.
        return lse.reshape(self.statistic_shape()).unsqueeze(-1).expand(*self.statistic_shape(), COPIES).contiguous()

    def our_statistic(self, lse: Tensor) -> Tensor:
        if self._has_tokens_first:
            return lse.t().contiguous()
        if self.name != "TND":
            return lse.reshape(len(self.qkv[0]), -1, self.queries[0])
        return (lse.flatten().index_select(0, self._places()) if len(self.queries) > 1 else lse).reshape(self.heads, -1)


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNBOUNDED,
    next_tockens: int = UNBOUNDED,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """A row's maximum is given as its lse, and so its sum is 1. The last four results serve dropout."""
    if keep_prob != 1 or any(each is not None for each in (pse, padding_mask, prefix, sink, dropout_mask)):
        raise NoKernelError
    layout = _Layout(input_layout, head_num, query, key, value, (actual_seq_qlen, actual_seq_kvlen), softmax_layout)
    options: dict[str, Any] = {
        "softmax_scale": check.number(OP, "scale", scale),
        "window_size": layout.window(atten_mask, sparse_mode, pre_tockens, next_tockens),
        "return_attn_probs": True,
    }
    if input_layout == "TND":
        sequences: tuple[Any, ...] = (*layout.offsets(), max(layout.queries), max(layout.keys))
        out, lse, spare = attention.flash_attn_varlen_func(*layout.qkv, *sequences, **options)
    else:
        out, lse, spare = attention.flash_attn_func(*layout.qkv, **options)
    maxima = layout.their_statistic(lse.detach().clamp(min=LEAST))
    return layout.theirs(out), maxima, torch.ones_like(maxima), spare, 0, 0, 0


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_max: Tensor | None = None,
    softmax_sum: Tensor | None = None,
    softmax_in: Tensor | None = None,
    attention_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = UNBOUNDED,
    next_tockens: int = UNBOUNDED,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The statistics may be CANN's, or ring attention's over more keys than these. The last two results are empty."""
    if keep_prob != 1 or any(each is not None for each in (pse, padding_mask, prefix, sink)):
        raise NoKernelError
    layout = _Layout(input_layout, head_num, query, key, value, (actual_seq_qlen, actual_seq_kvlen), softmax_layout)
    window = layout.window(atten_mask, sparse_mode, pre_tockens, next_tockens)
    if softmax_max is None or softmax_sum is None or attention_in is None:
        raise NoKernelError
    out_shape = (*query.shape[:-1], value.shape[-1] * query.shape[-1] // key.shape[-1])
    if not (softmax_max.shape == softmax_sum.shape == (*layout.statistic_shape(), COPIES)):
        raise NoKernelError
    if not dy.shape == attention_in.shape == out_shape:
        raise NoKernelError
    lse = softmax_max[..., 0] + softmax_sum[..., 0].log()
    lse = layout.our_statistic(lse.masked_fill(lse <= LEAST, -torch.inf))
    q, k, v = layout.qkv
    offsets = layout.offsets() if input_layout == "TND" else None
    if offsets:
        packing = {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
        call = Call("flash_attn_varlen_func", attention.PACKED, q=q, k=k, v=v, **packing)
    else:
        call = Call("flash_attn_func", attention.BATCHED, q=q, k=k, v=v)
    scoring = arguments.scoring_of(call, q, check.number(OP, "scale_value", scale_value), False, window, 0.0)
    if not call.has_kernel():
        raise NoKernelError
    saved = layout.ours(dy, head_num), layout.ours(attention_in, head_num), lse
    dq, dk, dv = attention.gradients_from_results(*saved, q, k, v, scoring, offsets)
    return layout.theirs(dq), layout.theirs(dk), layout.theirs(dv), query.new_empty(0), lse.new_empty(0)
