"""A small byte-level Qwen3-Next, and batches of text for it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3NextConfig, Qwen3NextForCausalLM


def build_model(seed: int = 0) -> Any:
    """Three gated DeltaNet layers with heads of 128 and one of full attention, as in the real model.

    Every second layer has experts.
    """
    torch.manual_seed(seed)
    config = Qwen3NextConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        decoder_sparse_step=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
        output_router_logits=True,
        use_cache=False,
    )
    return Qwen3NextForCausalLM(config)


def as_tokens(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)


def draw_batch(text: Tensor, batch_size: int, length: int, generator: torch.Generator) -> Tensor:
    starts = torch.randint(len(text) - length + 1, (batch_size, 1), generator=generator)
    return text[starts + torch.arange(length)].long()
