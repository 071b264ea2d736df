"""For each `model_type`, the classes that we know and the adapter of each. A further family is one more row."""

from __future__ import annotations

from ._adapter import Adapter, Theirs
from ._experts import Experts, GptOssExperts
from ._hyper_connections import DeepseekV4Layer, Glm5NextLayer, HyperConnection, HyperHead
from ._kda import ForgetGate, KimiDeltaRule
from ._layer_functions import DeltaNetBlock, ShortConvolution
from ._linear_attention import LinearAttention
from ._loss import CausalLM
from ._mlp import MLP
from ._norms import GatedNorm, Norm, PromotingNorm, UnweightedNorm, ZeroCentredNorm
from ._rotary import DeinterleavingRotary, HalfTableRotary, Rotary
from ._routers import BiasedRouter, GroupedRouter, RoutingBlock, SoftmaxRouter
from ._self_attention import SelfAttention
from ._sparse_compressed import CompressedAttention, CompressedIndexer, CompressedStack, Compressor
from ._sparse_latent import Indexer, LatentAttention, LatentStack
from ._stack import Glm5NextStack, GptOssStack, Stack, VisionAndText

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
VISION: Parts = {"Model": VisionAndText(), "TextModel": Stack(recurrent=True), "ForConditionalGeneration": CausalLM()}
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
    "qwen3_5": _named("Qwen3_5", QWEN3_NEXT | VISION),
    "qwen3_5_moe": _named("Qwen3_5Moe", QWEN3_NEXT | VISION | SOFTMAX_EXPERTS),
    "olmo_hybrid": _named("OlmoHybrid", LLAMA | DELTA_NET | OLMO_HYBRID),
    "gpt_oss": _named("GptOss", GPT_OSS),
    "glm4_moe": _named("Glm4Moe", LLAMA | GROUPED_EXPERTS),
    "deepseek_v3": _named("DeepseekV3", LLAMA | GROUPED_EXPERTS | DEEPSEEK_V3),
    "deepseek_v32": _named("DeepseekV32", LLAMA | GROUPED_EXPERTS | DEEPSEEK_V32),
    "glm_moe_dsa": _named("GlmMoeDsa", LLAMA | GROUPED_EXPERTS | DEEPSEEK_V32),
    "kimi_linear": _named("KimiLinear", LLAMA | GROUPED_EXPERTS | KIMI_LINEAR),
    "deepseek_v4": _named("DeepseekV4", DEEPSEEK_V4),
    "glm5_next": _named("Glm5NextText", GLM5_TEXT) | _named("Glm5Next", GLM5_VISION),
}
