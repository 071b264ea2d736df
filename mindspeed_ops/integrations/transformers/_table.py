"""For each `model_type`, the classes that we know and the adapter of each. A further family is one more row."""

from __future__ import annotations

from ._adapter import Adapter
from ._experts import Experts
from ._layer_functions import DeltaNetBlock
from ._linear_attention import LinearAttention
from ._loss import CausalLM
from ._mlp import MLP
from ._norms import GatedNorm, Norm, PromotingNorm, ZeroCentredNorm
from ._packing import VisionAndText
from ._rotary import Rotary
from ._routers import SoftmaxRouter
from ._self_attention import SelfAttention
from ._stack import Stack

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
    "olmo_hybrid": _named("OlmoHybrid", LLAMA | DELTA_NET | {"RMSNorm": Norm()}),
}
