"""Our attention as transformers calls an attention function. No layer waits for the device."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core import checks as check
from ..._core.context import CPContext
from ..._core.dispatch import choose_kernel
from ..._core.packing import can_look, refuse
from ...distributed import context_parallel_attention
from ...ops.attention.attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._choice import type_on_cube
from ._masks import NAME, KeyPattern

# Keywords that would change the result.
REFUSED = {"head_mask": None, "output_attentions": False}
# The widest head that the kernels take.
MOST_CHANNELS = 256
# A further channel of q and of a padded key. Both fit float16, and their product outweighs any real score.
HIDING = 1024.0, -1024.0


def _real_first(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Where each token goes so that the real ones come first, in their order, and the offsets of those."""
    real = mask.flatten()
    count = real.cumsum(0, dtype=torch.int32)
    index = torch.arange(real.shape[0], device=mask.device)
    return torch.where(real, count - 1, count[-1] + index - count), F.pad(count.view(mask.shape)[:, -1], (1, 0))


def _moved(x: Tensor, places: Tensor) -> Tensor:
    return x.new_empty(places.shape[0], *x.shape[2:]).index_copy(0, places, x.flatten(0, 1))


def _attend_padded(q: Tensor, k: Tensor, v: Tensor, real: tuple[Tensor, Tensor], options: dict[str, Any]) -> Any:
    (query_places, query_offsets), (key_places, key_offsets) = (_real_first(mask.to(q.device)) for mask in real)
    packed = (_moved(q, query_places), _moved(k, key_places), _moved(v, key_places))
    out: Any = flash_attn_varlen_func(*packed, query_offsets, key_offsets, q.shape[1], k.shape[1], **options)
    return out.index_select(0, query_places)


def _attend_around_holes(q: Tensor, k: Tensor, v: Tensor, real: tuple[Tensor, Tensor], options: dict[str, Any]) -> Any:
    """A window counts places, so the padding stays where it is, and a further channel hides it."""
    real_queries, real_keys = (mask.to(q.device)[:, :, None, None] for mask in real)
    channels = real_queries * HIDING[0], ~real_keys * HIDING[1]
    scale = q.shape[3] ** -0.5 if options["softmax_scale"] is None else options["softmax_scale"]
    q, k = (torch.cat([x, extra.to(x.dtype).expand(*x.shape[:3], 1)], 3) for x, extra in zip((q, k), channels))  # noqa: B905
    return flash_attn_func(q, k, v, **options | {"softmax_scale": scale})


def _attend_masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    """For a 4-D mask, which says all that is seen."""
    choose_kernel("flash_attn_func", q.device, "the kernels take no 4-D mask")
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    mask, scale, cap, sinks = mask[..., : k.shape[2]], options["softmax_scale"], options["softcap"], options["s_aux"]
    if mask.dtype != torch.bool:
        # The lowest float32 would round to -inf, and a row of those to NaN.
        mask = mask.clamp(min=max(torch.finfo(q.dtype).min, torch.finfo(mask.dtype).min)).to(q.dtype)
    mask = mask.to(q.device)
    if not cap and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, options["dropout_p"], scale=scale).transpose(1, 2)
    scores = (q @ k.mT).float() * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = cap * torch.tanh(scores / cap) if cap else scores
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], 3)
    weights = F.dropout(scores.softmax(3)[..., : k.shape[2]], options["dropout_p"])
    return (weights.to(v.dtype) @ v).transpose(1, 2)


def _with_bias(mask: KeyPattern | Tensor | None, bias: Tensor) -> Tensor:
    mask = mask.dense() if isinstance(mask, KeyPattern) else mask
    if mask is None:
        return bias
    return torch.where(mask, bias, torch.finfo(bias.dtype).min) if mask.dtype == torch.bool else mask + bias


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Any, Any], options: dict[str, Any]) -> Any:
    if isinstance(offsets[0], CPContext):
        check.unsupported(
            "context parallelism", {"attention_dropout": options.pop("dropout_p")}, {"attention_dropout": 0}
        )
        return context_parallel_attention(q[0], k[0], v[0], offsets[0], **options)
    packed = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), offsets[0].to(q.device), offsets[1].to(q.device))
    return flash_attn_varlen_func(*packed, q.shape[1], k.shape[1], **options)


def _attend_paged(q: Tensor, k: Tensor, v: Tensor, call: dict[str, Any], options: dict[str, Any]) -> Any:
    """Continuous batching decodes one token of each sequence, which its lengths count already."""
    q, k, v = (x.flatten(0, 1)[:, None] for x in (q, k, v))
    places = {
        "cache_seqlens": (call["cu_seq_lens_k"][: q.shape[0] + 1].diff() - 1).clamp(min=0),
        "block_table": call["block_table"][: q.shape[0]],
    }
    check.unsupported("attention on a paged cache", {"dropout": options.pop("dropout_p")}, {"dropout": 0})
    return flash_attn_with_kvcache(q, call["k_cache"], call["v_cache"], k, v, **places, **options)


def _attend_by_pattern(q: Tensor, k: Tensor, v: Tensor, pattern: KeyPattern, options: dict[str, Any]) -> Any:
    options = options | {"causal": pattern.causal, "window_size": pattern.window}
    can_hide = not options["softcap"] and q.shape[3] < MOST_CHANNELS and pattern.seen is not None
    holes = pattern.holes
    if holes is not None and not can_hide and not can_look(holes):
        refuse(holes, "in a compiled graph, this layer's sliding window takes padding at the ends of a row only")
        holes = None
    if pattern.lengths != (q.shape[1], k.shape[1]) or (holes is not None and not can_hide):
        return _attend_masked(q, k, v, pattern.dense(), options)
    if pattern.offsets is not None:
        return _attend_packed(q, k, v, (pattern.offsets, pattern.offsets), options)
    k, v = k[:, : pattern.seen], v[:, : pattern.seen]
    if pattern.real is None:
        return flash_attn_func(q, k, v, **options)
    return (_attend_padded if holes is None else _attend_around_holes)(q, k, v, pattern.real, options)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: KeyPattern | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]`, and returns `[B, S, Hq, Dv]` and no weights.

    A mask says all that is seen, as in eager attention. Only without one do the layer's own settings count.
    """
    check.unsupported(f'attn_implementation="{NAME}"', kwargs, REFUSED)
    # Under autocast, a norm or the rotary embedding may have left some in float32.
    q, k, v = (x.transpose(1, 2).to(type_on_cube(value, None)) for x in (query, key, value))
    options: dict[str, Any] = {
        "dropout_p": dropout,
        "softmax_scale": scaling,
        "causal": getattr(module, "is_causal", True) if is_causal is None else is_causal,
        "window_size": (sliding_window - 1,) * 2 if sliding_window else (-1, -1),
        "softcap": softcap or 0.0,
        "s_aux": s_aux,
    }
    offsets: Any = kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")
    if not isinstance(attention_mask, Tensor):
        # Sparse attention names its keys so, and in a 4-D mask too.
        check.unsupported(f'attn_implementation="{NAME}"', kwargs, {"indices": None})
    if kwargs.get("position_bias") is not None:
        attention_mask = _with_bias(attention_mask, kwargs["position_bias"])
    if kwargs.get("block_table") is not None and offsets[1] is not None:
        out = _attend_paged(q, k, v, kwargs, options)
    elif isinstance(attention_mask, KeyPattern):
        out = _attend_by_pattern(q, k, v, attention_mask, options)
    elif attention_mask is not None:
        if attention_mask.dim() != 4:
            raise ValueError(
                f'attn_implementation="{NAME}" takes a mask that transformers has made, or a 4-D one, '
                f"and this {type(module).__name__} gives one of shape {list(attention_mask.shape)}"
            )
        out = _attend_masked(q, k, v, attention_mask, options)
    elif offsets[0] is not None and offsets[1] is not None:
        out = _attend_packed(q, k, v, offsets, options)
    else:
        out = flash_attn_func(q, k, v, **options)
    return out.reshape(*q.shape[:2], *out.shape[-2:]).contiguous(), None
