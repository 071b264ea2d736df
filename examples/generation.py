"""Generating with a cache, and running the same tokens through another model."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor


def generate(model: Any, prompt: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Samples `count` tokens. Returns them, and the logits that each was drawn from."""
    torch.manual_seed(0)
    output = model.eval().generate(
        prompt[None],
        max_new_tokens=count,
        do_sample=True,
        temperature=0.6,
        use_cache=True,
        # With it, transformers 5.2 fails at the second token.
        output_router_logits=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences[0, len(prompt) :], torch.cat(output.logits).float()


@torch.no_grad()
def replay(model: Any, prompt: Tensor, tokens: Tensor) -> Tensor:
    """The logits that this model gives before each of the tokens, decoding one at a time."""
    model.eval()
    # transformers has renamed it between 5.2 and 5.27.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache, logits = None, []
    for step in (prompt, *tokens[:-1, None]):
        output = model(input_ids=step[None], use_cache=True, **{name: cache})
        cache = output[name]
        logits.append(output.logits[0, -1])
    return torch.stack(logits).float()
