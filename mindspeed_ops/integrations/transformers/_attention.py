"""Our attention as an `attn_implementation` of transformers. No layer waits for the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ... import _checks as check
from ..._dispatch import choose_kernel
from ...ops.attention import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from ._choice import type_on_cube
from ._packing import padded_offsets

# With "flash" in it, transformers would import flash-attention.
NAME = "mindspeed_ops"
# Keywords that would change the result.
REFUSED = {"position_bias": None, "head_mask": None}
# The parts of transformers' mask functions that the kernels' own options and the positions stand for.
PLAIN_MASKS = {
    "and_masks",
    "causal_mask_function",
    "bidirectional_mask_function",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
}


def register() -> None:
    """After this, a model of transformers takes `attn_implementation="mindspeed_ops"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, attention_mask_for)


def _parts_of(mask_function: Callable[..., Any]) -> set[str]:
    """transformers composes a mask from closures, and says nowhere else what went into it."""
    parts = {getattr(mask_function, "__qualname__", "").partition(".")[0]}
    for cell in getattr(mask_function, "__closure__", None) or ():
        held = cell.cell_contents
        for inner in filter(callable, held if isinstance(held, tuple) else [held]):
            parts |= _parts_of(inner)
    return parts


def attention_mask_for(**call: Any) -> Tensor | None:
    """None, or which keys are real as `[B, keys seen]`. A pattern that the kernels lack gets a whole 4-D mask."""
    from transformers.masking_utils import sdpa_mask

    is_compiling = torch.compiler.is_compiling()
    parts = set() if is_compiling else _parts_of(call["mask_function"])
    if call.get("use_vmap") or not parts <= PLAIN_MASKS:
        whole: Tensor = sdpa_mask(**call | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})
        return whole
    mask: Tensor | None = call.get("attention_mask")
    keys, positions = call["kv_length"], call.get("cache_position")
    queries = call["q_length"] if positions is None else positions.shape[0]
    if mask is not None:
        mask = mask[:, -keys:]
        return None if mask.shape[1] == keys and not is_compiling and mask.all() else mask
    if queries == keys or "allow_is_bidirectional_skip" in call:
        return None
    # A static cache has room for more keys than it has seen.
    seen = int(call.get("q_offset", 0) if positions is None else positions[0]) + queries - call.get("kv_offset", 0)
    device = call["device"] if positions is None else positions.device
    return None if seen >= keys else torch.ones(call["batch_size"], seen, dtype=torch.bool, device=device)


def _real_first(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Where each token goes so that the real ones come first, in their order, and the offsets of those."""
    real = mask.flatten()
    count = real.cumsum(0, dtype=torch.int32)
    index = torch.arange(real.shape[0], device=mask.device)
    return torch.where(real, count - 1, count[-1] + index - count), F.pad(count.view(mask.shape)[:, -1], (1, 0))


def _moved(x: Tensor, places: Tensor) -> Tensor:
    return x.new_empty(places.shape[0], *x.shape[2:]).index_copy(0, places, x.flatten(0, 1))


def _attend_padded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> Any:
    (batch, queries), keys = q.shape[:2], mask.shape[1]
    # Queries that have a place among the keys are the last of them. Those of cross-attention are all real.
    has_place = options["causal"] or options["window_size"] != (-1, -1)
    query_places, query_offsets = _real_first(mask[:, -queries:] if has_place else mask.new_ones(batch, queries))
    key_places, key_offsets = _real_first(mask)
    packed = (_moved(q, query_places), _moved(k[:, :keys], key_places), _moved(v[:, :keys], key_places))
    out: Any = flash_attn_varlen_func(*packed, query_offsets, key_offsets, queries, keys, **options)
    return out.index_select(0, query_places)


def _offsets_of(positions: Tensor, batch: int) -> Tensor:
    """A sequence starts with each row, and wherever the position does not rise. Empty ones fill up a fixed size."""
    return padded_offsets(F.pad(positions.expand(batch, -1).diff() < 1, (1, 0), value=True).flatten())


def _attend_masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: dict[str, Any]) -> Tensor:
    """For a 4-D mask, which says all that is seen."""
    choose_kernel("flash_attn_func", q.device, "the kernels take no 4-D mask")
    q, k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    mask, scale, cap, sinks = mask[..., : k.shape[2]], options["softmax_scale"], options["softcap"], options["s_aux"]
    if mask.dtype != torch.bool:
        mask = mask.to(q.dtype)
    if not cap and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, options["dropout_p"], scale=scale).transpose(1, 2)
    scores = (q @ k.mT).float() * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = cap * torch.tanh(scores / cap) if cap else scores
    scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], 3)
    weights = F.dropout(scores.softmax(3)[..., : k.shape[2]], options["dropout_p"])
    return (weights.to(v.dtype) @ v).transpose(1, 2)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]`, and returns `[B, S, Hq, Dv]` and no weights."""
    check.unsupported(f'attn_implementation="{NAME}"', kwargs, REFUSED)
    # Under autocast, a norm or the rotary embedding may have left some in float32.
    q, k, v = (x.transpose(1, 2).to(type_on_cube(value, None)) for x in (query, key, value))
    (batch, queries), keys = q.shape[:2], k.shape[1]
    window = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window or (-1, -1)
    options: dict[str, Any] = {
        "dropout_p": dropout,
        "softmax_scale": scaling,
        "causal": getattr(module, "is_causal", True) if is_causal is None else is_causal,
        "window_size": tuple(window),
        "softcap": softcap or 0.0,
        "s_aux": s_aux,
    }
    offsets, positions = (kwargs.get("cu_seq_lens_q"), kwargs.get("cu_seq_lens_k")), kwargs.get("position_ids")
    is_new = queries == keys and queries > 1
    if (
        offsets[0] is None
        and attention_mask is None
        and is_new
        and positions is not None
        and positions.dim() == 2
        and positions.shape[1] == queries
    ):
        offsets = (_offsets_of(positions.to(q.device), batch),) * 2

    out: Any
    if kwargs.get("block_table") is not None and offsets[1] is not None:
        # Continuous batching decodes one token of each sequence, which its lengths count already.
        q, k, v = (x.flatten(0, 1)[:, None] for x in (q, k, v))
        places = {
            "cache_seqlens": (offsets[1][: q.shape[0] + 1].diff() - 1).clamp(min=0),
            "block_table": kwargs["block_table"][: q.shape[0]],
        }
        check.unsupported("attention on a paged cache", {"dropout": options.pop("dropout_p")}, {"dropout": 0})
        out = flash_attn_with_kvcache(q, kwargs["k_cache"], kwargs["v_cache"], k, v, **places, **options)
    elif attention_mask is not None and attention_mask.dim() == 4:
        out = _attend_masked(q, k, v, attention_mask, options)
    elif attention_mask is not None:
        out = _attend_padded(q, k, v, attention_mask.bool(), options)
    elif offsets[0] is not None and offsets[1] is not None:
        packed = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
        out = flash_attn_varlen_func(
            *packed, offsets[0].to(q.device), offsets[1].to(q.device), queries, keys, **options
        )
    else:
        out = flash_attn_func(q, k, v, **options)
    return out.reshape(batch, queries, *out.shape[-2:]).contiguous(), None
