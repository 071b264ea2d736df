"""Runs the operators on DTensors, beside the same calls on whole tensors. Started on two ranks by test_sharding.py."""

import copy

import torch
from every_operator import OPERATORS, energy, leaves_of, plain, sample
from harness import as_tuple
from qwen import assert_near, build, counting, tokens
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    PrepareModuleInput,
    PrepareModuleOutput,
    SequenceParallel,
    parallelize_module,
)

import mindspeed_ops
from mindspeed_ops._core.tensors import TABLES

# Once there is a process group, only its first rank would save the model that `build` loads again.
torch.manual_seed(0)
model, ids = build("Qwen3_5"), tokens(2, 10)
distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def results_of(name, arguments):
    leaves = [arguments[key].requires_grad_() for key in leaves_of(name)]
    given = {key: value.clone() if torch.is_tensor(value) else value for key, value in arguments.items()}
    with CommDebugMode() as communication:
        outputs = as_tuple(OPERATORS[name].function(**given))
    outputs = [whole(output) for output in outputs]
    gradients = torch.autograd.grad(energy(outputs), leaves) if leaves else []
    return [*outputs, *map(whole, gradients)], communication.get_total_counts()


def check(name, dim):
    """The first tensor is sharded along `dim`, and so are the others that start with the same sizes."""
    arguments = {
        key: v.detach() if torch.is_tensor(v) else v
        for key, v in plain(sample(name, OPERATORS[name].dtypes[-1])).items()
    }
    tensors = {key: value for key, value in arguments.items() if torch.is_tensor(value)}
    first = next(iter(tensors.values()))
    if dim >= first.dim():
        return None
    sharded = {
        key: distribute_tensor(
            value, mesh, [Shard(dim) if value.shape[: dim + 1] == first.shape[: dim + 1] else Replicate()]
        )
        for key, value in tensors.items()
    }
    got, messages = results_of(name, arguments | sharded)
    assert_near(got, results_of(name, arguments)[0], 1e-5)
    return messages


for name, operator in OPERATORS.items():
    rows = TABLES[operator.kernels[0]].rows
    if rows is not None or name == "inplace_rope":
        messages = [check(name, dim) for dim in range(4)]
        assert messages[0] == 0 or rows == [], f"{name} communicated to work on its rows"
        print(name, "takes DTensors")

# Each norm of a patched model works on its own half of the sequence.
expected = copy.deepcopy(model)
for each in (model, expected):
    mindspeed_ops.patch_transformers(each, cube_dtype=torch.float16)
norms = [name for name, _ in model.named_modules() if name.endswith(("layernorm", "model.norm"))]
for style in (
    lambda: PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1)),
    SequenceParallel,
    lambda: PrepareModuleOutput(output_layouts=Shard(1), desired_output_layouts=Replicate()),
):
    parallelize_module(model, mesh, {name: style() for name in norms})
with counting() as kernels:
    losses = [each(input_ids=ids, labels=ids, use_cache=False).loss for each in (model, expected)]
got, wanted = (
    [loss, *map(whole, torch.autograd.grad(256 * loss, list(each.parameters())))]
    for loss, each in zip(losses, (model, expected), strict=True)
)
assert_near(got, wanted, 1e-3)
assert kernels["norm_forward"] == 16 and all(isinstance(model.get_submodule(name).weight, DTensor) for name in norms)
print("the model runs under sequence parallelism")
distributed.destroy_process_group()
