"""The group `torch_npu`, called as MindSpeed calls it, against float64. Other calls must reach the original."""

import itertools

import attention_oracle
import pytest
import torch
from attention_oracle import GRADIENT_ERROR, assert_near
from decoding import BF16, FP32
from harness import KernelCalls, assert_accurate, check, lay_out, randn
from torch.nn.functional import silu

from mindspeed_ops.compat.stand_ins import GROUPS

pytestmark = [pytest.mark.builtins, pytest.mark.filterwarnings("error::RuntimeWarning")]


class PassedOn(Exception):
    pass


def original(*args, **kwargs):
    raise PassedOn(args, kwargs)


def stand_in(name, module="torch_npu"):
    return GROUPS["torch_npu"].amends[module][name](original)


def wrapper(name):
    return stand_in(name, f"mindspeed.ops.{'gmm' if 'gmm' in name else name}")


def half(*shape):
    return randn(*shape, dtype=BF16)


@pytest.mark.parametrize("gain", [BF16, FP32])
def test_the_norm(gain):
    def oracle(x, gamma):
        rstd = (x.square().mean(-1, keepdim=True) + 0.1).rsqrt()
        return x * rstd * gamma, rstd.detach()

    arguments = {"x": half(5, 2, 72), "gamma": randn(72, dtype=gain)}
    y, rstd = check(lambda x, gamma: stand_in("npu_rms_norm")(x, gamma, epsilon=0.1), oracle, arguments)
    assert (y.dtype, rstd.dtype) == (BF16, FP32)


@pytest.mark.parametrize("dim", [-1, 2])
def test_the_swiglu_has_no_limit(dim):
    function = stand_in("npu_swiglu")
    check(lambda x: function(x, dim=dim), lambda x: silu(x[..., :20]) * x[..., 20:], {"x": 8 * half(5, 2, 40)})


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("table", [(3, 5, 1), (1, 5, 1), (3, 1, 4), (1, 1, 4), (3, 1, 1), (5, 1)])
def test_the_rotary_embedding_in_each_layout(table, interleaved):
    def oracle(x, cos, sin):
        pairs = x.unflatten(-1, (8, 2) if interleaved else (2, 8))
        first, second = pairs.unbind(axis := -1 if interleaved else -2)
        return x * cos + torch.stack([-second, first], axis).flatten(-2) * sin

    def by_torch_npu(x, cos, sin):
        return stand_in("npu_rotary_mul")(x, cos, sin, rotary_mode="interleave" if interleaved else "half")

    def by_mindspeed(x, cos, sin):
        return wrapper("npu_rotary_position_embedding")(x, cos, sin, int(interleaved))

    arguments = {"x": half(*(3, 5, 4)[-len(table) :], 16), "cos": half(*table, 16), "sin": half(*table, 16)}
    for function, layout in ((by_torch_npu, "padded"), (by_mindspeed, "contiguous")):
        assert check(function, oracle, arguments, layout)[0].is_contiguous()


@pytest.mark.parametrize("source", [stand_in, wrapper])
def test_the_permutes(source):
    experts, gains = torch.tensor([[t % 3, 3 + t % 2] for t in range(7)], dtype=torch.int32), torch.arange(1.0, 15)

    def layer(tokens, probs):
        rows, places = source("npu_moe_token_permute")(tokens, lay_out(experts), num_out_tokens=None)
        return source("npu_moe_token_unpermute")(rows * lay_out(gains)[:, None], places, probs, restore_shape=[14, 24])

    def oracle(tokens, probs):
        rows = experts.flatten().argsort(stable=True).argsort().view(7, 2)
        return tokens * (probs * gains[rows]).sum(1, keepdim=True)

    check(layer, oracle, {"tokens": randn(7, 24), "probs": randn(7, 2)})


COUNTS = [20, 0, 1, 19]


def grouped_oracle(x, weight, bias=(0,) * 4):
    return torch.cat([part @ matrix + row for part, matrix, row in zip(x.split(COUNTS), weight, bias, strict=True)])


@pytest.mark.parametrize("as_views", [False, True])
@pytest.mark.parametrize("kind", [0, 1])
def test_the_grouped_matmul_with_its_callers_own_backward(kind, as_views):
    groups = lay_out(torch.tensor(COUNTS if kind else list(itertools.accumulate(COUNTS))))

    def product(x, weights, **options):
        with KernelCalls() as recorder:
            (y,) = stand_in("npu_grouped_matmul")([x], weights, group_list=groups, group_list_type=kind, **options)
        assert len(recorder.calls) == 1
        return y

    def listed(weight):
        return [matrix[0] for matrix in weight.chunk(4)] if as_views else [weight]

    class Experts(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return product(x, listed(weight), bias=None, split_item=2, group_type=0)

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            dx = product(dy, listed(weight.transpose(1, 2)), bias=None, split_item=2, group_type=0)
            return dx, product(x.T, [dy], bias=None, split_item=3, group_type=2)

    arguments = {"x": half(40, 24), "weight": half(4, 24, 48)}
    check(lambda x, weight: Experts.apply(x, weight), grouped_oracle, arguments)
    gmm = wrapper("npu_gmm_v2" if kind else "npu_gmm")
    check(lambda x, weight: gmm(x, weight, bias=None, group_list=groups, group_type=0), grouped_oracle, arguments)
    x, weight, bias = *arguments.values(), randn(4, 48)
    y = product(lay_out(x), [lay_out(weight)], bias=[lay_out(bias)], split_item=3, group_type=0)
    assert_accurate(y, grouped_oracle(x.double(), weight.double(), bias.double()))


# From `[B, S, N, D]`.
LAID_OUT = {
    "BSND": lambda x: x,
    "BNSD": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.flatten(2),
    "SBH": lambda x: x.flatten(2).transpose(0, 1),
    "TND": lambda x: x,
}
MASK = torch.ones(8, 8, dtype=torch.bool).triu(1)


def check_attention(layout, qkv, oracle, statistic, **options):
    """Both ways to a gradient: autograd, and the explicit call that MindSpeed-MM and ring attention make."""
    exact = [x.double().requires_grad_() for x in qkv]
    (expected, lse), theirs = oracle(*exact), LAID_OUT[layout]
    upstream = half(*expected.shape)
    wanted = [theirs(each) for each in torch.autograd.grad(expected, exact, upstream.double())]
    ours, dy = [lay_out(theirs(x).contiguous()).requires_grad_() for x in qkv], lay_out(theirs(upstream))
    options |= {"pse": None, "padding_mask": None, "keep_prob": 1, "inner_precise": 0}

    out, maxima, sums, spare, *counts = stand_in("npu_fusion_attention")(*ours, 4, layout, scale=0.3, **options)
    assert_near(out, theirs(expected))
    assert torch.is_tensor(spare) and counts == [0, 0, 0] and not maxima.requires_grad
    for each in (out, maxima, sums):
        assert each.is_contiguous() and each.untyped_storage().nbytes() == each.nbytes
    lse = statistic(lse.where(lse.isfinite(), torch.finfo(FP32).min)).float()
    torch.testing.assert_close((maxima + sums.log()).cpu(), torch.stack([lse] * 8, -1), rtol=0, atol=1e-4)

    # CANN's own statistics have a sum other than 1.
    saved = {"softmax_max": maxima - 2, "softmax_sum": sums * torch.e**2, "attention_in": out, "scale_value": 0.3}
    with torch.no_grad():
        *explicit, _, _ = stand_in("npu_fusion_attention_grad")(*ours, dy, 4, layout, **saved, **options)
    for gradients in (torch.autograd.grad(out, ours, dy), explicit):
        for gradient, exact_gradient in zip(gradients, wanted, strict=True):
            assert_near(gradient, exact_gradient, GRADIENT_ERROR)


@pytest.mark.parametrize(
    ("layout", "keys", "options", "window"),
    [
        ("SBH", 21, {"sparse_mode": 2, "pre_tockens": 3, "next_tockens": 0}, (-1, 0)),
        ("SBH", 30, {"sparse_mode": 4, "pre_tockens": 5, "next_tockens": 2}, (5, 2)),
        ("BSH", 30, {"sparse_mode": 3}, (-1, 0)),
        ("BSND", 15, {"sparse_mode": 3}, (-1, 0)),
        ("BNSD", 21, {"sparse_mode": 4, "pre_tockens": 1048576, "next_tockens": 0}, (-1, 0)),
        ("BNSD", 30, {"sparse_mode": 3, "atten_mask": None}, (-1, -1)),
    ],
)
def test_attention_in_each_layout(layout, keys, options, window):
    def oracle(q, k, v):
        return attention_oracle.batched(q, k, v, softmax_scale=0.3, window_size=window)

    qkv = half(2, 21, 4, 32), half(2, keys, 2, 32), half(2, keys, 2, 16)
    check_attention(layout, qkv, oracle, lambda lse: lse, **{"atten_mask": MASK} | options)


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        ([5, 5, 17, 30], [5, 5, 17, 30], {"sparse_mode": 2}),
        ([5, 30], [9, 40], {"sparse_mode": 3, "softmax_layout": "TND"}),
        ([30], [30], {"sparse_mode": 4, "next_tockens": 0}),
    ],
)
def test_attention_on_packed_sequences(queries, keys, options):
    def oracle(q, k, v):
        offsets = (torch.tensor([0, *totals]) for totals in (queries, keys))
        return attention_oracle.packed(q, k, v, *offsets, softmax_scale=0.3, causal=True)

    def statistic(lse):
        if "softmax_layout" in options:
            return lse.t()
        return torch.cat([part.flatten() for part in lse.tensor_split(queries, 1)]).view(30, 4)

    qkv = half(30, 4, 32), half(keys[-1], 2, 32), half(keys[-1], 2, 32)
    totals = {"actual_seq_qlen": tuple(queries), "actual_seq_kvlen": keys}
    check_attention("TND", qkv, oracle, statistic, atten_mask=MASK, **totals, **options)


def test_ring_attention_merges_two_blocks_of_keys_and_differentiates_each():
    qkv, upstream = (half(2, 21, 4, 32), half(2, 40, 2, 32), half(2, 40, 2, 32)), half(2, 21, 4, 32)
    exact = [x.double().requires_grad_() for x in qkv]
    expected, _ = attention_oracle.batched(*exact, softmax_scale=0.3)
    q, k, v, dy = (lay_out(x.transpose(1, 2)) for x in (*qkv, upstream))
    blocks = list(zip(k.chunk(2, 2), v.chunk(2, 2), strict=True))

    results = [stand_in("npu_fusion_attention")(q, *block, 4, "BNSD", scale=0.3)[:3] for block in blocks]
    outs, maxima, sums = (torch.stack(each) for each in zip(*results, strict=True))
    sums = sums * (maxima - maxima.amax(0)).exp()
    out = (outs * (sums / sums.sum(0))[..., :1]).sum(0).to(BF16)
    assert_near(out.transpose(1, 2), expected)

    saved = {"softmax_max": maxima.amax(0), "softmax_sum": sums.sum(0), "attention_in": out, "scale_value": 0.3}
    results = [stand_in("npu_fusion_attention_grad")(q, *block, dy, 4, "BNSD", **saved)[:3] for block in blocks]
    dq, dk, dv = zip(*results, strict=True)
    wanted = torch.autograd.grad(expected, exact, upstream.double())
    for gradient, exact_gradient in zip((sum(dq), torch.cat(dk, 2), torch.cat(dv, 2)), wanted, strict=True):
        assert_near(gradient.transpose(1, 2), exact_gradient, GRADIENT_ERROR)


def attend(x, **options):
    return "npu_fusion_attention", (x, x, x, 4, "BSND"), options


def attend_packed(x, totals):
    return "npu_fusion_attention", (x[0], x[0], x[0], 4, "TND"), {"actual_seq_qlen": totals, "actual_seq_kvlen": totals}


def multiply(x, weights=None, **options):
    groups = {"group_list": lay_out(torch.tensor([2, 4])), "split_item": 2, "group_type": 0}
    return "npu_grouped_matmul", ([x[0, 0]], weights or [x[0, :2].mT]), groups | options


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ("npu_rms_norm", (x, x[0, 0]), {}),
        lambda x: ("npu_rms_norm", (x.double(), x[0, 0, 0]), {}),
        lambda x: ("npu_rms_norm", (x, x[0, 0, 0]), {"unknown": 1}),
        lambda x: ("npu_swiglu", (x, 1), {}),
        lambda x: ("npu_rotary_mul", (x, x, x), {}),
        lambda x: ("npu_rotary_mul", (x, x[0, :, :1], x[0, :, :1]), {}),
        lambda x: ("npu_rotary_mul", (x, x[:, :, :1, :8], x[:, :, :1, :8]), {}),
        lambda x: ("npu_rotary_mul", (x, x[:, :, :1], x[:, :, :1], "quarter"), {}),
        lambda x: ("npu_rotary_mul", (x, x[:, :, :1], x[:, :, :1]), {"rotate": x}),
        lambda x: ("npu_moe_token_permute", (x[0, 0], x[0, 0].int().abs()), {"padded_mode": True}),
        lambda x: multiply(x.float()),
        lambda x: multiply(x, [x[0, :2].mT.float()]),
        lambda x: multiply(x, split_item=0),
        lambda x: multiply(x, group_type=-1),
        lambda x: multiply(x, group_list_type=2),
        lambda x: multiply(x, scale=[x]),
        lambda x: multiply(x, output_dtype=FP32),
        lambda x: multiply(x, [x[0, 0].t(), x.clone()[0, 1].t()]),
        lambda x: multiply(x, [x[0, each].t() for each in (0, 1, 3)], group_list=lay_out(torch.tensor([1, 2, 4]))),
        lambda x: attend(x.float()),
        lambda x: attend(x.repeat(1, 1, 1, 65)),
        lambda x: attend(x, keep_prob=0.9),
        lambda x: attend(x, pse=x),
        lambda x: attend(x, sink=x[0, 0, :, 0]),
        lambda x: attend(x, atten_mask=MASK),
        lambda x: attend(x, atten_mask=MASK, sparse_mode=1),
        lambda x: attend(x, atten_mask=MASK, sparse_mode=4, next_tockens=-1),
        lambda x: attend(x, actual_seq_qlen=[6], actual_seq_kvlen=[6]),
        lambda x: ("npu_fusion_attention", (x[:, :3], x, x, 4, "BSND"), {"atten_mask": MASK, "sparse_mode": 2}),
        lambda x: attend_packed(x, [2, 6, 0]),
        lambda x: attend_packed(x, [2, 5]),
        lambda x: ("npu_fusion_attention_grad", (x, x, x, x, 4, "BSND"), {}),
    ],
)
def test_a_call_that_no_kernel_serves_is_passed_on_unchanged_though_strict(call):
    name, args, kwargs = call(lay_out(half(1, 6, 4, 16)))
    with pytest.raises(PassedOn) as passed, KernelCalls() as recorder:
        stand_in(name)(*args, **kwargs)
    seen_args, seen_kwargs = passed.value.args
    assert not recorder.calls and list(seen_kwargs) == list(kwargs)
    assert all(a is b for a, b in zip((*seen_args, *seen_kwargs.values()), (*args, *kwargs.values()), strict=True))


@pytest.mark.parametrize("call", [attend, multiply, lambda x: attend_packed(x, [2, 6])])
def test_those_calls_are_served_without_their_flaw(call):
    name, args, kwargs = call(lay_out(half(1, 6, 4, 16)))
    assert stand_in(name)(*args, **kwargs)[0].any()


@pytest.mark.compiler
def test_a_compiled_caller_gets_ours_or_the_original():
    swiglu = GROUPS["torch_npu"].amends["torch_npu"]["npu_swiglu"](lambda x: x + 1)
    compiled, x = torch.compile(lambda x: swiglu(x), fullgraph=True, backend="eager"), randn(3, 8)
    assert_accurate(compiled(lay_out(x)), silu(x.double()[:, :4]) * x[:, 4:])
    assert torch.equal(compiled(x.double()), x.double() + 1)
