"""An argument that would change the result is obeyed or refused, and never passed over."""

import inspect

import pytest
import torch
from every_operator import plain, sample
from harness import lay_out, randn

import mindspeed_ops as ops
from mindspeed_ops._core.operators import OPERATORS
from mindspeed_ops.compat.stand_ins import fla, kda

OPEN_ENDED = [name for name, op in OPERATORS.items() if inspect.getfullargspec(op.function).varkw]
RULES = [fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule]
KDA_RULES = [ops.chunk_kda, ops.fused_recurrent_kda, kda.chunk_kda, kda.mm_chunk_kda, kda.fused_recurrent_kda]


def rule_call(function):
    q, g = lay_out(randn(1, 5, 2, 16, dtype=torch.bfloat16)), randn(1, 5, 2, *[16] * (function in KDA_RULES))
    return {"q": q, "k": q, "v": q, "g": lay_out(-g.abs()), "beta": lay_out(torch.rand(1, 5, 2))}


@pytest.mark.parametrize("name", OPEN_ENDED)
@pytest.mark.parametrize("keyword", ["activaton", "cu_seq_lens", "reversed"])
def test_an_operator_refuses_a_keyword_that_it_does_not_know(name, keyword):
    with pytest.raises(TypeError, match=f"{name} got an unexpected keyword argument '{keyword}'"):
        getattr(ops, name)(**plain(sample(name)), **{keyword: True})


@pytest.mark.parametrize("function", RULES + KDA_RULES)
def test_a_delta_rule_refuses_seq_idx(function):
    with pytest.raises(TypeError, match="unexpected keyword argument 'seq_idx'"):
        function(**rule_call(function), seq_idx=lay_out(torch.zeros(1, 5).int()))


def test_the_hints_that_callers_send_pass():
    x, weight = lay_out(randn(1, 5, 8)), lay_out(randn(4, 8))
    y, _ = ops.causal_conv1d(x, weight, dilation=1, cp_context=None, backend="triton", chunk_indices=None)
    assert torch.equal(y.cpu(), ops.causal_conv1d(x, weight)[0].cpu())


@pytest.mark.parametrize(
    ("function", "name"),
    [(f, name) for f in RULES + KDA_RULES for name in ["A_log", "dt_bias", *["lower_bound"] * (f in KDA_RULES)]],
)
def test_the_gates_parameters_need_the_gate(function, name):
    with pytest.raises(ValueError, match=f"{name} belongs to the gate, so it needs use_gate_in_kernel=True"):
        function(**rule_call(function), **{name: -5.0 if name == "lower_bound" else lay_out(randn(2))})
