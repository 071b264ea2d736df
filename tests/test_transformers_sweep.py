"""attn_implementation="mindspeed_ops" on each model type that transformers can build small: right, or refused."""

import copy
import inspect
import re

import pytest
import torch
import transformers
from harness import DEVICE, KernelCalls, rms
from transformers.models.auto import modeling_auto

import mindspeed_ops

SMALL = {
    64: "hidden_size n_embd d_model dim embedding_size word_embed_proj_dim emb_dim hidden_size_per_layer_input",
    32: "intermediate_size ffn_dim n_inner d_ff hidden_dim moe_intermediate_size shared_expert_intermediate_size "
    "encoder_ffn_dim decoder_ffn_dim ffn_hidden_size intermediate_size_mlp shared_intermediate_size lru_width "
    "expert_ffn_hidden_size dense_intermediate_size",
    16: "head_dim global_head_dim d_kv kv_channels q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim "
    "v_head_dim mamba_d_state ssm_state_size mamba_chunk_size rotary_dim linear_key_head_dim "
    "linear_value_head_dim index_head_dim",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads attention_chunk_size "
    "decoder_attention_heads sliding_window local_attention num_hidden_layers n_layer n_layers num_layers "
    "encoder_layers decoder_layers num_decoder_layers num_experts num_local_experts n_routed_experts "
    "index_topk num_experts_per_tok moe_num_experts moe_k moe_topk mamba_n_heads "
    "linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group n_groups",
    128: "vocab_size vocab_size_per_layer_input",
    0: "pad_token_id num_kv_shared_layers",
}
SMALL = {name: size for size, names in SMALL.items() for name in names.split()}
REQUIRED = ("head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok", "vocab_size")
CHANGES = {"qwen2_moe": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 4}}
MODELS = dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "AutoModelForCausalLM")
MODELS |= dict.fromkeys(modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, "AutoModelForMaskedLM")
MODELS |= dict.fromkeys(("t5gemma", "t5", "bart"), "AutoModelForSeq2SeqLM")
# What each of these must do. They run in every test run, and the others with the slow tests.
KNOWN = dict.fromkeys(["bloom", "gpt_neox_japanese", "mpt", "git"], "refused")
KNOWN |= dict.fromkeys(["gpt2", "bert", "modernbert", "qwen2_moe", "t5gemma", "gemma3_text"], "on kernels")
KNOWN |= dict.fromkeys(["doge"], "in PyTorch")


def shrunk(config):
    """The settings of a small model like this one."""
    settings = {}
    for name, value in config.to_dict().items():
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            settings[name] = shrunk(inner) | {"model_type": inner.model_type}
        elif name in SMALL and (type(value) is int or (value is None and name in REQUIRED)):
            settings[name] = SMALL[name]
        elif name.endswith(("layer_types", "layers_block_type")) and value:
            settings[name] = (list(dict.fromkeys(value)) * 4)[:4]
    return settings


def small_eager_model(model_type):
    loader, kind = getattr(transformers, MODELS[model_type]), transformers.CONFIG_MAPPING[model_type]
    try:
        config = kind(**shrunk(kind()) | CHANGES.get(model_type, {}))
        with torch.device("meta"):
            size = loader.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
        if size > 3e7:
            pytest.skip(f"it keeps {size} parameters")
        model = loader.from_config(config, attn_implementation="eager").eval()
        for parameter in model.parameters():
            # Sharper attention shows a wrong mask. The rounding makes float16 hold the same weights.
            parameter.data = (parameter.data + 0.05 * torch.randn_like(parameter)).half().float()
        run(model, torch.randint(5, 96, (2, 12)))
    except Exception as error:
        assert model_type not in KNOWN, error
        pytest.skip(f"transformers cannot build or run it small: {type(error).__name__}")
    return model.to(DEVICE)


@torch.no_grad()
def run(model, ids, **call):
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        call["decoder_input_ids"] = ids
    return model(input_ids=ids, **call).logits.float()


def cases(eager):
    """Each call, with what it must give on its real tokens."""
    ids, index = torch.randint(5, 96, (2, 12)).to(DEVICE), torch.arange(12).to(DEVICE)
    yield "plain", ids, {}, index >= 0, run(eager, ids)
    for name, real in {"left": index > 2, "right": index < 9, "holes": (index < 4) | (index > 5)}.items():
        call = {"attention_mask": torch.stack([index >= 0, real]).long()}
        yield name, ids, call, real, run(eager, ids, **call)
    parameters = inspect.signature(eager.forward).parameters
    if "position_ids" in parameters and "decoder_input_ids" not in parameters:
        positions = torch.cat([index[:5], index[:7]]).expand(2, -1)
        parts = zip(ids.split([5, 7], 1), positions.split([5, 7], 1), strict=True)
        alone = torch.cat([run(eager, part, position_ids=own) for part, own in parts], 1)
        yield "packed", ids, {"position_ids": positions}, index >= 0, alone


def error_of(got, expected):
    return rms(got - expected) / rms(expected - expected.mean())


@pytest.mark.parametrize(
    "model_type", [pytest.param(name, marks=[pytest.mark.slow] * (name not in KNOWN)) for name in sorted(MODELS)]
)
def test_a_model_is_right_or_refused(model_type, monkeypatch, record_property):
    mindspeed_ops.register_transformers_attention()
    monkeypatch.setenv("MINDSPEED_OPS_STRICT", "0")
    eager = small_eager_model(model_type)
    try:
        ours = (
            type(eager)._from_config(copy.deepcopy(eager.config), attn_implementation="mindspeed_ops").to(DEVICE).eval()
        )
    except ValueError as error:
        assert 'attn_implementation="mindspeed_ops" cannot serve' in str(error)
        assert KNOWN.get(model_type, "refused") == "refused"
        return record_property("outcome", "refused")
    ours.load_state_dict(eager.state_dict())

    # In float32 the operator's reference runs, so that a wrong mask stands far above the rounding.
    calls = []
    monkeypatch.setattr(mindspeed_ops._core.dispatch, "warn_once", lambda message, **_: calls.append(message))
    for name, ids, call, real, expected in cases(eager):
        try:
            got = run(ours, ids, **call)
        except ValueError as error:
            assert name == "packed" and re.search("packed sequences|packs several", str(error))
            continue
        assert error_of(got[:, real], expected[:, real]) < 1e-3, name
    outcome = "in PyTorch" if not calls or all("4-D mask" in message for message in calls) else "on kernels"
    assert KNOWN.get(model_type, outcome) == outcome
    record_property("outcome", outcome)
    if KNOWN.get(model_type) == "on kernels":
        ours.half()
        for name, ids, call, real, expected in cases(eager):
            with KernelCalls() as recorder:
                assert error_of(run(ours, ids, **call)[:, real], expected[:, real]) < 1e-2, name
            assert len(recorder.calls) >= 4
