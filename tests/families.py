"""A small model of each family in the table of patch_transformers, and the kernels that its step should launch."""

import inspect

import pytest
import torch
import transformers
from qwen import EXPERTS, SMALL, as_users_load_it, stir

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
KDA = {
    "linear_head_dim": 16,
    "linear_num_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "mlp_layer_types": ["dense", "sparse"],
}
COMPRESSED = {
    "layer_types": ["sliding_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["hash_moe", "moe"],
    "sliding_window": 8,
    "q_lora_rank": 24,
    "o_groups": 2,
    "o_lora_rank": 16,
}
INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 128}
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
NO_MLP = {"norm": 5, "rotary": 4}
LLAMA = NO_MLP | {"swiglu": 2}
DELTA_NET = {"norm": 8, "rotary": 2, "swiglu": 2, "causal_conv1d": 1, "delta_rule_chunks": 1}


def routed(layers, router="moe_topk_softmax"):
    return {router: layers, "moe_experts": layers}


GROUPED = routed(1, "moe_biased_topk") | {"swiglu": 2}
KIMI = GROUPED | {"causal_conv1d": 1, "kda_gate": 1, "kda_chunks": 1}
HYPER = {"mhc_pre": 4, "mhc_post": 4}


FAMILIES = {
    "llama": (DENSE | {"mlp_bias": True}, LLAMA),
    "mistral": (DENSE | {"sliding_window": 8}, LLAMA),
    "mixtral": (DENSE | LOCAL_EXPERTS, NO_MLP | routed(2)),
    "qwen2": (DENSE | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, LLAMA),
    "qwen2_moe": (DENSE | EXPERTS, LLAMA | routed(2)),
    "qwen3": (DENSE, LLAMA | {"norm": 9}),
    "qwen3_moe": (DENSE | EXPERTS | {"mlp_only_layers": [0]}, LLAMA | routed(1) | {"norm": 9, "swiglu": 1}),
    "qwen3_next": (HYBRID | EXPERTS, DELTA_NET | routed(2)),
    "qwen3_5": (HYBRID, DELTA_NET),
    "qwen3_5_moe": (HYBRID | EXPERTS, DELTA_NET | routed(2)),
    "olmo_hybrid": (HYBRID | {"linear_num_key_heads": 4, "linear_dt_min": 0.5, "linear_dt_max": 1.0}, DELTA_NET),
    "gpt_oss": (
        DENSE | LOCAL_EXPERTS | {"sliding_window": 8},
        NO_MLP | routed(2),
    ),
    "glm4_moe": (DENSE | SHARED_EXPERTS | {"use_qk_norm": True}, LLAMA | GROUPED | {"norm": 9}),
    "deepseek_v3": (LATENT | SHARED_EXPERTS | {"first_k_dense_replace": 1}, LLAMA | GROUPED | {"norm": 9}),
    "deepseek_v32": (LATENT | SHARED_EXPERTS | INDEXER | {"first_k_dense_replace": 1}, LLAMA | GROUPED | {"norm": 9}),
    "glm_moe_dsa": (
        LATENT
        | SHARED_EXPERTS
        | INDEXER
        | {"mlp_layer_types": ["dense", "sparse"], "indexer_types": ["full", "shared"]},
        LLAMA | GROUPED | {"norm": 9},
    ),
    "kimi_linear": (LATENT | SHARED_EXPERTS | KDA, KIMI | {"norm": 8}),
    "deepseek_v4": (
        DENSE | SHARED_EXPERTS | INDEXER | COMPRESSED,
        HYPER
        | routed(2, "moe_biased_topk")
        | {"moe_biased_topk": 1, "mhc_head": 1}
        | {"norm": 13, "rotary": 6, "swiglu": 2},
    ),
    "glm5_next": (
        LATENT | SHARED_EXPERTS | KDA | INDEXER | {"qk_rope_head_dim": 0},
        KIMI | HYPER | {"norm": 8},
    ),
}
# These have kinds of layer that no other has. The others only reuse their adapters, or add a small one.
CORE = tuple(FAMILIES)
WINDOWED = DENSE | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
QK_NORMS = LLAMA | {"norm": 9}
JOINED = NO_MLP | {"clipped_swiglu": 2}
GEMMA = {"norm": 9, "rotary": 4, "geglu": 2}
# The sections of a head's 16 angles that go to time, height and width.
MROPE = DENSE | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
QWEN2_VL = MROPE | {"hidden_size": 64}
FAMILIES |= {
    "ministral": (WINDOWED, LLAMA),
    "ministral3": (DENSE, LLAMA),
    "smollm3": (DENSE | {"no_rope_layers": [1, 0]}, LLAMA | {"rotary": 2}),
    "exaone4": (WINDOWED, QK_NORMS | {"rotary": 2}),
    "seed_oss": (DENSE | {"attention_dropout": 0.0, "residual_dropout": 0.0}, LLAMA),
    "hunyuan_v1_dense": (DENSE, QK_NORMS),
    "hunyuan_v1_moe": (DENSE | {"num_experts": 3, "moe_topk": 3}, QK_NORMS | {"moe_experts": 2}),
    "olmo2": (DENSE, QK_NORMS),
    "olmo3": (WINDOWED, QK_NORMS),
    "olmoe": (DENSE | {"head_dim": 24, "num_experts": 3, "num_experts_per_tok": 3}, NO_MLP | routed(2) | {"norm": 9}),
    "granite": (DENSE | {"logits_scaling": 0.4, "attention_multiplier": 0.1}, LLAMA),
    "phi3": (DENSE | {"partial_rotary_factor": 0.5}, JOINED),
    "glm": (DENSE, JOINED),
    "glm4": (DENSE, JOINED | {"norm": 9}),
    "glm4_moe_lite": (LATENT | SHARED_EXPERTS | {"mlp_layer_types": ["dense", "sparse"]}, QK_NORMS | GROUPED),
    "ernie4_5": (DENSE, LLAMA),
    "ernie4_5_moe": (
        DENSE | {"moe_num_experts": 3, "moe_k": 3, "moe_intermediate_size": 16},
        LLAMA | {"moe_experts": 1},
    ),
    "minimax_m2": (DENSE | LOCAL_EXPERTS, NO_MLP | routed(2, "moe_biased_topk") | {"norm": 9}),
    "deepseek_v2": (LATENT | SHARED_EXPERTS | {"first_k_dense_replace": 1}, {"norm": 9, "swiglu": 2, "moe_experts": 1}),
    "cohere": (DENSE | {"logit_scale": 0.3}, {"rotary": 4, "swiglu": 2}),
    "cohere2": (WINDOWED | {"logit_scale": 0.3}, {"rotary": 2, "swiglu": 2}),
    "gemma": (DENSE, GEMMA | {"norm": 5}),
    "gemma2": (WINDOWED | {"final_logit_softcapping": 1.5, "attn_logit_softcapping": 1.0}, GEMMA),
    "gemma3_text": (WINDOWED, GEMMA | {"norm": 13}),
    "gemma3": (WINDOWED, GEMMA | {"norm": 13}),
    "qwen2_vl": (QWEN2_VL, LLAMA),
    "qwen2_5_vl": (QWEN2_VL, LLAMA),
    "qwen3_vl": (MROPE, QK_NORMS),
    "qwen3_vl_moe": (MROPE | EXPERTS, NO_MLP | routed(2) | {"norm": 9}),
    "llava": (DENSE | {"model_type": "llama"}, LLAMA),
    "mistral3": (DENSE | {"model_type": "mistral"}, LLAMA),
}
# What a step launches for sparse attention, where transformers gives it counts as its mask. An indexer has no backward.
COUNTS_ITS_TOKENS = hasattr(transformers.masking_utils, "create_compression_mask")
_ATTENDING = {"sparse_mla_forward": 2, "sparse_mla_backward": 2, "lightning_indexer_kernel": 1}
SPARSE_ATTENTION = {
    "deepseek_v32": _ATTENDING | {"lightning_indexer_kernel": 2},
    "glm_moe_dsa": _ATTENDING,
    "deepseek_v4": _ATTENDING | {"compress_kv_forward": 2, "compress_kv_backward": 1},
    "glm5_next": _ATTENDING | {"sparse_mla_forward": 1, "sparse_mla_backward": 1, "compress_kv_forward": 1},
}
QWEN_TOWER = VISION | {"num_position_embeddings": 16, "projection_intermediate_size": 16}
TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 4,
    "patch_size": 2,
}
TOWERS = dict.fromkeys(["qwen3_5", "qwen3_5_moe", "glm5_next"], QWEN_TOWER) | {
    "qwen2_vl": VISION | {"embed_dim": 16, "hidden_size": 64},
    "qwen2_5_vl": VISION | {"out_hidden_size": 64, "fullatt_block_indexes": [0], "window_size": 8},
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "gemma3": TOWER,
    "llava": TOWER | {"model_type": "clip_vision_model"},
    "mistral3": TOWER | {"model_type": "pixtral"},
}


def _stir(model):
    """The routers' buffers start as zeros too."""
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.uniform_(0, 0.3)
        elif name.endswith("tid2eid"):
            buffer.copy_(torch.rand(buffer.shape[0], model.config.n_routed_experts).topk(buffer.shape[1]).indices)
    return as_users_load_it(stir(model))


def build(model_type, **changes):
    """In the form with a vision tower, if the family has one."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    if model_type == "glm_moe_dsa" and not hasattr(
        inspect.getmodule(transformers.GlmMoeDsaModel), "apply_rotary_pos_emb_interleave"
    ):
        pytest.skip("this version's GLM-5 has another rotary embedding, and its indexer keeps keys between calls")
    settings = FAMILIES[model_type][0] | changes
    if model_type not in TOWERS:
        config = transformers.AutoConfig.for_model(model_type, **settings)
        model = _stir(transformers.AutoModelForCausalLM.from_config(config))
        if model_type == "gemma2":
            # SDPA would pass its soft cap over.
            model.set_attn_implementation("eager")
        return model
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=settings,
        vision_config=dict(TOWERS[model_type]),
        mm_tokens_per_image=4,
        image_token_id=IMAGE_TOKEN,
        vision_start_token_id=IMAGE_START,
    )
    return _stir(transformers.AutoModelForImageTextToText.from_config(config))


def with_scales_joined(results):
    """A hyper-connection has three scales and their head one. Alone, their gradients can cancel to mere rounding."""
    shapes = (3,), (1,)
    scales = [result for result in results if result.shape in shapes]
    return [result for result in results if result.shape not in shapes] + ([torch.cat(scales)] if scales else [])


def mixes_sequences(model_type, our_attention=False):
    """Whether this version of transformers gives its attention no way to keep packed sequences apart."""
    if model_type in SPARSE_ATTENTION:
        return not COUNTS_ITS_TOKENS
    if model_type == "gpt_oss" and not our_attention:
        return '"position_ids": position_ids' not in inspect.getsource(transformers.GptOssModel)
    return False
