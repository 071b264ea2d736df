"""The public operators in `torch.ops.mindspeed_ops`."""

import inspect

import pytest
import torch
from every_operator import NO_KERNELS, every_operator, run, through_torch_ops
from harness import assert_same, lay_out, randn

import mindspeed_ops
from mindspeed_ops._core.operators import OPERATORS

ops = torch.ops.mindspeed_ops


@every_operator
def test_it_is_there_under_its_own_name_and_signature(name):
    parameters = [
        p
        for p in inspect.signature(OPERATORS[name].function).parameters.values()
        if p.kind is not p.VAR_KEYWORD and (p.name, p.kind) != ("cp_context", p.KEYWORD_ONLY)
    ]
    arguments = through_torch_ops(name)._schema.arguments
    assert [(a.name, a.has_default_value()) for a in arguments] == [
        (p.name, p.default is not p.empty) for p in parameters
    ]
    assert_same(run(name, through_torch_ops(name)), run(name))


@every_operator
def test_the_bare_name_has_one_schema_and_reaches_the_public_form(name, monkeypatch):
    assert getattr(ops, name).overloads() == ["default"]
    monkeypatch.setattr(mindspeed_ops._core.dispatch, "_kernel_problem", lambda *_: NO_KERNELS)
    with pytest.raises(RuntimeError, match=f"{name} has no kernel for this call"):
        run(name, getattr(ops, name))


def test_positional_arguments_mean_what_they_mean_to_the_function():
    q = lay_out(randn(3, 2, 8))
    assert ops.gdn_qk_map(q, q, 4)[0].shape == (3, 4, 8)
    g, offsets = lay_out(torch.ones(1, 5, 1, dtype=torch.bfloat16)), lay_out(torch.tensor([0, 2, 5]))
    sums = ops.chunk_local_cumsum(g, 4, True, 2.0, offsets)
    assert (sums.dtype, sums.cpu().flatten().tolist()) == (torch.float32, [4, 2, 6, 4, 2])


def test_an_operator_with_two_kinds_of_result():
    x = lay_out(randn(3, 8))
    assert_same(ops.rms_norm_gated(x, x, None, prenorm=True), mindspeed_ops.rms_norm_gated(x, x, None, prenorm=True))
    assert ops.causal_conv1d(x[None], x)[1] is None


@pytest.mark.compiler
@pytest.mark.builtins
@every_operator
def test_it_compiles_through_torch_ops(name):
    def layer(**arguments):
        results = operator(**arguments)
        # One that is also an argument that changed is counted once.
        return None if name == "inplace_rope" else results

    operator = through_torch_ops(name)
    torch.compiler.reset()
    assert_same(run(name, torch.compile(layer, fullgraph=True, backend="aot_eager")), run(name))


def test_the_binding_refuses_optional_inputs_of_a_type_that_a_chip_would_misread():
    x, weight = lay_out(randn(1, 5, 8)), lay_out(randn(4, 8))
    with pytest.raises(TypeError, match=r"no kernel takes these types together: x=float32 .* initial_state=bfloat16"):
        ops.causal_conv1d_forward(x, weight, initial_state=lay_out(randn(1, 8, 4, dtype=torch.bfloat16)))
