"""The mask that our attention gets: what transformers' eager mask would say, in the terms of the kernels."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..._core.context import CPContext
from ..._core.packing import Offsets, can_look, offsets_of, refuse

# With "flash" in it, transformers would import flash-attention.
NAME = "mindspeed_ops"
# The parts of transformers' mask functions that the kernels' options and offsets stand for.
PLAIN_MASKS = {
    "and_masks",
    "causal_mask_function",
    "bidirectional_mask_function",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "packed_sequence_mask_function",
    "remap_positions_for_packed_sequence",
}
_running = threading.local()


def packed_as(offsets: Offsets, model: Any, forward: Any, call: dict[str, Any], needs_our_masks: bool = True) -> Any:
    """Runs a stack's forward. Its masks carry the offsets to the layers, also when those are computed again."""
    _running.offsets, _running.is_read = offsets, False
    try:
        output = forward(**call)
    finally:
        _running.offsets = None
    if needs_our_masks and not _running.is_read:
        raise ValueError(f"{type(model).__name__} makes its own masks, and would mix packed sequences: pass one a row")
    return output


def _on_dense(name: str) -> Callable[..., Any]:
    return lambda mask, *args: getattr(mask.dense(), name)(*args)


class KeyPattern:
    """Which keys each query sees. To a model that computes with its mask, it is the eager one, made when needed."""

    ndim = 4

    def __init__(self, causal: bool, window: tuple[int, int], call: dict[str, Any] | None = None) -> None:
        self.causal, self.window, self._call = causal, window, call
        # The lengths that it was made for, if it matters, and how many of the keys come no later than the last query.
        self.lengths: tuple[int, int] | None = None
        self.seen: int | None = None
        # With padding, which queries `[B, Q]` and which of the keys seen `[B, K]` are real.
        self.real: tuple[Tensor, Tensor] | None = None
        # If padding may lie between real keys, where it takes up places of the window, the rows in which it does.
        self.holes: Tensor | None = None
        self.offsets: Offsets | None = None

    def dense(self) -> Tensor:
        """`[B, 1, Q, K]`, to be added to the scores."""
        from transformers.masking_utils import eager_mask

        assert self._call is not None
        if isinstance(self.offsets, CPContext):
            raise ValueError("context parallelism takes causal masks and sliding windows, and this model needs another")
        mask: Tensor = eager_mask(**self._call | {"allow_is_bidirectional_skip": False})
        if self.offsets is None:
            return mask
        index = torch.arange(mask.shape[0] * mask.shape[2], device=mask.device).view(mask.shape[0], 1, -1, 1)
        sequence = (index >= self.offsets.to(mask.device)).sum(3, keepdim=True)
        return mask.masked_fill(sequence != sequence.mT, torch.finfo(mask.dtype).min)

    @property
    def shape(self) -> torch.Size:
        assert self._call is not None and self.lengths is not None
        return torch.Size([self._call["batch_size"], 1, *self.lengths])

    def to(self, *_: Any, **__: Any) -> KeyPattern:
        """accelerate and generate() prepare each argument so. Attention moves what it needs itself."""
        return self

    contiguous = to

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return function(*args, **kwargs)

    __getitem__, __add__, __radd__, __mul__, __rmul__, __lt__, __gt__, __eq__, __ne__ = (
        _on_dense(f"__{name}__") for name in ("getitem", "add", "radd", "mul", "rmul", "lt", "gt", "eq", "ne")
    )
    __hash__ = object.__hash__


def _parts_of(mask_function: Callable[..., Any]) -> set[str]:
    """transformers composes a mask from closures, and says nowhere else what went into it."""
    parts = {getattr(mask_function, "__qualname__", "").partition(".")[0]}
    for cell in getattr(mask_function, "__closure__", None) or ():
        held = cell.cell_contents
        for inner in filter(callable, held if isinstance(held, tuple) else [held]):
            parts |= _parts_of(inner)
    return parts


def _sees(call: dict[str, Any], device: torch.device, queries: slice, keys: slice) -> Tensor:
    """Asks the mask function about pairs of tokens, in a call with no earlier keys."""
    rows, index = torch.arange(call["batch_size"], device=device), torch.arange(call["kv_length"], device=device)
    seen: Tensor = call["mask_function"](rows[:, None], rows[:1], index[None, queries], index[None, keys])
    return seen.expand(call["batch_size"], -1)


def _holes_in(real: Tensor) -> Tensor | None:
    holes = (real & ~F.pad(real[:, :-1], (1, 0))).sum(1) > 1
    return holes if not can_look(real) or holes.any() else None


def _add_padding(pattern: KeyPattern, call: dict[str, Any], places: Tensor, first_query: Any) -> None:
    """`places` are the queries' columns in the 2-D mask. A static cache has capacity for more keys than it has seen."""
    mask, first_key, keys = call.get("attention_mask"), call.get("kv_offset", 0), call["kv_length"]
    seen = first_query + places.shape[0] - first_key if pattern.causal else keys
    if can_look(places) or isinstance(seen, int):
        keys = pattern.seen = min(int(seen), keys)
    if mask is None and pattern.seen is not None:
        return
    columns = torch.arange(keys, device=places.device) + first_key
    real = (columns < seen + first_key).expand(call["batch_size"], -1), (places >= 0).expand(call["batch_size"], -1)
    if mask is not None:
        padded = F.pad(mask, (0, 1))
        real = (
            real[0] & padded[:, columns.clamp(max=mask.shape[1])],
            # The queries of cross-attention have no place among the keys.
            padded[:, places.clamp(max=mask.shape[1])] if pattern.causal or pattern.window[0] >= 0 else real[1],
        )
    if not can_look(places) or not real[0].all():
        pattern.real = real[1], real[0]
        if mask is not None and 0 <= pattern.window[0] < keys - 1:
            pattern.holes = _holes_in(real[0])


def attention_mask_for(**call: Any) -> KeyPattern | Tensor | None:
    """A pattern that the kernels lack gets the eager mask itself."""
    if isinstance(call.get("attention_mask"), KeyPattern):
        # generate() has made it beforehand.
        return call["attention_mask"]  # type: ignore[no-any-return]
    places, keys, size = call.get("cache_position"), call["kv_length"], call.get("local_size")
    first_query = call.get("q_offset", 0) if places is None else places[0]
    if places is None:
        places = torch.arange(call["q_length"], device=call["device"]) + first_query
    queries, is_traced = places.shape[0], torch.compiler.is_compiling()
    parts = set() if is_traced else _parts_of(call["mask_function"])
    causal = "allow_is_bidirectional_skip" not in call if is_traced else "causal_mask_function" in parts
    window = (-1, -1) if size is None else (size - 1, -1) if causal else (size, size)
    pattern = KeyPattern(causal, window, call)
    pattern.lengths, pattern.offsets, _running.is_read = (queries, keys), getattr(_running, "offsets", None), True

    is_chunked = size is not None and size == getattr(call.get("config"), "attention_chunk_size", None)
    is_adrift = size is not None and not causal and queries != keys
    # DeepSeek-V4 extends its mask, and RecurrentGemma's recurrence carries on what attention gives the padding.
    family = getattr(call.get("config"), "model_type", None)
    if family == "deepseek_v4" or (family == "recurrent_gemma" and call.get("attention_mask") is not None):
        return pattern.dense()
    if call.get("use_vmap") or is_chunked or is_adrift or not parts <= PLAIN_MASKS:
        if pattern.offsets is not None and is_chunked and "remap_positions_for_packed_sequence" not in parts:
            raise ValueError("these chunks of attention would not start anew with packed sequences: pass one a row")
        return pattern.dense()
    sees = functools.partial(_sees, call, places.device)
    may_skip = call.get("allow_is_causal_skip") or call.get("allow_is_bidirectional_skip")
    # A graph cannot see the parts. It knows only that transformers has added one, and tries it out.
    is_overlaid = is_traced and not may_skip and queries == keys > 1
    if is_overlaid and causal:
        refuse(sees(slice(-1), slice(1, None)), "in a compiled graph, our attention takes no bidirectional blocks")
    is_cut = (
        is_overlaid and call.get("attention_mask") is None if is_traced else "packed_sequence_mask_function" in parts
    )
    if pattern.offsets is None and is_cut:
        pattern.offsets = offsets_of(F.pad(~sees(slice(1, None), slice(-1)), (1, 0), value=True))
    if pattern.offsets is None:
        _add_padding(pattern, call, places, first_query)
    is_open = not causal and size is None and pattern.real is None and pattern.offsets is None
    return None if is_open and may_skip else pattern
