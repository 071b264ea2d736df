"""Times a training step of each family that patch_transformers knows, patched and unpatched, on the host.

Both models have one type and one thread, and the time is the process's own. In bfloat16 every operator is a kernel.
In float32 the cube's operators run their PyTorch references, and the loss is not fused.
"""

from __future__ import annotations

import argparse
import copy
import functools
import os
import statistics
import time
import warnings
from typing import Any

import measure
import torch
from publish import ROOT, fill
from run import Table
from torch import Tensor

import mindspeed_ops

# A family takes those that its config has.
SIZES = {
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "q_lora_rank": 256,
    "kv_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "index_n_heads": 4,
    "linear_num_heads": 4,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 16,
    "num_local_experts": 16,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
    "first_k_dense_replace": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 512}
# The other families have the same kinds of layer as one of these.
TIMED = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5"),
    *("qwen3_5_moe", "olmo_hybrid", "gpt_oss", "glm4_moe", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"),
    *("kimi_linear", "deepseek_v4", "glm5_next", "phi3", "gemma2"),
)
EXCEPTIONS: dict[str, dict[str, int]] = {
    "deepseek_v3": {"head_dim": 64},
    "deepseek_v4": {"num_key_value_heads": 1, "intermediate_size": 256},
    "gpt_oss": {"intermediate_size": 256},
    "mixtral": {"intermediate_size": 256},
}


def build(family: str, dtype: torch.dtype) -> Any:
    import transformers

    defaults = transformers.AutoConfig.for_model(family)
    sizes = {name: size for name, size in SIZES.items() if hasattr(defaults.get_text_config(), name)}
    sizes |= EXCEPTIONS.get(family, {})
    if hasattr(defaults, "vision_config"):
        config = transformers.AutoConfig.for_model(family, text_config=sizes, vision_config=VISION)
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def _product(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    out = a.new_empty(a.shape[0], b.shape[1]) if out is None else out.resize_(a.shape[0], b.shape[1])
    wide = b.float()
    # A few rows at a time, so that the wide copies do not set the step's peak memory.
    for rows, results in zip(a.split(256), out.split(256), strict=True):
        results.copy_(torch.addmm(wide.new_empty(()), rows.float(), wide, beta=0))
    return out


def multiply_in_float32() -> torch.library.Library:
    """Makes `torch.mm` do so for as long as the result lives, for both models alike.

    Without bf16 instructions, PyTorch's own bf16 products are up to 40 times as slow. They would hide all other work,
    and flatter each of our operators that has a product in it.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("mm", _product, "CPU")
        library.impl("mm.out", _product, "CPU")
    return library


def step(model: Any, ids: Tensor) -> list[Tensor]:
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    model.zero_grad()
    return [loss.detach()]


def row(name: str, plain: Any, tokens: int, rounds: int) -> list[str]:
    ours, ids = copy.deepcopy(plain.train()), torch.randint(SIZES["vocab_size"], (1, tokens))
    steps = [functools.partial(step, model, ids) for model in (ours, plain)]
    with mindspeed_ops.patch_transformers(ours, linear_cross_entropy=plain.dtype == torch.bfloat16):
        # This also warms both up.
        peaks = [measure.peak_bytes(each, "cpu") / 2**20 for each in steps]
        times, losses = [], []
        for each in steps * rounds:
            start = time.process_time()
            losses += each()
            times.append(1000 * (time.process_time() - start))
    if not torch.allclose(losses[0], losses[1], rtol=0.01):
        raise SystemExit(f"{name}: the patched loss is {losses[0]}, and the unpatched one {losses[1]}")
    ms, plain_ms = statistics.median(times[::2]), statistics.median(times[1::2])
    return [name, str(tokens), f"{ms:.0f}", f"{plain_ms:.0f}", f"{plain_ms / ms:.2f}x", *(f"{p:.0f}" for p in peaks)]


def main() -> None:
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", action="append", default=[], choices=TIMED, help="default: all")
    parser.add_argument("--pretrained", action="append", default=[], help="a name on the hub, or a folder")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument(
        "--own-products",
        action=argparse.BooleanOptionalAction,
        default=torch.cpu._is_avx512_bf16_supported(),
        help="leave PyTorch's bf16 matrix products as they are (default: on a CPU with AVX-512 BF16)",
    )
    parser.add_argument("--tokens", type=int, default=256, help="for a family; a pretrained model gets 1024")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--publish", action="store_true", help="time every family, and write the table into the docs")
    options = parser.parse_args()
    if options.tokens < 2 or options.rounds < 1:
        parser.error(f"--tokens must be at least 2 and --rounds 1, got {options.tokens} and {options.rounds}")
    dtype = getattr(torch, options.dtype)
    os.environ["MINDSPEED_OPS_STRICT"] = "1" if dtype == torch.bfloat16 else "0"
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    warnings.filterwarnings("ignore", ".* runs its PyTorch reference")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    _library = multiply_in_float32() if dtype == torch.bfloat16 and not options.own_products else None

    every_family = options.publish or not (options.family or options.pretrained)
    table = Table("model", "tokens", "patched, ms", "unpatched, ms", "speed-up", "patched peak, MiB", "unpatched, MiB")
    for name in TIMED if every_family else options.family:
        if name in transformers.CONFIG_MAPPING:
            table.add(*row(name, build(name, dtype), options.tokens, options.rounds))
    for name in options.pretrained:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        table.add(*row(name, model, 1024, options.rounds))
    if options.publish:
        fill(ROOT / "docs/benchmarks.md", {f"steps in {options.dtype}": table.lines})


if __name__ == "__main__":
    main()
