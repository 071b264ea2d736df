"""Small Qwen models with DeltaNet layers, and ways to compare a patched model with an unpatched one."""

import contextlib
import inspect
import sys
import tempfile
from collections import Counter

import pytest
import torch
import transformers
from harness import DEVICE, KernelCalls, rms
from transformers.models.qwen3_next import modeling_qwen3_next

SMALL = {
    "vocab_size": 64,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
# Every token takes every expert, since rounding could tip a choice between two. The tests of routing change that.
EXPERTS = {
    "num_experts": 3,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "router_aux_loss_coef": 0.5,
}
SPARSE = {"num_experts": 6, "num_experts_per_tok": 2}
FAMILIES = {
    "Qwen3Next": ("Qwen3NextConfig", EXPERTS),
    "Qwen3_5": ("Qwen3_5TextConfig", {"intermediate_size": 32}),
    "Qwen3_5Moe": ("Qwen3_5MoeTextConfig", EXPERTS),
}
MOE_FAMILIES = ["Qwen3Next", "Qwen3_5Moe"]
# fp16 rounds eight times finer than bf16, and so shows smaller mistakes.
HALF = {"cube_dtype": torch.float16}


def configure(family="Qwen3Next", **changes):
    config, extra = FAMILIES[family]
    return getattr(transformers, config)(**SMALL | extra | changes)


@torch.no_grad()
def stir(model):
    """Fresh norm weights are all alike, and fresh gates forget a token at once. Both would hide mistakes."""
    for name, parameter in model.named_parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
        if name.endswith("A_log"):
            parameter.uniform_(-4, -1)
    return model.to(DEVICE)


def as_users_load_it(model, **options):
    """from_pretrained sets a model up otherwise than its constructor does, and trainers then change its mode."""
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, **options).to(DEVICE).train()


def build(family="Qwen3Next", **changes):
    return as_users_load_it(stir(getattr(transformers, f"{family}ForCausalLM")(configure(family, **changes))))


def tokens(*shape):
    return torch.randint(64, shape).to(DEVICE)


@contextlib.contextmanager
def counting():
    """How often each kernel ran, once the block has ended."""
    kernels = Counter()
    with KernelCalls() as recorder:
        yield kernels
    kernels.update(kernel._opname for kernel, _, _ in recorder.calls)
    # It launches nothing.
    del kernels["dependence"]


def gradients(model, loss):
    # Scaled, as any training in fp16 is.
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [each for each in torch.autograd.grad(256 * loss, trained, allow_unused=True) if each is not None]


def step(model, ids, **options):
    """The loss and every gradient, and the kernels that ran."""
    with counting() as kernels:
        loss = model(input_ids=ids, **{"labels": ids, "use_cache": False} | options).loss
        results = [loss, *gradients(model, loss)]
    return results, kernels


def snapshot(model):
    """All of a model that a patch could touch."""
    modules = [
        {name: dict(value) if isinstance(value, dict) else id(value) for name, value in vars(module).items()}
        # generate() and train() set these.
        | {"rope_deltas": None, "_kernels_mode": None}
        for module in model.modules()
    ]
    return modules, dict(vars(sys.modules[type(model).__module__]))


def assert_near(got, expected, tolerance=1e-2):
    for index, (first, second) in enumerate(zip(got, expected, strict=True)):
        assert first.shape == second.shape
        assert first.dtype == second.dtype
        assert rms(first.double() - second.double()) < tolerance * rms(second.double()), f"result {index}"


# transformers has renamed the cache.
CACHE = "cache" if "cache" in inspect.signature(transformers.Qwen3NextModel.forward).parameters else "past_key_values"
_layer = inspect.getsource(modeling_qwen3_next.Qwen3NextGatedDeltaNet)
# In older versions a layer's cache serves one more token at a time, unpatched too, and there is no other kind of cache.
PREFILLS_IN_PARTS = "initial_state=None" not in _layer
HOLDS_FUNCTIONS = "self.chunk_gated_delta_rule" in _layer
with_general_caches = pytest.mark.skipif(HOLDS_FUNCTIONS, reason="this version's DeltaNet has one kind of cache")
# Its mask is a matter of `if`, which a graph cannot take.
with_traceable_models = pytest.mark.skipif(
    hasattr(transformers.Qwen3NextModel, "_update_linear_attn_mask"), reason="this version's model branches on a tensor"
)


def for_each_value_head(q, k, v, *others):
    """transformers 5.2's own rules need that."""
    return *(x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k)), v, *others
