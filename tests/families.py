"""A small model of each family in the table of patch_transformers, and the kernels that its step should launch."""

import pytest
import transformers
from qwen import EXPERTS, SMALL, stir

DENSE = {
    "vocab_size": 64,
    "hidden_size": 48,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
HYBRID = DENSE | SMALL
# As in EXPERTS, every token takes every expert. The tests of routing change that.
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3}
SHARED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
}
LATENT = {name: value for name, value in DENSE.items() if name != "head_dim"} | {
    "num_key_value_heads": 2,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
}
KDA = {"linear_head_dim": 16, "linear_num_heads": 2, "mlp_layer_types": ["dense", "sparse"]}
INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 128}
# Low, so that clipping happens.
LIMIT = {"swiglu_limit": 1.0}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 48,
    "patch_size": 2,
    "temporal_patch_size": 1,
}
IMAGE_TOKEN, IMAGE_START = 62, 63

# For each model_type: its settings, and how often a forward launches each kernel that has a backward.
LLAMA = {"norm": 5, "rotary": 4, "clipped_swiglu": 2}
DELTA_NET = {"norm": 10, "rotary": 2, "clipped_swiglu": 2, "causal_conv1d": 1, "delta_rule": 1}


def routed(layers, router="moe_topk_softmax"):
    return {router: layers, "grouped_matmul": 2 * layers}


FAMILIES = {
    "llama": (DENSE | {"mlp_bias": True}, LLAMA),
    "mistral": (DENSE | {"sliding_window": 8}, LLAMA),
    "mixtral": (DENSE | LOCAL_EXPERTS, LLAMA | routed(2)),
    "qwen2": (DENSE | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, LLAMA),
    "qwen2_moe": (DENSE | EXPERTS, LLAMA | routed(2) | {"clipped_swiglu": 4}),
    "qwen3": (DENSE, LLAMA | {"norm": 9}),
    "qwen3_moe": (DENSE | EXPERTS | {"mlp_only_layers": [0]}, LLAMA | routed(1) | {"norm": 9}),
    "qwen3_next": (HYBRID | EXPERTS, DELTA_NET | routed(2) | {"clipped_swiglu": 4}),
    "qwen3_5": (HYBRID, DELTA_NET),
    "qwen3_5_moe": (HYBRID | EXPERTS, DELTA_NET | routed(2) | {"clipped_swiglu": 4}),
    "olmo_hybrid": (HYBRID | {"linear_num_key_heads": 4, "linear_dt_min": 0.5, "linear_dt_max": 1.0}, DELTA_NET),
}
SPARSE_ATTENTION = ("deepseek_v4", "glm5_next")
WITH_VISION = ("qwen3_5", "qwen3_5_moe", "glm5_next")


def build(model_type, **changes):
    """In the form with a vision tower, if the family has one."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    settings = FAMILIES[model_type][0] | changes
    if model_type not in WITH_VISION:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        return stir(transformers.AutoModelForCausalLM.from_config(config))
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=settings,
        vision_config=VISION | {"num_position_embeddings": 16, "projection_intermediate_size": 16},
        image_token_id=IMAGE_TOKEN,
        vision_start_token_id=IMAGE_START,
    )
    return stir(transformers.AutoModelForImageTextToText.from_config(config))
