import pytest
import torch
from harness import DEVICE, assert_accurate, assert_same, check, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

import mindspeed_ops as ops
from mindspeed_ops.api.atb.npu_matmul_add import npu_matmul_add_fp16, npu_matmul_add_fp32

cube_types = st.sampled_from([torch.bfloat16, torch.float16])
sizes = st.sampled_from([0, 1, 2, 15, 16, 17, 100, 128, 129, 257, 300, 530, 600])
index_types = st.sampled_from([torch.int32, torch.int64])
BF16 = torch.bfloat16
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="checking contents would wait for the device")


def junk(*shape, dtype=BF16, layout="contiguous"):
    return lay_out(torch.full(shape, float("nan"), dtype=dtype), layout)


@settings(max_examples=70)
@given(
    st.sampled_from(["nt", "nn", "tn", "tt"]),
    st.tuples(sizes, sizes, sizes),
    cube_types,
    st.booleans(),
    st.sampled_from([None, "d", "narrow", "float"]),
    st.tuples(layouts, layouts, layouts),
)
def test_gemm(kind, shape, dtype, wide, addend, lying):
    m, n, k = shape
    a, b = randn(m, k, dtype=dtype), randn(k, n, dtype=dtype)
    d_type = torch.float32 if wide else dtype
    c = randn(m, n, dtype={"narrow": dtype, "float": torch.float32}.get(addend, d_type))
    given_a, given_b = (
        lay_out(a.t() if kind[0] == "t" else a, lying[0]),
        lay_out(b.t() if kind[1] == "t" else b, lying[1]),
    )
    d = lay_out(c, lying[2]) if addend == "d" else junk(m, n, dtype=d_type, layout=lying[2])
    given_c = None if addend is None else d if addend == "d" else lay_out(c, lying[0])
    assert getattr(ops, f"bf16_gemm_{kind}")(given_a, given_b, d, given_c) is None
    assert_accurate(d, a.double() @ b.double() + (0 if addend is None else c.double()))
    assert addend in (None, "d") or torch.equal(given_c.cpu(), c)


@pytest.mark.parametrize("kind", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("shape", [(3, 5, 65536 + 19), (65536 + 19, 3, 5), (3, 65536 + 19, 5)])
def test_rows_longer_than_a_copys_stride_field(kind, shape):
    m, n, k = shape
    a, b, d = randn(m, k, dtype=BF16), randn(k, n, dtype=BF16), junk(m, n, dtype=torch.float32)
    stored = [(x.t() if letter == "t" else x).contiguous().to(DEVICE) for x, letter in zip((a, b), kind, strict=True)]
    getattr(ops, f"bf16_gemm_{kind}")(*stored, d)
    assert_accurate(d, a.double() @ b.double())


def test_a_sum_that_cancels_is_rounded_once():
    a, b = randn(40, 64, dtype=BF16), randn(64, 40, dtype=BF16)
    product = a.double() @ b.double()
    d = lay_out((-product).to(BF16))
    ops.bf16_gemm_nn(lay_out(a), lay_out(b), d, d)
    expected = product + (-product).to(BF16).double()
    assert (d.cpu().double() - expected).norm() < 0.01 * expected.norm()


@on_cpu
def test_transposed_and_padded_views_are_read_where_they_lie():
    a, b, d = randn(300, 210, dtype=BF16)[:, 3:203].t(), randn(112, 300, dtype=BF16).t(), junk(200, 112)
    with torch.autograd.profiler.profile() as profile:
        ops.bf16_gemm_nn(a, b, d)
    names = {event.name for event in profile.function_events}
    assert "mindspeed_ops::gemm" in names and not names & {"aten::copy_", "aten::empty"}
    assert_accurate(d, a.double() @ b.double())


@pytest.mark.builtins
@pytest.mark.parametrize(("accumulate", "dtype"), [(npu_matmul_add_fp32, torch.float32), (npu_matmul_add_fp16, BF16)])
def test_a_linear_layer_accumulates_its_weight_gradient_as_megatron_does(accumulate, dtype):
    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x @ weight.t()

        @staticmethod
        def backward(ctx, dy):
            x, weight = ctx.saved_tensors
            accumulate(x.flatten(0, 1), dy.flatten(0, 1), weight.main_grad)
            return dy @ weight, None

    weight = lay_out(randn(140, 70, dtype=BF16)).requires_grad_()
    weight.main_grad = torch.zeros(140, 70, dtype=dtype, device=DEVICE)
    plain = weight.detach().cpu().double().requires_grad_()
    for _ in range(3):
        x, dy = randn(33, 2, 70, dtype=BF16), randn(33, 2, 140, dtype=BF16)
        Linear.apply(lay_out(x).requires_grad_(), weight).backward(lay_out(dy))
        torch.nn.functional.linear(x.double(), plain).backward(dy.double())
    assert weight.grad is None
    assert (weight.main_grad.cpu() - plain.grad).norm() < max(1e-6, torch.finfo(dtype).eps / 2) * plain.grad.norm()


@settings(max_examples=25)
@given(
    st.lists(st.tuples(sizes, st.sampled_from([0, 0, 3, 140])), max_size=4),
    sizes,
    sizes,
    cube_types,
    index_types,
    layouts,
)
def test_contiguous_groups(runs, n, k, dtype, index_type, layout):
    order = torch.randperm(len(runs) + 1).tolist()
    rows = [index for group, (count, gap) in zip(order, runs, strict=False) for index in [group] * count + [-1] * gap]
    indices = torch.tensor(rows, dtype=index_type)
    a, b, d = randn(len(rows), k, dtype=dtype), randn(len(order), n, k, dtype=dtype), junk(len(rows), n, dtype=dtype)
    a[indices < 0] = float("nan")
    ops.m_grouped_bf16_gemm_nt_contiguous(lay_out(a, layout), lay_out(b, layout), d, lay_out(indices, layout))
    expected = torch.zeros(len(rows), n, dtype=torch.float64)
    for group in order:
        expected[indices == group] = a[indices == group].double() @ b[group].double().t()
    assert_accurate(d, expected)


@settings(max_examples=20)
@given(st.lists(sizes, max_size=3), sizes, sizes, cube_types, index_types, layouts)
def test_masked_groups(limits, n, k, dtype, index_type, layout):
    shape = (len(limits), max(limits, default=0) + 2)
    a, b, before = randn(*shape, k, dtype=dtype), randn(len(limits), n, k, dtype=dtype), randn(*shape, n, dtype=dtype)
    d, masked_m = lay_out(before, layout), lay_out(torch.tensor(limits, dtype=index_type))
    ops.m_grouped_bf16_gemm_nt_masked(lay_out(a, layout), lay_out(b, layout), d, masked_m, 7)
    for group, rows in enumerate(limits):
        assert_accurate(d.cpu()[group, :rows], a[group, :rows].double() @ b[group].double().t())
        assert torch.equal(d.cpu()[group, rows:], before[group, rows:])


def grouped_oracle(x, weight, group_sizes):
    expert = torch.repeat_interleave(group_sizes.long())
    return sum(
        (x * torch.nn.functional.pad(expert == g, (0, len(x) - len(expert)))[:, None]) @ w.t()
        for g, w in enumerate(weight)
    )


@settings(max_examples=25)
@given(
    st.lists(sizes, min_size=1, max_size=4),
    st.sampled_from([0, 1, 150]),
    sizes,
    sizes,
    cube_types,
    index_types,
    layouts,
)
def test_grouped_matmul(counts, spare, n, k, dtype, index_type, layout):
    arguments = {
        "x": randn(sum(counts) + spare, k, dtype=dtype),
        "weight": randn(len(counts), n, k, dtype=dtype),
        "group_sizes": torch.tensor(counts, dtype=index_type),
    }
    check(ops.grouped_matmul, grouped_oracle, arguments, layout)


def test_an_expert_without_rows_and_a_row_without_an_expert_give_zero():
    x, weight = (lay_out(torch.ones(shape, dtype=BF16)).requires_grad_() for shape in [(4, 8), (3, 5, 8)])
    y = ops.grouped_matmul(x, weight, lay_out(torch.tensor([2, 0, 1])))
    dx, dweight = torch.autograd.grad(y, [x, weight], lay_out(torch.ones(4, 5, dtype=BF16)))
    assert y.cpu()[:, 0].tolist() == [8, 8, 8, 0] and dx.cpu()[:, 0].tolist() == [5, 5, 5, 0]
    assert [matrix.unique().tolist() for matrix in dweight.cpu()] == [[2], [0], [1]]


def test_a_float32_weight_is_rounded_and_a_frozen_input_gets_no_gradient():
    x, weight, counts = lay_out(randn(9, 8, dtype=BF16)), randn(2, 5, 8), lay_out(torch.tensor([4, 5]))
    results = []
    for values in (weight, weight.to(BF16)):
        leaf = lay_out(values).requires_grad_()
        y = ops.grouped_matmul(x, leaf, counts)
        results.append([y.detach(), torch.autograd.grad(y, leaf, y.detach())[0].float()])
    assert_same(*results)
    assert results[0][1].cpu().abs().min() > 0


@pytest.mark.skipif(DEVICE == "cpu", reason="on CPU tensors these raise")
def test_wild_groups_touch_nothing_outside_their_tensors():
    a, b = lay_out(torch.ones(3, 6, 8, dtype=BF16)), lay_out(torch.ones(3, 5, 8, dtype=BF16))
    wild = lay_out(torch.tensor([-(2**40), 2**40, 2]))
    assert ops.grouped_matmul(a[0], b, wild).cpu().eq(8).all()
    guarded = lay_out(torch.full((5, 6, 5), 7.0, dtype=BF16))
    ops.m_grouped_bf16_gemm_nt_masked(a, b, guarded[1:4], wild, 1)
    assert guarded.cpu().eq(8).sum((1, 2)).tolist() == [0, 0, 30, 10, 0]
    ops.m_grouped_bf16_gemm_nt_contiguous(a[0, :3], b, guarded[4, :3], wild)
    assert guarded.cpu()[4, :, 0].tolist() == [0, 0, 8, 7, 7, 7]


def test_a_cap_on_the_cores_changes_no_bit():
    a, b, d, capped = (
        lay_out(randn(600, 40, dtype=BF16)),
        lay_out(randn(40, 600, dtype=BF16)),
        junk(600, 600),
        junk(600, 600),
    )
    ops.bf16_gemm_nn(a, b, d)
    try:
        ops.set_num_cores(1)
        assert ops.get_num_cores() == 1
        ops.bf16_gemm_nn(a, b, capped)
        if DEVICE == "cpu":
            with ops.sim.profile() as profile:
                ops.bf16_gemm_nn(a, b, capped)
            assert profile.kernels[0].blocks == 1
        ops.set_num_cores(10**30)
        assert ops.get_num_cores() == ops.get_aicore_num()
    finally:
        ops.set_num_cores(None)
    assert_same([capped], [d])


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("nt", (700, 300, 300)), ("tn", (200, 720, 600)), ("nn", (530, 130, 520)), ("tt", (256, 330, 1030))],
)
def test_strips_and_waves_of_either_orientation_give_the_same_bits_on_any_cores(kind, shape):
    m, n, k = shape
    a, b = randn(m, k, dtype=BF16), randn(k, n, dtype=BF16)
    stored = [(x.t() if letter == "t" else x).contiguous().to(DEVICE) for x, letter in zip((a, b), kind, strict=True)]
    results = [junk(m, n) for _ in range(3)]
    try:
        for cores, d in zip((None, 1, 5), results, strict=True):
            ops.set_num_cores(cores)
            getattr(ops, f"bf16_gemm_{kind}")(*stored, d)
    finally:
        ops.set_num_cores(None)
    assert_accurate(results[0], a.double() @ b.double())
    assert_same(results[1:], results[:2])


@pytest.mark.parametrize(("n", "k"), [(272, 48), (32, 1040)])
def test_groups_large_enough_to_be_fetched_ahead(n, k):
    x, weight = randn(900, k, dtype=BF16), randn(4, n, k, dtype=BF16)
    check(ops.grouped_matmul, grouped_oracle, {"x": x, "weight": weight, "group_sizes": torch.tensor([600, 0, 1, 270])})


def ones(*shape, dtype=BF16):
    return lay_out(torch.ones(shape, dtype=dtype))


def counts(*values):
    return lay_out(torch.tensor(values))


def into_its_own_input():
    a = ones(4, 4)
    ops.bf16_gemm_nn(a, ones(4, 4), a)


BAD_CALLS = {
    r"nt: b must have shape \[N, 3\], got \[3, 4\]; transpose it": lambda d: ops.bf16_gemm_nt(
        ones(2, 3), ones(3, 4), d
    ),
    r"nn: d must have shape \[5, 4\], got \[2, 4\]": lambda d: ops.bf16_gemm_nn(ones(5, 3), ones(3, 4), d),
    "nn: b must be bfloat16, got float16": lambda d: ops.bf16_gemm_nn(ones(2, 3), ones(3, 4, dtype=torch.half), d),
    r"nn: c must have shape \[2, 4\], got \[4\]": lambda d: ops.bf16_gemm_nn(ones(2, 3), ones(3, 4), d, ones(4)),
    "d changes in place, and must share no memory with a": lambda d: into_its_own_input(),
    "d changes in place, and its elements must not share": lambda d: ops.bf16_gemm_nn(
        ones(2, 3), ones(3, 4), d[:1].expand(2, 4)
    ),
    "d changes in place with no gradient": lambda d: ops.bf16_gemm_nn(ones(2, 3), ones(3, 4), d.requires_grad_()),
    r"fp32: grad_output must have shape \[3, M\], got \[5, 2\]": lambda d: npu_matmul_add_fp32(
        ones(3, 4), ones(5, 2), d
    ),
    "STRICT is set: the kernels on the cube take bfloat16 and float16": lambda d: ops.grouped_matmul(
        ones(2, 3).float(), ones(1, 4, 3).float(), counts(2)
    ),
    "set_num_cores: n must be above zero, got 0": lambda d: ops.set_num_cores(0),
}
BAD_CONTENTS = {
    "m_indices must be -1 or a group below 1, got 1": lambda d: ops.m_grouped_bf16_gemm_nt_contiguous(
        ones(2, 3), ones(1, 4, 3), d, counts(0, 1)
    ),
    "the rows of a group must lie together, and those of 0 do not": lambda d: ops.m_grouped_bf16_gemm_nt_contiguous(
        ones(3, 3), ones(1, 4, 3), ones(3, 4), counts(0, -1, 0)
    ),
    "masked_m must be 0 to 2, got 3": lambda d: ops.m_grouped_bf16_gemm_nt_masked(
        ones(1, 2, 3), ones(1, 4, 3), d[None], counts(3), 1
    ),
    "group_sizes must add up to at most the 2 rows of x": lambda d: ops.grouped_matmul(
        ones(2, 3), ones(2, 4, 3), counts(2, 1)
    ),
    "group_sizes must not be negative, got -1": lambda d: ops.grouped_matmul(ones(2, 3), ones(2, 4, 3), counts(-1, 1)),
}


@pytest.mark.parametrize("message", [*BAD_CALLS, *(pytest.param(message, marks=on_cpu) for message in BAD_CONTENTS)])
def test_a_bad_call_names_its_cause_and_writes_nothing(message):
    d = ones(2, 4)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        (BAD_CALLS | BAD_CONTENTS)[message](d)
    assert d.detach().cpu().eq(1).all()


@pytest.mark.skipif(DEVICE != "cpu", reason="only CPU tensors have their contents checked")
@pytest.mark.parametrize("module", [ops, ops.reference])
def test_the_kernel_and_the_reference_both_refuse_a_group_in_two_parts(module):
    with pytest.raises(ValueError, match="the rows of a group must lie together, and those of 0 do not"):
        module.m_grouped_bf16_gemm_nt_contiguous(ones(3, 4), ones(2, 5, 4), ones(3, 5), counts(0, 1, 0))


def test_a_long_sum_of_one_sign_stays_within_the_documented_bound():
    x, total = randn(65536, 16, dtype=torch.bfloat16), lay_out(torch.zeros(16, 16))
    npu_matmul_add_fp32(lay_out(x), lay_out(x), total)
    exact = x.double().T @ x.double()
    assert (total.cpu() - exact).norm() < 1e-8 * len(x) * exact.norm()


@pytest.mark.skipif(DEVICE != "cpu", reason="it counts the simulator's instructions")
def test_rows_that_lie_far_apart_do_not_reach_the_cube_one_at_a_time():
    a, b = randn(40, 65600, dtype=torch.bfloat16)[:, :64], randn(528, 64, dtype=torch.bfloat16)
    results, copies = [torch.empty(40, 528) for _ in range(2)], []
    for factor, d in zip((a, a.contiguous()), results, strict=True):
        with ops.sim.profile() as profile:
            ops.bf16_gemm_nt(factor, b, d)
        copies.append(profile.kernels[0].instructions["cube MTE2"])
    assert copies[0] == copies[1]
    assert_accurate(results[0], a.double() @ b.double().T)
