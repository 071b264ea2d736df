"""Packed batches: one form of their boundaries for our kernels, and another for transformers' full attention."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._adapter import Adapter, Part
from ._swap import by_name, wrap_forward

KEYWORDS = ("cu_seqlens", "cu_seq_lens_q", "seq_idx")
FLASH_KEYWORDS = ("cu_seq_lens_k", "max_length_q", "max_length_k")
CACHES = ("cache", "past_key_values", "cache_params")
# The keyword in which the others travel past a vision tower.
FOR_THE_TEXT = "mindspeed_ops_packing"
NO_CACHE = "a cache holds one sequence a row, and {} packs several: pass use_cache=False and no cache"
NO_MASK = "with a padding mask, full attention would mix packed sequences: pass no attention_mask"


def without(keywords: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in names}


def _has_cache(call: dict[str, Any]) -> bool:
    return any(call.get(name) is not None for name in CACHES)


def _is_padding(mask: object) -> bool:
    return isinstance(mask, Tensor) and mask.dim() == 2


def _starts(changes: Tensor) -> Tensor:
    """For each token of the flattened batch, whether it starts a sequence. `changes` leaves out each row's first."""
    return torch.cat([changes.new_ones(changes.shape[0], 1), changes], dim=1).flatten()


def padded_offsets(starts: Tensor) -> Tensor:
    """cu_seqlens that end with empty sequences, so that nothing waits for the device to count them."""
    # A search or a sum of int64 would run on the chip's AI CPU.
    tokens = starts.shape[0]
    index = torch.arange(tokens, dtype=torch.int32, device=starts.device)
    sequences = torch.where(starts, starts.cumsum(0, dtype=torch.int32) - 1, tokens).long()
    return index.new_full([tokens + 1], tokens).scatter(0, sequences, torch.where(starts, index, tokens))


def offsets_in(keywords: dict[str, Any], tokens: Tensor) -> Tensor | None:
    """cu_seqlens over all rows of tokens `[B, T, ...]`, if a keyword says that the call is packed."""
    given = [name for name in KEYWORDS if keywords.get(name) is not None]
    name = given[0] if given else None
    if name is None:
        return None
    if _has_cache(keywords) or keywords.get("use_cache"):
        raise ValueError(NO_CACHE.format(name))
    packing = keywords[name]
    if not isinstance(packing, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(packing).__name__}")
    packing = packing.to(tokens.device)
    if name != "seq_idx":
        return packing
    if packing.shape != tokens.shape[:2]:
        raise ValueError(f"seq_idx must have shape {list(tokens.shape[:2])}, got {list(packing.shape)}")
    return padded_offsets(_starts(packing[:, 1:] != packing[:, :-1]))


def _restarts(positions: Tensor) -> Tensor:
    """Whether each token but the first of a row goes back to an earlier position."""
    if positions.dim() == 3 and positions.shape[0] == 3:
        # Time, height and width. Within an image only time never falls, and it may stand still.
        return (positions[0].diff() < 0) | (positions[..., 1:] == 0).all(0)
    return (positions[0] if positions.dim() == 3 else positions).diff() < 1


def _offsets_from_positions(model: Any, call: dict[str, Any], tokens: Tensor, can_pack: bool) -> Tensor | None:
    """cu_seqlens, if `position_ids` alone say that the call is packed. Takes a mask of ones out of the call."""
    positions, mask = call.get("position_ids"), call.get("attention_mask")
    if positions is None or tokens.shape[1] < 2 or _has_cache(call):
        return None
    restarts = _restarts(positions.to(tokens.device)).expand(tokens.shape[0], -1)
    padding: Any = mask.to(tokens.device).bool() if isinstance(mask, Tensor) and _is_padding(mask) else None
    if padding is not None:
        restarts = restarts & padding[:, 1:] & padding[:, :-1]
    if torch.compiler.is_compiling() or tokens.is_meta:
        # A graph cannot look. It treats the call as packed where that loses neither a cache nor a mask.
        asked = call.get("use_cache")
        use_cache = model.config.use_cache and not model.training if asked is None else asked
        if can_pack and padding is None and not use_cache:
            return padded_offsets(_starts(restarts))
        torch._assert_async(~restarts.any(), "position_ids restart: pass use_cache=False and no attention_mask")
        return None
    # transformers waits for the device here too, when it makes the mask.
    starts = _starts(restarts).nonzero()[:, 0]
    if starts.shape[0] == tokens.shape[0]:
        return None
    if call.get("use_cache"):
        raise ValueError(NO_CACHE.format("position_ids"))
    if padding is not None and padding.all():
        call["attention_mask"] = None
    return nn.functional.pad(starts, (0, 1), value=tokens.shape[0] * tokens.shape[1])


def _restarting(positions: Tensor | None, offsets: Tensor, tokens: Tensor) -> Tensor:
    """Positions that start anew with each sequence. Attention depends only on their differences."""
    shape = tokens.shape[:2]
    index = torch.arange(shape[0] * shape[1], device=offsets.device)
    # The kernels refuse offsets that lie outside the batch.
    bounds = offsets.long().clamp(0, index.shape[0])
    ones = torch.ones_like(bounds, dtype=torch.int32)
    begun = ones.new_zeros(index.shape[0] + 1).index_add(0, bounds, ones).cumsum(0, dtype=torch.int32)
    first = bounds[begun[:-1] - 1]
    if positions is not None and positions.dim() == 3:
        # Of four rows the first tells sequences apart, and the others turn the heads.
        return torch.cat([(index - first).view(1, *shape), positions[-3:].to(offsets.device).expand(3, *shape)])
    flat = index if positions is None else positions.to(offsets.device).expand(shape).flatten()
    return (flat - flat[first]).view(shape)


@dataclass(frozen=True)
class Packing:
    """Around a stack of layers. Full attention separates sequences by position, and only without a cache or a mask."""

    argument_names: tuple[str, ...]
    # Whether the stack has linear attention, which needs the boundaries however they were given.
    recurrent: bool
    # Whether its attention keeps sequences apart, and whether it is the one that the config names.
    separates: bool
    follows_config: bool
    # Whether its attention goes by cu_seq_lens_q instead, which it takes for a batch of one row.
    reads_offsets: bool

    def __call__(self, model: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        kwargs = {**without(kwargs, [FOR_THE_TEXT]), **kwargs.get(FOR_THE_TEXT, {})}
        call = by_name(self.argument_names, args, kwargs)
        tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
        # transformers' continuous batching describes its paged cache so.
        is_paged = not self.recurrent and _has_cache(call) and call.get("cu_seq_lens_q") is not None
        offsets = None if tokens is None or is_paged else offsets_in(call, tokens)
        fits = tokens is None or tokens.shape[0] == 1 or not self.reads_offsets
        if tokens is not None and offsets is None and self.recurrent:
            offsets = _offsets_from_positions(model, call, tokens, fits)
        if tokens is None or offsets is None:
            return forward(*args, **kwargs)
        is_flash = self.follows_config and "flash" in (model.config._attn_implementation or "")
        if not (self.separates or is_flash):
            raise ValueError(f"the attention of {type(model).__name__} would mix packed sequences: pass one a row")
        if not fits:
            raise ValueError(f"{type(model).__name__} takes packed sequences in one row, got {tokens.shape[0]} rows")
        if _is_padding(call.get("attention_mask")) and not is_flash:
            raise ValueError(NO_MASK)
        positions = _restarting(call.get("position_ids"), offsets, tokens)
        keyword = "cu_seq_lens_q" if self.reads_offsets else "cu_seqlens"
        return forward(**{**call, keyword: offsets, "position_ids": positions, "use_cache": False})


def _hide_from_the_tower(_: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    packing = {name: kwargs[name] for name in (*KEYWORDS, *FLASH_KEYWORDS) if kwargs.get(name) is not None}
    return forward(*args, **without(kwargs, packing), **({FOR_THE_TEXT: packing} if packing else {}))


class VisionAndText(Adapter):
    """It gives its keywords to both parts, and the tower would take the text's boundaries for those of its images."""

    def apply(self, part: Part) -> str | None:
        wrap_forward(part.module, _hide_from_the_tower)
        return None
