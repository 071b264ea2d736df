"""Cuts a language model's batch over the ranks of a group."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import checks as check
from .._core import collectives, packing
from .._core.context import CPContext
from .._core.tensors import Tensors, indices
from ._context import context_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

OP = "shard_batch"
IDS = Tensors({"input_ids": indices("B,T")})
# These have no meaning on a cut row, or could not be compared between the ranks without copying them to the host.
REFUSED = {"use_cache": False, "logits_to_keep": 0} | dict.fromkeys(
    [*packing.CACHES, "cache_position", "inputs_embeds", "pixel_values", "pixel_values_videos"]
)


def _check(batch: dict[str, Any]) -> None:
    check.unsupported(f"{OP}, for context parallelism", batch, REFUSED)
    IDS.check(OP, {"input_ids": batch.get("input_ids")}, ())
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    if ids.numel() == 0:
        raise ValueError(f"{OP}: input_ids must have a token at least, got the shape {list(ids.shape)}")
    for name in ("labels", "shift_labels", "attention_mask", "position_ids"):
        if name in batch:
            check.rank(OP, name, batch[name], ["B,T", *["axes,B,T"] * (name == "position_ids")])
            shape = batch[name].shape[-2:]
            if shape != ids.shape and (name, shape) != ("position_ids", (1, ids.shape[1])):
                raise ValueError(f"{OP}: {name} must have the shape {list(ids.shape)} of input_ids, got {list(shape)}")
    if mask is not None and not mask.all():
        raise ValueError(
            f"{OP}: attention_mask has zeros, and context parallelism takes no padding: pack the sequences instead, "
            "as DataCollatorWithFlattening does"
        )


def _starts_and_positions(batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Whether each token starts a sequence, and the positions that the model would have on one rank."""
    ids, positions = batch["input_ids"], batch.get("position_ids")
    if (sequences := packing.read_sequences(batch, ids)) is not None:
        starts = sequences.starts()
        return starts, packing.restarting(positions, starts)
    starts = (torch.arange(ids.shape[1], device="cpu") == 0).expand(ids.shape)
    if positions is None:
        return starts, packing.restarting(None, starts)
    # Of four rows, the first is the text's own, and transformers reads no sequences from three.
    text = positions[0] if positions.shape[:-2] == (4,) else positions
    if text.dim() == 2 and "attention_mask" not in batch and (text.diff() != 1).any():
        raise ValueError(
            f"{OP}: position_ids skip or repeat, where transformers would cut attention and nothing else: "
            "start each sequence at 0, or pass an attention_mask of ones to say that there is one a row"
        )
    return starts, positions.expand(*positions.shape[:-2], *ids.shape)


@collectives.never_compiled
def shard_batch(batch: Mapping[str, Any], group: ProcessGroup) -> tuple[dict[str, Any], CPContext]:
    """Takes this rank's part of a batch for a causal language model.

    It shifts the labels, joins the rows into one, and pads that row to a multiple of the number of ranks with a
    sequence whose labels are ignored.

    Args:
        batch: The model's keyword arguments, packed or not. Every rank must pass the same batch, or all raise.
        group: The process group.

    Returns:
        `(keywords, context)`. The keywords have `input_ids`, `position_ids` and, if there were labels, `shift_labels`,
        each `[1, L]`. Any other tensor with a value for each token is split too, and the remaining keywords are
        unchanged.
    """
    collectives.require_group(OP, "group", group)
    if not isinstance(batch, Mapping):
        raise TypeError(f"{OP}: batch must be a dict of a model's keywords, got {type(batch).__name__}")
    given = {name: batch[name] for name in sorted(batch) if batch[name] is not None}
    collectives.require_agreement(OP, {name: collectives.describe_contents(x) for name, x in given.items()}, group)
    _check(given)
    ids, ignore_index = given["input_ids"], given.get("ignore_index", -100)
    starts, positions = _starts_and_positions(given)
    padding = -ids.numel() % group.size()
    offsets = packing.offsets_of(starts).tolist() + [ids.numel() + padding] * (padding > 0)
    context = context_of(offsets, group, ids.device, check=True)

    def cut(x: Tensor, filler: int) -> Tensor:
        return context.shard(F.pad(x.flatten(-2), (0, padding), value=filler), -1).unsqueeze(-2).clone()

    if "labels" in given and "shift_labels" not in given:
        given["shift_labels"] = F.pad(given["labels"][:, 1:], (0, 1), value=ignore_index)
    spent = ("labels", "attention_mask", "position_ids", *packing.KEYWORDS, *packing.FLASH_KEYWORDS)
    own = packing.without(given, spent)
    for name, value in own.items():
        if isinstance(value, Tensor) and value.shape == ids.shape:
            own[name] = cut(value, ignore_index if name == "shift_labels" else 0)
    row = positions.flatten(-2).to(ids.device)
    filler = torch.arange(padding, dtype=row.dtype, device=row.device).expand(*row.shape[:-1], padding)
    own["position_ids"] = context.shard(torch.cat([row, filler], -1), -1).unsqueeze(-2).clone()
    return own, context
