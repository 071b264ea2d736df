"""The module that holds a model's layers. Once a call, it tells them of a packed batch, each in its own terms."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..._core.dispatch import count_fallback
from ..._core.packing import (
    FLASH_KEYWORDS,
    KEYWORDS,
    NO_CACHE,
    Sequences,
    cache_in,
    can_look,
    offsets_of,
    read_sequences,
    refuse,
    restarting,
    without,
)
from ._adapter import Adapter, Part
from ._context_parallel import cannot_cut, own_part, require_fixed_rotary
from ._foreign import foreign_attention
from ._masks import NAME, packed_as
from ._rebinding import by_name, plain_forward
from ._self_attention import make_our_masks
from ._swap import CHANGES, wrap_forward

# The keyword in which the text's boundaries travel past a vision tower.
FOR_THE_TEXT = "mindspeed_ops_packing"


def _wants_weights(model: Any, call: dict[str, Any]) -> bool:
    return bool(call.get("output_attentions", getattr(model.config, "output_attentions", False)))


def refuse_weights(model: Any, call: dict[str, Any]) -> None:
    if _wants_weights(model, call):
        raise ValueError(
            "output_attentions=True cannot be obeyed, since our attention makes no weights: "
            'use attn_implementation="eager", without attention=True'
        )


def tokens_in(call: dict[str, Any]) -> Tensor | None:
    """None also for transformers' continuous batching, whose offsets describe its paged cache."""
    tokens = call.get("inputs_embeds") if call.get("input_ids") is None else call["input_ids"]
    is_paged = "Paged" in type(cache_in(call)).__name__
    return tokens if isinstance(tokens, Tensor) and tokens.dim() > 1 and not is_paged else None


def _why_attention_stays(model: Any, call: dict[str, Any]) -> str | None:
    if _wants_weights(model, call):
        return "the call asks for its weights"
    if model.training and getattr(model.config, "attention_dropout", 0):
        return "the kernels have no dropout"
    return "the call has a paged cache" if tokens_in(call) is None else None


def is_packed(model: Any, call: dict[str, Any], sequences: Sequences, obstacle: str | None) -> bool:
    """Raises for a packed call that cannot be kept apart. `obstacle` is the model's own reason, if it has one."""
    needs_cache = cache_in(call) is not None or call.get("use_cache")
    reason = NO_CACHE.format(sequences.cause) if needs_cache else obstacle
    if can_look(sequences.real) or sequences.cause in KEYWORDS:
        if reason:
            raise ValueError(reason)
        return True
    # A graph treats the call as packed where that loses neither a cache nor a mask.
    by_default = call.get("use_cache") is None and getattr(model.config, "use_cache", False) and not model.training
    if by_default or (call.get("attention_mask") is not None and not sequences.is_in_mask):
        what = "position_ids restart" if sequences.cause == "position_ids" else "attention_mask packs sequences"
        reason = reason or f"{what}: pass use_cache=False and no attention_mask, or pass cu_seq_lens_q"
    if reason:
        refuse(sequences.boundaries, reason)
    return not reason


@dataclass(frozen=True)
class Packing:
    """Around a stack of layers."""

    stack: Stack
    argument_names: tuple[str, ...]
    file: str
    # Whether its attention is ours, whatever the config names.
    is_ours: bool
    # Whether transformers' masks keep sequences apart by their positions, as they do without a cache and a mask.
    masks_go_by_position: bool
    is_automatic: bool
    # The name of the group over which its batches are cut.
    context_parallel: str | None

    def _obstacle(self, model: Any, sequences: Sequences, reads_offsets: bool) -> str | None:
        rows, name = sequences.real.shape[0], type(model).__name__
        if self.stack.reads_offsets:
            return None if rows == 1 else f"{name} takes packed sequences in one row, got {rows} rows"
        if self.stack.is_dense and (reads_offsets or self.masks_go_by_position or sequences.is_in_mask):
            return None
        return f"the attention of {name} would mix packed sequences, as {sequences.cause} has them: pass one a row"

    def _beside_foreign_attention(self, call: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
        """The mask and the offsets may describe more than this rank's slice, so only linear attention is told."""
        if not self.stack.recurrent or any(call.get(name) is not None for name in KEYWORDS):
            return call
        sequences = read_sequences(call, tokens)
        if sequences is None or (cache_in(call) is not None and not can_look(tokens)):
            return call
        return {"use_cache": False, **call, "cu_seqlens": offsets_of(sequences.starts()).to(tokens.device)}

    def _packed(self, model: Any, call: dict[str, Any], is_ours: bool) -> tuple[dict[str, Any], Tensor | None]:
        """The call in the terms of the layers, and the offsets if attention must keep sequences apart."""
        if (tokens := tokens_in(call)) is None:
            return call, None
        sequences = read_sequences(call, tokens)
        is_flash = not is_ours and "flash" in (model.config._attn_implementation or "")
        if sequences is None or not is_packed(
            model, call, sequences, self._obstacle(model, sequences, is_ours or is_flash)
        ):
            return without(call, KEYWORDS + FLASH_KEYWORDS), None

        call = {**without(call, KEYWORDS + FLASH_KEYWORDS), "use_cache": False}
        if sequences.is_in_mask and not self.stack.recurrent:
            return call, None
        starts, given = sequences.starts(), call.get("position_ids")
        offsets, length = offsets_of(starts).to(tokens.device), tokens.shape[1]
        call.update(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, max_length_q=length, max_length_k=length)
        if sequences.is_in_mask:
            return call, None
        positions = restarting(given, starts)
        if not (is_ours or is_flash or self.stack.reads_offsets) and positions.dim() == 2:
            skips = (positions.diff() != 1) & ~starts[:, 1:] & sequences.real[:, 1:]
            refuse(
                skips & sequences.boundaries.any(),
                "position_ids must rise by one within each packed sequence, or transformers' attention cuts it there",
            )
        if self.stack.has_text_positions and positions.dim() == 2:
            positions = positions.expand(4, -1, -1)
        call.update(attention_mask=None, position_ids=positions.to(tokens.device))
        return call, offsets

    def _run_unasked(self, model: Any, forward: Any, call: dict[str, Any], foreign: str | None) -> Any:
        """The call is prepared for transformers' attention, since our masks may still give way to it."""
        theirs = functools.partial(type(model).forward, model) if self.is_ours else forward
        tokens, offsets, reason = tokens_in(call), None, foreign or _why_attention_stays(model, call)
        try:
            if getattr(model, CHANGES).watch.has_foreign_mixer:
                if tokens is not None and not foreign and read_sequences(call, tokens) is not None:
                    raise ValueError("a layer that mixes tokens is not ours")
            elif not foreign:
                call, offsets = self._packed(model, call, is_ours=False)
            elif tokens is not None:
                call = self._beside_foreign_attention(call, tokens)
        except ValueError as refusal:
            count_fallback(f"a packed call runs as transformers has it: {refusal}")
            return theirs(**call)
        if reason and self.is_ours:
            count_fallback(f"attention stays as it was: {reason}")
        if reason or not self.is_ours:
            return theirs(**call)
        return forward(**call) if offsets is None else packed_as(offsets, model, forward, call, needs_our_masks=False)

    def __call__(self, model: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = {**by_name(self.argument_names, args, without(kwargs, [FOR_THE_TEXT])), **kwargs.get(FOR_THE_TEXT, {})}
        tokens, implementation = tokens_in(call), model.config._attn_implementation
        foreign = foreign_attention(implementation, self.file)
        if self.is_automatic and implementation != NAME:
            return self._run_unasked(model, forward, call, foreign)
        is_ours = self.is_ours or implementation == NAME
        if is_ours:
            refuse_weights(model, call)
        if foreign:
            if self.is_ours:
                raise ValueError(f"patch_transformers: attention=True would go round another patch: {foreign}")
            return forward(**(call if tokens is None else self._beside_foreign_attention(call, tokens)))
        if self.context_parallel is not None:
            call = own_part(call, self.context_parallel)
            return packed_as(call["cu_seq_lens_q"], model, forward, call)
        call, offsets = self._packed(model, call, is_ours)
        return packed_as(offsets, model, forward, call) if is_ours and offsets is not None else forward(**call)


@dataclass(frozen=True)
class Stack(Adapter):
    # Whether it has linear attention.
    recurrent: bool = False
    # Whether its full attention sees all earlier keys, or a window of them.
    is_dense: bool = True
    # Whether its sparse attention tells packed sequences apart, by cu_seq_lens_q. Other sparse attention mixes them.
    reads_offsets: bool = False
    # Whether its masks go by position only where a row for the text stands before those for time, height and width.
    has_text_positions: bool = False

    def masks_go_by_position(self, part: Part) -> bool:
        return self.is_dense

    def apply(self, part: Part) -> str | None:
        is_ours, by_position = part.request.attention and self.is_dense, self.masks_go_by_position(part)
        if (group_name := part.request.context_parallel) is not None:
            if not self.is_dense:
                raise cannot_cut(part.module, "its attention is sparse")
            require_fixed_rotary(part.module)
        if is_ours:
            make_our_masks(part)
        names, file = part.argument_names, part.known.__module__
        wrap_forward(
            part.module, Packing(self, names, file, is_ours, by_position, part.request.is_automatic, group_name)
        )
        if group_name is not None:
            return "packed batches, cut over the ranks"
        return "packed batches" if is_ours or by_position or self.reads_offsets else None


class GptOssStack(Stack):
    def masks_go_by_position(self, part: Part) -> bool:
        """In older versions of transformers, the keywords of its masks lack the positions."""
        constants = plain_forward(part.known).__code__.co_consts
        return any(isinstance(keys, tuple) and {"config", "position_ids"} <= set(keys) for keys in constants)


class Glm5NextStack(Stack):
    def apply(self, part: Part) -> str | None:
        """Its indexer tells sequences apart only in the versions that give it a mask for that."""
        return Stack(True, is_dense=False, reads_offsets="create_compression_mask" in part.file).apply(part)


class GemmaStack(Stack):
    def apply(self, part: Part) -> str | None:
        """As an encoder, it makes masks that neither go by position nor tell our attention what a token sees."""
        is_encoder = getattr(part.module.config, "use_bidirectional_attention", False)
        return Stack(is_dense=not is_encoder).apply(part)
