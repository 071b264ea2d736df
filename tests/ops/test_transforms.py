"""PyTorch's transforms give the right result for every operator, or they raise."""

import functools

import pytest
import torch
from every_operator import (
    energy,
    every_differentiable,
    every_operator,
    leaves_of,
    of_leaves,
    plain,
    run,
    sample,
    targets_of,
    through_torch_ops,
)
from harness import DEVICE, assert_agree, assert_same, lay_out
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import mindspeed_ops
from mindspeed_ops._core.operators import OPERATORS

pytestmark = pytest.mark.builtins


def gradients(call, leaves):
    return torch.autograd.grad(energy(call(*leaves)), leaves)


@every_differentiable
@pytest.mark.parametrize("way", ["function", "torch.ops", "reference"])
def test_func_grad(name, way):
    function = {
        "function": None,
        "torch.ops": through_torch_ops(name),
        "reference": getattr(mindspeed_ops.reference, name),
    }[way]
    call, leaves = of_leaves(name, function)
    got = torch.func.grad(lambda *given: energy(call(*given)), tuple(range(len(leaves))))(*leaves)
    assert_agree([gradient.detach() for gradient in got], [gradient.cpu() for gradient in gradients(call, leaves)])


@every_differentiable
def test_a_second_derivative_raises_along_every_input(name):
    """Each gradient depends on some input, and autograd must not take it for a constant."""
    call, leaves = of_leaves(name)
    exact_call, exact = of_leaves(name, getattr(mindspeed_ops.reference, name), dtype=torch.float64, device="cpu")
    for index in range(len(leaves)):
        first, exact_first = (
            torch.autograd.grad(energy(f(*x)), x[index], create_graph=True)
            for f, x in ((call, leaves), (exact_call, exact))
        )
        if not exact_first[0].requires_grad:
            continue
        seconds = torch.autograd.grad(exact_first[0].square().sum(), exact, allow_unused=True)
        for leaf in [leaf for leaf, second in zip(leaves, seconds, strict=True) if second is not None and second.any()]:
            with pytest.raises(RuntimeError, match="no double backward"):
                torch.autograd.grad(first[0].square().sum(), leaf, retain_graph=True)
            with pytest.raises(RuntimeError, match="no double backward"):
                penalty = torch.func.grad(lambda *given: energy(call(*given)), index)(*leaves).square().sum()
                torch.autograd.grad(penalty, leaf)


@every_operator
def test_forward_mode_raises_for_every_input(name):
    floats = [key for key, value in plain(sample(name)).items() if torch.is_tensor(value) and value.is_floating_point()]
    for key in floats:
        arguments = {k: v.detach() if torch.is_tensor(v) else v for k, v in plain(sample(name)).items()}
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has no forward-mode derivative"):
            OPERATORS[name].function(
                **arguments | {key: forward_ad.make_dual(arguments[key], torch.ones_like(arguments[key]))}
            )


@every_differentiable
def test_func_jvp_raises(name):
    call, leaves = of_leaves(name)
    with pytest.raises(NotImplementedError, match="has no forward-mode derivative"):
        torch.func.jvp(call, leaves, leaves)


@every_differentiable
@pytest.mark.compiler
def test_compiled_autograd(name):
    call, leaves = of_leaves(name)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        energy(call(*leaves)).backward()
    assert_same([leaf.grad for leaf in leaves], gradients(call, leaves))


@every_differentiable
@pytest.mark.compiler
@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program_has_the_same_gradients(name, decomposed):
    call, leaves = of_leaves(name)

    class Layer(torch.nn.Module):
        def forward(self, *leaves):
            return call(*leaves)

    program = torch.export.export(Layer(), leaves, strict=False)
    program = program.run_decompositions({}) if decomposed else program
    if decomposed and targets_of(name):
        # So it is for any change in place through copy_.
        with pytest.raises(RuntimeError, match="derivative for aten::copy is not implemented"):
            gradients(program.module(), leaves)
    else:
        assert_same(gradients(program.module(), leaves), gradients(call, leaves))


def save_our_operators(_, operator, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if operator.namespace == "mindspeed_ops" else CheckpointPolicy.PREFER_RECOMPUTE


@every_operator
def test_selective_checkpointing_that_saves_our_operators_skips_no_write(name):
    """The scale's gradient reads every result, and every target as it is after the call."""

    def layer(scale):
        arguments = {key: v.detach().clone() if torch.is_tensor(v) else v for key, v in made.items()}
        results = OPERATORS[name].function(**arguments)
        seen = [*(results if isinstance(results, tuple) else [results]), *(arguments[key] for key in targets_of(name))]
        return energy([tensor.float().nan_to_num(posinf=2, neginf=-2) * scale for tensor in seen if tensor is not None])

    made, scale = plain(sample(name)), torch.ones((), device=DEVICE, requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, save_our_operators)
    loss = checkpoint(layer, scale, use_reentrant=False, context_fn=contexts, preserve_rng_state=False)
    assert_same(torch.autograd.grad(loss, scale), torch.autograd.grad(layer(scale), scale))


# The backward of a norm reads these two, and a copy of the sum would cost it a third more traffic.
KEPT_RESULTS = {"npu_add_rms_norm_bias": {1, 2}, "l2norm_fwd": {1}}
# That of attention reads the output.
KEPT_RESULTS |= {name: {0} for name in OPERATORS if name.startswith("flash_attn")}
KEPT_RESULTS |= {name: {0} for name in ("infllmv2_attn_varlen_func", "infllmv2_attention", "sparse_mla")}


@every_differentiable
def test_a_result_may_change_in_place_before_the_backward(name):
    call, leaves = of_leaves(name)
    for index in range(len(call(*leaves))):
        results = call(*leaves)
        doubled = [2 * result if i == index else result for i, result in enumerate(call(*leaves))]
        results[index].mul_(2)
        if index in KEPT_RESULTS.get(name, ()):
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                torch.autograd.grad(energy(results), leaves)
        else:
            assert_same(torch.autograd.grad(energy(results), leaves), torch.autograd.grad(energy(doubled), leaves))


def test_the_routers_ids_may_change_in_place_too():
    logits = lay_out(torch.randn(5, 8)).requires_grad_()
    weights, ids = mindspeed_ops.moe_topk_softmax(logits, 2)
    ids -= 4
    assert_same(
        torch.autograd.grad(energy([weights]), logits),
        gradients(lambda x: mindspeed_ops.moe_topk_softmax(x, 2)[:1], (logits,)),
    )


PACKED = [name for name in OPERATORS if "cu_seqlens" in sample(name, device="meta")]


@pytest.mark.compiler
@pytest.mark.parametrize("name", [*PACKED, "flash_attn_varlen_func", "infllmv2_attention"])
def test_cu_seqlens_may_be_made_from_data_inside_the_graph(name):
    def layer(**arguments):
        # Every entry is kept, and the graph cannot know that.
        made = {key: v[(v >= 0).nonzero()[:, 0]] for key, v in arguments.items() if key.startswith("cu_seqlens")}
        return OPERATORS[name].function(**{**arguments, **made})

    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(run(name, torch.compile(layer, fullgraph=True, backend="aot_eager")), run(name))


@pytest.mark.compiler
@pytest.mark.parametrize("name", PACKED)
def test_an_export_takes_any_number_of_sequences(name):
    arguments = {
        key: v.detach() if torch.is_tensor(v) else v for key, v in sample(name).items() if key != "initial_state"
    }
    offsets = arguments.pop("cu_seqlens")

    class Layer(torch.nn.Module):
        def forward(self, cu_seqlens):
            results = OPERATORS[name].function(cu_seqlens=cu_seqlens, **arguments)
            return results if isinstance(results, tuple) else (results,)

    program = torch.export.export(
        Layer(), (offsets,), dynamic_shapes=[{0: torch.export.Dim("entries", min=3)}], strict=False
    )
    more = torch.cat([offsets[:1], offsets[:1] + 1, offsets[1:]])
    assert_same(program.module()(more), Layer()(more))


@pytest.mark.parametrize("name", [name for name in OPERATORS if not leaves_of(name) and not targets_of(name)])
def test_without_a_gradient_a_backward_raises(name):
    arguments = sample(name)
    floats = {key: v.requires_grad_() for key, v in arguments.items() if torch.is_tensor(v) and v.is_floating_point()}
    results = OPERATORS[name].function(**arguments)
    if torch.is_tensor(results) and not results.is_floating_point():
        pytest.skip("indices take no gradient")
    for leaf in floats.values():
        with pytest.raises(RuntimeError, match=r"the derivative for mindspeed_ops::\w+ is not implemented"):
            torch.autograd.grad(energy(results if isinstance(results, tuple) else [results]), leaf, retain_graph=True)
