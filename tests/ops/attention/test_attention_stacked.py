"""The functions that take k and v, or q, k and v, stacked in one tensor."""

import attention_oracle as oracle
import pytest
import torch
from attention_oracle import GRADIENT_ERROR, assert_near, offsets_of
from harness import DEVICE, lay_out, randn

import mindspeed_ops as ops
from mindspeed_ops import reference

BF16 = torch.bfloat16
QUERIES, KEYS = offsets_of([20, 0, 50]), offsets_of([33, 4, 90])
# Each has the shapes of its tensors, its offsets, and its longest sequences.
FORMS = {
    "flash_attn_qkvpacked_func": ([(2, 70, 3, 3, 24)], [], []),
    "flash_attn_kvpacked_func": ([(2, 40, 6, 24), (2, 70, 2, 2, 24)], [], []),
    "flash_attn_varlen_qkvpacked_func": ([(73, 3, 3, 24)], [QUERIES], [50]),
    "flash_attn_varlen_kvpacked_func": ([(70, 6, 24), (130, 2, 2, 24)], [QUERIES, KEYS], [50, 90]),
}


@pytest.mark.parametrize(
    "module", [ops, pytest.param(reference, marks=pytest.mark.builtins)], ids=["ours", "reference"]
)
@pytest.mark.parametrize("name", FORMS)
def test_against_the_oracle(name, module):
    shapes, offsets, longest = FORMS[name]
    tensors = [*(randn(*shape, dtype=BF16) for shape in shapes), torch.linspace(0, 2, shapes[0][-2])]
    ours, exact = [lay_out(x).requires_grad_() for x in tensors], [x.double().requires_grad_() for x in tensors]
    options = {"causal": True, "window_size": (30, 0), "softmax_scale": 0.3}
    out, lse, _ = getattr(module, name)(
        *ours[:-1], *map(lay_out, offsets), *longest, **options, s_aux=ours[-1], return_attn_probs=True
    )
    apart = (*exact[:-2], *exact[-2].unbind(-3), *offsets[:1], *offsets[-1:])
    wanted, wanted_lse = (oracle.packed if offsets else oracle.batched)(*apart, **options, s_aux=exact[-1])
    assert_near(out, wanted)
    oracle.assert_lse(lse, wanted_lse)
    upstream = (torch.randn(out.shape) + 8 * wanted.detach()).to(BF16)
    found = torch.autograd.grad(out, ours, lay_out(upstream))
    for gradient, expected in zip(found, torch.autograd.grad(wanted, exact, upstream.double()), strict=True):
        assert_near(gradient, expected, GRADIENT_ERROR)


@pytest.mark.skipif(DEVICE != "cpu", reason="it asks the CPU's profiler")
@pytest.mark.parametrize("name", FORMS)
def test_only_lse_is_copied(name):
    shapes, offsets, longest = FORMS[name]
    tensors = [randn(*shape, dtype=BF16).requires_grad_() for shape in shapes]
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        out, lse, _ = getattr(ops, name)(*tensors, *offsets, *longest, return_attn_probs=True)
        torch.autograd.grad(out, tensors, out.detach())
    moves = ("aten::copy_", "aten::cat", "aten::add", "aten::add_")
    moved = [event.input_shapes[0] for event in profile.function_events if event.name in moves]
    # On the CPU, the offsets are read to check them.
    assert [shape for shape in moved if len(shape) != 1] == [list(lse.shape)]


def test_bad_arguments():
    stack = lay_out(randn(5, 3, 2, 16, dtype=BF16))
    with pytest.raises(ValueError, match=r"flash_attn_kvpacked_func: kv must have shape \[1, Lk, 2, Hk, 16\]"):
        ops.flash_attn_kvpacked_func(stack[None, :, 0], stack[None])
    for module in (ops, reference) if DEVICE == "cpu" else ():
        with pytest.raises(ValueError, match="flash_attn_varlen_qkvpacked_func: cu_seqlens must end within the 5"):
            module.flash_attn_varlen_qkvpacked_func(stack, offsets_of([6]), 6)
