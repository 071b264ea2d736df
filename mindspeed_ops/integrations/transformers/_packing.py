"""Packed batches: one form of their boundaries for our kernels, and another for transformers' full attention."""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ._swap import by_name, find, positional_names, rewrite_calls

KEYWORDS = ("cu_seqlens", "cu_seq_lens_q", "seq_idx")
CACHES = ("cache", "past_key_values", "cache_params")


def _offsets_of(seq_idx: Tensor) -> Tensor:
    """cu_seqlens over the flattened batch, padded with empty sequences so that nothing waits for the device."""
    tokens = seq_idx.numel()
    starts = torch.ones_like(seq_idx, dtype=torch.bool)
    starts[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    sequence = starts.flatten().cumsum(0) - 1
    return torch.searchsorted(sequence, torch.arange(tokens + 1, device=seq_idx.device))


def offsets_in(keywords: dict[str, Any], tokens: Tensor) -> Tensor | None:
    """cu_seqlens over all rows of tokens `[B, T, ...]`, if the call is packed."""
    given = [name for name in KEYWORDS if keywords.get(name) is not None]
    name = given[0] if given else None
    if name is None:
        return None
    if any(keywords.get(cache) is not None for cache in CACHES) or keywords.get("use_cache"):
        raise ValueError(
            f"a cache holds one sequence a row, and {name} packs several: pass use_cache=False and no cache"
        )
    packing = keywords[name]
    if not isinstance(packing, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(packing).__name__}")
    if name != "seq_idx":
        return packing.to(tokens.device)
    if packing.shape != tokens.shape[:2]:
        raise ValueError(f"seq_idx must have shape {list(tokens.shape[:2])}, got {list(packing.shape)}")
    return _offsets_of(packing.to(tokens.device))


def _positions(offsets: Tensor, tokens: Tensor) -> Tensor:
    index = torch.arange(tokens.shape[0] * tokens.shape[1], device=offsets.device)
    starts = offsets[torch.searchsorted(offsets.long(), index, right=True) - 1]
    return (index - starts).view(tokens.shape[:2])


def _separate_attention(
    names: tuple[str, ...], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Full attention tells sequences apart by their positions, and only without a cache and a padding mask."""
    call = by_name(names, args, kwargs)
    tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    offsets = None if tokens is None else offsets_in(call, tokens)
    if tokens is None or offsets is None:
        return None
    mask = call.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 2 and "flash" not in model.config._attn_implementation:
        raise ValueError("with a padding mask, full attention would mix packed sequences: pass no attention_mask")
    if call.get("position_ids") is None:
        call["position_ids"] = _positions(offsets, tokens)
    return (), {**call, "use_cache": False}


def patch_packing(model: nn.Module, undo: ExitStack) -> None:
    for stack in find(model, "Model", "TextModel"):
        # A Qwen3.5 "Model" joins a vision tower to the text model.
        if hasattr(stack, "layers"):
            rewrite_calls(stack, functools.partial(_separate_attention, positional_names(stack)), undo)
