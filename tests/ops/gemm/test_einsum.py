import pytest
import torch
from harness import DEVICE, assert_accurate, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

import mindspeed_ops as ops

BF16 = torch.bfloat16
EXPRESSIONS = ["bmk,bnk->mn", "bhr,hdr->bhd", "bhd,hdr->bhr"]
sizes = st.sampled_from([0, 1, 16, 33, 140, 270])


def tensors_for(expr, groups, *others):
    letters = dict(zip("bmnk" if expr == EXPRESSIONS[0] else "hbdr", (groups, *others), strict=True))
    return [randn(*map(letters.get, term), dtype=BF16) for term in expr.replace("->", ",").split(",")]


@settings(max_examples=30)
@given(st.sampled_from(EXPRESSIONS), st.sampled_from([0, 1, 3]), st.tuples(sizes, sizes, sizes), layouts, st.booleans())
def test_einsum(expr, groups, shape, layout, adds):
    a, b, before = tensors_for(expr, groups, *shape)
    adds = adds and expr == EXPRESSIONS[0]
    d = lay_out(before.float() if adds else before, layout)
    assert ops.einsum(expr, lay_out(a, layout), lay_out(b, layout), d, d if adds else None) is None
    assert_accurate(d, torch.einsum(expr, a.double(), b.double()) + adds * before.double())


@pytest.mark.skipif(DEVICE != "cpu", reason="the profiler needs a real device")
@pytest.mark.parametrize("expr", EXPRESSIONS)
def test_strided_operands_are_read_where_they_lie(expr):
    a, b, d = tensors_for(expr, 3, 16, 32, 48)
    a, b = lay_out(a, "padded"), lay_out(b, "padded")
    with torch.autograd.profiler.profile() as profile:
        ops.einsum(expr, a, b, d)
    names = {event.name for event in profile.function_events}
    assert "aten::copy_" not in names and any(name.startswith("mindspeed_ops::gemm") for name in names)


def test_bad_arguments():
    a, b, d = map(lay_out, tensors_for(EXPRESSIONS[1], 2, 3, 4, 5))
    with pytest.raises(ValueError, match=r"einsum: expr must be one of 'bmk,bnk->mn', .* got 'ij,jk->ik'"):
        ops.einsum("ij,jk->ik", a, b, d)
    with pytest.raises(ValueError, match="only 'bmk,bnk->mn' takes a c"):
        ops.einsum(EXPRESSIONS[1], a, b, d, d)
    with pytest.raises(ValueError, match=r"einsum: b must have shape \[2, 5, N\], got \[2, 4, 5\]"):
        ops.einsum(EXPRESSIONS[2], a, b, d)
