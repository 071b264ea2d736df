"""For each `model_type`, the classes that we know and the adapter of each. A further family is one more row."""

from __future__ import annotations

from ._adapter import Adapter, Theirs
from ._experts import Experts, GptOssExperts
from ._hyper_connections import DeepseekV4Layer, Glm5NextLayer, HyperConnection, HyperHead
from ._kda import ForgetGate, KimiDeltaRule
from ._layer_functions import DeltaNetBlock, ShortConvolution
from ._linear_attention import LinearAttention
from ._loss import CausalLM, cohere_logits, gemma_logits, granite_logits
from ._mlp import MLP, DropoutMLP, GeluMLP, JoinedMLP
from ._norms import GatedNorm, Norm, PromotingNorm, UnweightedNorm, ZeroCentredNorm
from ._rotary import DeinterleavingRotary, HalfTableRotary, PairRotary, Rotary, SplitTablePairRotary
from ._routers import BiasedRouter, GroupedRouter, MiniMaxRouter, RoutingBlock, SoftmaxRouter
from ._self_attention import Ministral3Attention, SelfAttention
from ._sparse_compressed import CompressedAttention, CompressedIndexer, CompressedStack, Compressor
from ._sparse_latent import Indexer, LatentAttention, LatentStack
from ._stack import GemmaStack, Glm5NextStack, GptOssStack, Stack
from ._vision import Gemma3VisionAndText, VisionAndText

Parts = dict[str, Adapter]

LLAMA: Parts = {
    "RMSNorm": PromotingNorm(),
    "Attention": SelfAttention(apply_rotary_pos_emb=Rotary()),
    "MLP": MLP(),
    "Model": Stack(),
    "ForCausalLM": CausalLM(),
}
SOFTMAX_EXPERTS: Parts = {"TopKRouter": SoftmaxRouter(), "Experts": Experts()}
DELTA_NET: Parts = {"GatedDeltaNet": LinearAttention(), "RMSNormGated": GatedNorm(), "Model": Stack(recurrent=True)}
QWEN3_NEXT: Parts = LLAMA | DELTA_NET | {"RMSNorm": ZeroCentredNorm(), "DecoderLayer": DeltaNetBlock()}
VISION: Parts = {"Model": VisionAndText(), "ForConditionalGeneration": CausalLM()}
QWEN3_5: Parts = QWEN3_NEXT | VISION | {"TextModel": Stack(recurrent=True)}
# transformers 5.2 has the experts under the last name.
GROUPED_EXPERTS: Parts = {
    "TopkRouter": GroupedRouter(),
    "MoE": RoutingBlock(),
    "Experts": Experts(),
    "NaiveMoe": Experts(),
}
KDA: Parts = {"ForgetGate": ForgetGate(), "RMSNormGated": GatedNorm()}
HYPER_CONNECTIONS: Parts = {"UnweightedRMSNorm": UnweightedNorm(), "HyperConnection": HyperConnection()}

GPT_OSS: Parts = SOFTMAX_EXPERTS | {
    "RMSNorm": Norm(),
    "Attention": SelfAttention(apply_rotary_pos_emb=HalfTableRotary()),
    "Experts": GptOssExperts(),
    "Model": GptOssStack(),
    "ForCausalLM": CausalLM(),
}
OLMO_HYBRID: Parts = {
    "RMSNorm": Norm(),
    "ShortConvolution": ShortConvolution(),
    "LinearAttentionDecoderLayer": DeltaNetBlock(),
}
DEEPSEEK_V3: Parts = {
    "Attention": SelfAttention(apply_rotary_pos_emb=Rotary(), apply_rotary_pos_emb_interleave=DeinterleavingRotary())
}
DEEPSEEK_V32: Parts = {
    "Attention": LatentAttention(apply_rotary_pos_emb_interleave=DeinterleavingRotary()),
    "Indexer": Indexer(),
    "Model": LatentStack(),
    "ForCausalLM": CausalLM(is_dense=False),
}
KIMI_LINEAR: Parts = KDA | {
    "Attention": SelfAttention(),
    "DeltaAttention": LinearAttention(KimiDeltaRule),
    "Model": Stack(recurrent=True),
}
DEEPSEEK_V4: Parts = HYPER_CONNECTIONS | {
    "RMSNorm": Norm(),
    "Attention": CompressedAttention(),
    "Compressor": Compressor(),
    "Indexer": CompressedIndexer(),
    "MLP": MLP("limit"),
    "TopKRouter": BiasedRouter(),
    "HashRouter": Theirs("it looks its experts up by token, and ranks none"),
    "Experts": Experts("limit"),
    "DecoderLayer": DeepseekV4Layer(),
    "HyperHead": HyperHead(),
    "Model": CompressedStack(),
    "ForCausalLM": CausalLM(is_dense=False),
}
GLM5_TEXT: Parts = {
    **KDA,
    **HYPER_CONNECTIONS,
    "RMSNorm": PromotingNorm(),
    "LinearAttention": LinearAttention(KimiDeltaRule),
    "Attention": LatentAttention(),
    "Indexer": Indexer(pools=True),
    "MLP": MLP("swiglu_limit"),
    "TopkRouter": GroupedRouter(),
    "Experts": Experts("swiglu_limit"),
    "DecoderLayer": Glm5NextLayer(),
    "Model": Glm5NextStack(),
}
GLM5_VISION: Parts = {
    "RMSNorm": PromotingNorm(),
    "VisionMLP": MLP("swiglu_limit"),
    "Model": VisionAndText(),
    "ForConditionalGeneration": CausalLM(is_dense=False),
}
QWEN_VL: Parts = LLAMA | {"Model": Stack(has_text_positions=True)}
QWEN2_VL: Parts = QWEN_VL | VISION | {"TextModel": QWEN_VL["Model"]}
OLMO: Parts = LLAMA | {"RMSNorm": Norm()}
ERNIE: Parts = LLAMA | {"Attention": SelfAttention(apply_rotary_pos_emb=SplitTablePairRotary())}
GLM: Parts = ERNIE | {"MLP": JoinedMLP()}
GEMMA: Parts = LLAMA | {"RMSNorm": ZeroCentredNorm(), "MLP": GeluMLP(), "Model": GemmaStack()}
GEMMA2: Parts = GEMMA | {"ForCausalLM": CausalLM(logit_options=gemma_logits)}
GEMMA3: Parts = GEMMA2 | VISION | {"TextModel": GemmaStack(), "Model": Gemma3VisionAndText()}
COHERE: Parts = LLAMA | {
    "LayerNorm": Theirs("we have no norm that subtracts the mean"),
    "Attention": SelfAttention(apply_rotary_pos_emb=PairRotary()),
    "ForCausalLM": CausalLM(logit_options=cohere_logits),
}
MINISTRAL3: Parts = {"Attention": Ministral3Attention(apply_rotary_pos_emb=Rotary())}
OWN_ROUTER: Parts = {"Experts": Experts()} | dict.fromkeys(
    ("Gate", "TopKRouter", "TopkRouter"), Theirs("we have no operator for its way of routing")
)


def _named(prefix: str, parts: Parts) -> Parts:
    return {prefix + role: adapter for role, adapter in parts.items()}


FAMILIES: dict[str, Parts] = {
    "llama": _named("Llama", LLAMA),
    "mistral": _named("Mistral", LLAMA),
    "mixtral": _named("Mixtral", LLAMA | SOFTMAX_EXPERTS),
    "qwen2": _named("Qwen2", LLAMA),
    "qwen2_moe": _named("Qwen2Moe", LLAMA | SOFTMAX_EXPERTS),
    "qwen3": _named("Qwen3", LLAMA),
    "qwen3_moe": _named("Qwen3Moe", LLAMA | SOFTMAX_EXPERTS),
    "qwen3_next": _named("Qwen3Next", QWEN3_NEXT | SOFTMAX_EXPERTS),
    "qwen3_5": _named("Qwen3_5", QWEN3_5),
    "qwen3_5_moe": _named("Qwen3_5Moe", QWEN3_5 | SOFTMAX_EXPERTS),
    "olmo_hybrid": _named("OlmoHybrid", LLAMA | DELTA_NET | OLMO_HYBRID),
    "gpt_oss": _named("GptOss", GPT_OSS),
    "glm4_moe": _named("Glm4Moe", LLAMA | GROUPED_EXPERTS),
    "deepseek_v3": _named("DeepseekV3", LLAMA | GROUPED_EXPERTS | DEEPSEEK_V3),
    "deepseek_v32": _named("DeepseekV32", LLAMA | GROUPED_EXPERTS | DEEPSEEK_V32),
    "glm_moe_dsa": _named("GlmMoeDsa", LLAMA | GROUPED_EXPERTS | DEEPSEEK_V32),
    "kimi_linear": _named("KimiLinear", LLAMA | GROUPED_EXPERTS | KIMI_LINEAR),
    "deepseek_v4": _named("DeepseekV4", DEEPSEEK_V4),
    "glm5_next": _named("Glm5NextText", GLM5_TEXT) | _named("Glm5Next", GLM5_VISION),
    "ministral": _named("Ministral", LLAMA),
    "ministral3": _named("Ministral3", LLAMA | MINISTRAL3),
    "smollm3": _named("SmolLM3", LLAMA),
    "exaone4": _named("Exaone4", LLAMA),
    "seed_oss": _named("SeedOss", LLAMA | {"MLP": DropoutMLP()}),
    "hunyuan_v1_dense": _named("HunYuanDenseV1", LLAMA),
    "hunyuan_v1_moe": _named("HunYuanMoEV1", LLAMA | OWN_ROUTER),
    "olmo2": _named("Olmo2", OLMO),
    "olmo3": _named("Olmo3", OLMO),
    "olmoe": _named("Olmoe", LLAMA | SOFTMAX_EXPERTS),
    "granite": _named("Granite", LLAMA | {"ForCausalLM": CausalLM(logit_options=granite_logits)}),
    "phi3": _named("Phi3", LLAMA | {"MLP": JoinedMLP()}),
    "glm": _named("Glm", GLM),
    "glm4": _named("Glm4", GLM),
    "glm4_moe_lite": _named("Glm4MoeLite", LLAMA | GROUPED_EXPERTS | DEEPSEEK_V3),
    "ernie4_5": _named("Ernie4_5", ERNIE),
    "ernie4_5_moe": _named("Ernie4_5_Moe", ERNIE | OWN_ROUTER),
    "minimax_m2": _named("MiniMaxM2", LLAMA | SOFTMAX_EXPERTS | {"TopKRouter": MiniMaxRouter()}),
    "deepseek_v2": _named("DeepseekV2", LLAMA | OWN_ROUTER | {"Attention": SelfAttention()}),
    "cohere": _named("Cohere", COHERE),
    "cohere2": _named("Cohere2", COHERE),
    "gemma": _named("Gemma", GEMMA),
    "gemma2": _named("Gemma2", GEMMA2),
    "gemma3_text": _named("Gemma3", GEMMA3),
    "gemma3": _named("Gemma3", GEMMA3),
    "qwen2_vl": _named("Qwen2VL", QWEN2_VL),
    "qwen2_5_vl": _named("Qwen2_5_VL", QWEN2_VL),
    "qwen3_vl": _named("Qwen3VLText", QWEN_VL) | _named("Qwen3VL", VISION),
    "qwen3_vl_moe": _named("Qwen3VLMoeText", QWEN_VL | SOFTMAX_EXPERTS) | _named("Qwen3VLMoe", VISION),
    # These two hold a text model of another family.
    "llava": _named("Llava", VISION),
    "mistral3": _named("Mistral3", VISION | {"RMSNorm": PromotingNorm()}),
}
