"""The one rule that says where the sequences of a batch begin.

A batch is packed if offsets, `seq_idx` or a mask that numbers its sequences say so, or if a later real token's position
is 0 or lower than the one before. A 4-D mask says all that is seen, and so packs where nothing is seen across.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .context import CPContext

# What tells a layer where its sequences begin: cu_seqlens, or the context of a row that is cut over ranks.
Offsets = Tensor | CPContext

KEYWORDS = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")
FLASH_KEYWORDS = ("cu_seq_lens_k", "max_length_q", "max_length_k")
CACHES = ("cache", "past_key_values", "cache_params")
NO_CACHE = "a cache holds one sequence a row, and {} packs several: pass use_cache=False and no cache"
# An additive mask hides a key with a value below this.
HIDDEN = -1000


def without(keywords: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name not in names}


def cache_in(call: dict[str, Any]) -> Any:
    caches = [call[name] for name in CACHES if call.get(name) is not None]
    return caches[0] if caches else None


def can_look(x: Tensor) -> bool:
    """Whether the host may read this tensor. transformers does so too, once a call, when it makes its masks."""
    return not (torch.compiler.is_compiling() or x.is_meta)


def refuse(where: Tensor, message: str) -> None:
    if not can_look(where):
        torch._assert_async(~where.any(), message)
    elif where.any():
        raise ValueError(message)


def padded_offsets(starts: Tensor) -> Tensor:
    """cu_seqlens that end with empty sequences, so that nothing waits for the device to count them."""
    # A search or a sum of int64 would run on the chip's AI CPU.
    tokens = starts.shape[0]
    index = torch.arange(tokens, dtype=torch.int32, device=starts.device)
    sequences = torch.where(starts, starts.cumsum(0, dtype=torch.int32) - 1, tokens).long()
    return index.new_full([tokens + 1], tokens).scatter(0, sequences, torch.where(starts, index, tokens))


def offsets_of(starts: Tensor) -> Tensor:
    """cu_seqlens over all rows, from whether each token `[B, T]` starts a sequence."""
    if not can_look(starts):
        return padded_offsets(starts.flatten())
    return F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()


def _keyword(name: str, call: dict[str, Any], tokens: Tensor) -> Tensor:
    given = call[name]
    if not isinstance(given, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(given).__name__}")
    if name == "seq_idx" and given.shape != tokens.shape[:2]:
        raise ValueError(f"seq_idx must have shape {list(tokens.shape[:2])}, got {list(given.shape)}")
    if name != "seq_idx" and (given.dim() != 1 or given.shape[0] < 2):
        raise ValueError(f"{name} must have shape [sequences + 1], got {list(given.shape)}")
    return given


def offsets_in(call: dict[str, Any], tokens: Tensor) -> Offsets | None:
    """For a layer, which never waits for the device: cu_seqlens, if a keyword says that tokens `[B, T]` are packed."""
    names = [name for name in KEYWORDS if call.get(name) is not None]
    if not names:
        return None
    if cache_in(call) is not None or call.get("use_cache"):
        raise ValueError(NO_CACHE.format(names[0]))
    if isinstance(context := call[names[0]], CPContext):
        return context
    given = _keyword(names[0], call, tokens).to(tokens.device)
    return padded_offsets(F.pad(given.diff() != 0, (1, 0), value=True).flatten()) if names[0] == "seq_idx" else given


class _Rows:
    """The real tokens `[B, T]` of a batch, each compared with the real one before it."""

    def __init__(self, real: Tensor, is_all_real: bool) -> None:
        self.real = real
        index = torch.arange(real.shape[1], dtype=torch.int32, device=real.device).expand(real.shape)
        last = index if is_all_real else torch.where(real, index, -1).cummax(1).values
        before = F.pad(last[:, :-1], (1, 0), value=-1)
        self.is_later, self._before = real & (before >= 0), before.clamp(min=0).long()

    def steps(self, values: Tensor) -> Tensor:
        values = values.to(self.real.device).expand(self.real.shape)
        return values - values.gather(1, self._before)

    def change(self, numbers: Tensor) -> Tensor:
        return self.is_later & (self.steps(numbers) != 0)

    def restart(self, positions: Tensor, may_fall: bool) -> Tensor:
        positions = positions.to(self.real.device)
        # Three rows are time, height and width, and within an image only time never falls. A fourth goes in front.
        is_zero = (positions == 0).all(0) if positions.dim() == 3 and positions.shape[0] == 3 else None
        positions = positions[0] if positions.dim() == 3 else positions
        starts = positions == 0 if is_zero is None else is_zero
        return self.is_later & (starts if may_fall else starts | (self.steps(positions) < 0))

    def numbered_by(self, name: str, offsets: Tensor) -> Tensor:
        """Each token's sequence."""
        (rows, length), offsets = self.real.shape, offsets.to(self.real.device).long()
        bounds = offsets.clamp(0, rows * length)
        ones = torch.ones_like(bounds, dtype=torch.int32)
        counts = ones.new_zeros(rows * length + 1).index_add(0, bounds, ones)[:-1]
        numbers = counts.cumsum(0, dtype=torch.int32).view(rows, length)
        faults = [offsets != bounds, offsets.diff() < 0, counts.view(rows, length)[:, 0] == 0]
        faults.append((self.real & (numbers == offsets.shape[0])).flatten())
        refuse(torch.cat(faults), f"{name} must rise from 0 to the last real token, with an offset at each row's start")
        return numbers


def _masks_in(call: dict[str, Any]) -> list[Any]:
    """`generate()` may make one for each kind of layer. That of full attention comes first."""
    mask = call.get("attention_mask")
    masks = [mask.get("full_attention"), *mask.values()] if isinstance(mask, dict) else [mask]
    return [each for each in masks if each is not None]


def _blocks(mask: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Which tokens are real, and before which of them no later real token looks."""
    length = shape[1]
    seen = (mask if mask.dtype == torch.bool else mask > HIDDEN)[..., :length].any(1).expand(*shape, length)
    real = seen.diagonal(0, 1, 2)
    first_seen = torch.where(real, (seen & real[:, None]).byte().argmax(2), length)
    return real, first_seen.flip(1).cummin(1).values.flip(1) >= torch.arange(length, device=mask.device)


@dataclass(frozen=True)
class Sequences:
    """The sequences of one call. Its tensors are `[B, T]`, and on the host unless a graph is being traced."""

    real: Tensor
    # The real tokens that start a further sequence in their row.
    boundaries: Tensor
    # The argument that says so. In a graph it is the first that may.
    cause: str
    # Whether a 4-D mask keeps them apart in attention.
    is_in_mask: bool

    def starts(self) -> Tensor:
        """Each run of padding counts as a sequence, so that no mask is needed."""
        turns = F.pad(self.real[:, 1:] != self.real[:, :-1], (1, 0), value=True)
        resumes = turns & self.real & ~self.boundaries & (self.real.cumsum(1, dtype=torch.int32) > 1)
        refuse(resumes, f"{self.cause} packs several sequences, and attention_mask has zeros within one of them")
        return turns | self.boundaries


def read_sequences(call: dict[str, Any], tokens: Tensor) -> Sequences | None:
    """None if each row of tokens `[B, T, ...]` is one sequence. A graph cannot look, and gets None only by shapes."""
    shape, cache = (tokens.shape[0], tokens.shape[1]), cache_in(call)
    device = torch.device("cpu") if can_look(tokens) else tokens.device
    given = {name: _keyword(name, call, tokens) for name in KEYWORDS if call.get(name) is not None}
    masks, positions = _masks_in(call), call.get("position_ids")
    is_opaque = any(not isinstance(mask, Tensor) or mask.dim() not in (2, 4) for mask in masks)
    mask = masks[0] if masks and not is_opaque else None
    whole, padding = (mask, None) if mask is not None and mask.dim() == 4 else (None, mask)
    if whole is not None and cache is not None and (not can_look(tokens) or cache.get_seq_length() > 0):
        # The queries' places in such a mask depend on the kind of cache.
        is_opaque = True
    if is_opaque and given:
        raise ValueError(f"{next(iter(given))} cannot be obeyed beside this attention_mask: pass a 2-D one, or none")
    if is_opaque or shape[1] < 2 or (not given and mask is None and positions is None):
        return None

    real, said = torch.ones(shape, dtype=torch.bool, device=device), {}
    if whole is not None:
        real, cuts = (x.to(device) for x in _blocks(whole, shape))
    elif padding is not None:
        columns = torch.arange(shape[1], device=padding.device)
        if padding.shape[1] != shape[1] and cache is not None:
            columns = columns + cache.get_seq_length()
        padding = padding.index_select(1, columns.clamp(max=padding.shape[1] - 1)).to(device).expand(shape)
        real = padding != 0
    rows = _Rows(real, whole is None and padding is None)
    for name, value in given.items():
        said[name] = rows.change(value if name == "seq_idx" else rows.numbered_by(name, value))
    if isinstance(positions, Tensor) and positions.dim() in (2, 3) and positions.shape[-1] == shape[1]:
        # The branches of a tree of guesses go back to where they fork, and their mask says what they see.
        said["position_ids"] = rows.restart(positions, may_fall=whole is not None)
    if whole is not None:
        for name, boundaries in said.items():
            refuse(boundaries & ~cuts, f"{name} packs several sequences, and the 4-D attention_mask mixes them")
        said["attention_mask"] = rows.is_later & cuts
    elif padding is not None and padding.dtype != torch.bool:
        said["attention_mask"] = rows.change(padding.clamp(min=1))
    causes = [name for name, boundaries in said.items() if not can_look(tokens) or boundaries.any()]
    if not causes:
        return None
    return Sequences(real, torch.stack(list(said.values())).any(0), causes[0], whole is not None)


def restarting(positions: Tensor | None, starts: Tensor) -> Tensor:
    """Positions that start anew with each sequence. A rotary embedding depends only on their differences."""
    index = torch.arange(starts.shape[1], dtype=torch.int32, device=starts.device).expand(starts.shape)
    first = torch.where(starts, index, 0).cummax(1).values.long()
    if positions is None:
        return index - first
    positions = positions.to(starts.device)
    if positions.dim() == 3:
        # Of four rows the first tells sequences apart, and the others rotate the heads.
        return torch.cat([(index - first)[None], positions[-3:].expand(3, *starts.shape)])
    positions = positions.expand(starts.shape)
    return positions - positions.gather(1, first)
