"""Packages with the paths and names of verl 0.9 and of Megatron, whose functions only say that they were reached."""

THEIRS = "def {}(*args, **kwargs):\n    return 'theirs'\n"
SOURCES = {
    "verl/__init__.py": "import importlib, os\n"
    "for name in filter(None, os.getenv('VERL_USE_EXTERNAL_MODULES', '').split(',')):\n"
    "    importlib.import_module(name)\n",
    "verl/utils/torch_functional.py": THEIRS.format("logprobs_from_logits") + THEIRS.format("entropy_from_logits"),
    "verl/utils/experimental/torch_functional.py": THEIRS.format("forward")
    + "class FusedLinearForPPO:\n    chunk_size = 512\n    forward = forward\n",
    "verl/utils/kernel/linear_cross_entropy.py": THEIRS.format("linear_cross_entropy"),
    "verl/utils/megatron/tensor_parallel.py": THEIRS.format("vocab_parallel_log_probs_from_logits")
    + THEIRS.format("vocab_parallel_entropy"),
    "verl/models/mcore/model_forward_fused.py": "from verl.utils.kernel.linear_cross_entropy import *\n",
    "megatron/core/parallel_state.py": "import torch\n"
    "def get_tensor_model_parallel_group():\n    return torch.distributed.group.WORLD\n",
}


def lay_out_verl(folder):
    for name, source in SOURCES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(source)
    return folder
