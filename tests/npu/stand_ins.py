"""The group `torch_npu` in the real package. Usage: python -m cpu_alias stand_ins.py"""

import inspect

import torch
import torch_npu

import mindspeed_ops
from mindspeed_ops.compat.stand_ins import GROUPS

NAMES = GROUPS["torch_npu"].amends["torch_npu"]


def check_signature(name):
    schema = getattr(torch.ops.npu, name).default._schema.arguments
    ours = inspect.signature(getattr(torch_npu, name)).parameters.values()
    positional = [each.name for each in ours if each.kind is each.POSITIONAL_OR_KEYWORD]
    # PyTorch shows a schema's "self" as "input".
    theirs = ["self" if each.name == "input" else each.name for each in schema if not each.kwarg_only]
    # Older releases lack the last few.
    assert positional[: len(theirs)] == theirs[: len(positional)], theirs
    defaults = {each.name: each.default_value for each in schema if each.has_default_value()}
    assert all(each.default == defaults[each.name] for each in ours if each.name in defaults), name


def attend(device):
    q = torch.randn(12, 2, 16, generator=torch.Generator().manual_seed(0)).half().to(device)
    totals = {"actual_seq_qlen": [5, 12], "actual_seq_kvlen": [5, 12]}
    out, maxima, sums, *_ = torch_npu.npu_fusion_attention(q, q, q, 2, "TND", scale=0.1, **totals)
    saved = {"softmax_max": maxima, "softmax_sum": sums, "attention_in": out}
    dq = torch_npu.npu_fusion_attention_grad(q, q, q, q, 2, "TND", scale_value=0.1, **saved, **totals)[0]

    exact, keys = q.cpu().double().transpose(0, 1).requires_grad_(), q.cpu().double().transpose(0, 1)
    same = torch.block_diag(torch.ones(5, 5), torch.ones(7, 7)).bool()
    expected = torch.nn.functional.scaled_dot_product_attention(exact, keys, keys, same, scale=0.1)
    for got, wanted in ((out, expected), (dq, *torch.autograd.grad(expected, exact, keys))):
        torch.testing.assert_close(got.cpu().double().transpose(0, 1), wanted, rtol=0, atol=5e-3)


before = {name: getattr(torch_npu, name) for name in NAMES}
with mindspeed_ops.provide("torch_npu"):
    for name in NAMES:
        check_signature(name)
    attend("npu")
    # cpu_alias stands behind the original, and gives no rstd.
    x = torch.ones(3, 8).npu()
    assert torch_npu.npu_rms_norm(x, x[0])[1].shape == (3, 1) and torch_npu.npu_rms_norm(x, x)[1].shape == (0,)
assert before == {name: getattr(torch_npu, name) for name in NAMES}
