import pytest
import torch
from fp8_oracle import as_given, exact, operand, place
from harness import DEVICE, assert_accurate, assert_same, lay_out, layouts, randn, rms
from hypothesis import example, given, settings
from hypothesis import strategies as st

import mindspeed_ops
import mindspeed_ops as ops

BF16 = torch.bfloat16
sizes = st.sampled_from([0, 1, 15, 16, 100, 128, 129, 256, 300])
# How many rows of b share a scale, and what the scales are.
scalings = st.sampled_from([(128, "powers"), (128, "any"), (1, "powers"), (1, "any"), (1, "packed")])
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="checking contents would wait for the device")


def junk(*shape, dtype=BF16, layout="contiguous"):
    return lay_out(torch.full(shape, float("nan"), dtype=dtype), layout)


def factor(*shape, scaling=(1, "powers"), transposed=False, lying=("contiguous", "contiguous"), typed=False):
    values, scales, value = operand(*shape, rows_per_scale=scaling[0], kind=scaling[1])
    values, scales = (values.mT, scales.mT) if transposed else (values, scales)
    return (as_given(place(values, lying[0]), typed), lay_out(scales, lying[1])), value


def recipe_of(scaling):
    """The defaults cover the other two."""
    return (1, 1, 128) if scaling[0] == 1 and scaling[1] != "packed" else None


def assert_within_bound(got, oracle, scaling):
    if scaling[1] != "any":
        return assert_accurate(got, oracle)
    error = got.cpu().double() - oracle
    assert oracle.numel() == 0 or (rms(error) <= 4e-3 * rms(oracle) and error.abs().max() <= 1e-2 * oracle.abs().max())


def scaled(scaling, *sizes):
    """One rounding of each factor may be 8e-3 of a single product, so the bound needs a few of them."""
    return scaling if min(sizes) > 1 or scaling[1] != "any" else (scaling[0], "powers")


PLAINLY = ("contiguous", "contiguous")


@settings(max_examples=60)
@given(
    st.sampled_from(["nt", "nn", "tn", "tt"]),
    st.tuples(sizes, sizes, sizes | st.just(650)),
    scalings,
    st.sampled_from([BF16, torch.float32]),
    st.sampled_from([None, "d", "other"]),
    st.tuples(layouts, layouts),
    st.booleans(),
)
# Past a patch of scales in either layout, and in panels.
@example("nt", (20, 250, 2200), (1, "any"), BF16, None, PLAINLY, True)
@example("tn", (20, 250, 2200), (1, "powers"), torch.float32, "d", PLAINLY, True)
@example("nn", (260, 270, 140), (128, "any"), BF16, None, PLAINLY, True)
@example("tt", (260, 270, 600), (1, "packed"), torch.float32, "other", ("padded", "transposed"), False)
def test_gemm(kind, shape, scaling, dtype, addend, lying, typed):
    (m, n, k), scaling = shape, scaled(scaling, *shape[:2])
    a, a_value = factor(m, k, scaling=(1, scaling[1]), transposed=kind[0] == "t", lying=lying, typed=typed)
    b, b_value = factor(n, k, scaling=scaling, transposed=kind[1] == "n", lying=lying[::-1], typed=typed)
    c = randn(m, n, dtype=dtype if addend == "d" else torch.float32)
    d = lay_out(c, lying[1]) if addend == "d" else junk(m, n, dtype=dtype, layout=lying[1])
    given_c = None if addend is None else d if addend == "d" else lay_out(c)
    assert getattr(ops, f"fp8_gemm_{kind}")(a, b, d, given_c, recipe_of(scaling)) is None
    assert_within_bound(d, a_value @ b_value.t() + (0 if addend is None else c.double()), scaling)


def test_all_254_numbers_pass_through_either_factor_exactly():
    numbers = torch.tensor([[code for code in range(256) if code % 128 != 127]], dtype=torch.uint8).t()
    a, d = (place(numbers), lay_out(torch.ones(254, 1))), junk(254, 254, dtype=torch.float32)
    ops.fp8_gemm_nt(a, a, d, recipe=(1, 1, 128))
    assert torch.equal(d.cpu().double(), exact(numbers) @ exact(numbers).t())


def assert_nans_as_in(got, oracle):
    nans = oracle.isnan()
    assert 0 < nans.sum() < nans.numel() / 2 and torch.equal(got.cpu().isnan(), nans)
    assert_accurate(got.cpu()[~nans], oracle[~nans])


# With 270 rows, the factors are decoded in panels.
@pytest.mark.parametrize("m", [20, 270])
@pytest.mark.parametrize("kind", ["nt", "tn"])
def test_a_nan_byte_spoils_its_own_row_or_column(kind, m):
    (a, a_scales, a_value), (b, b_scales, b_value) = operand(m, 300), operand(260, 300, rows_per_scale=128)
    for values, value in ((a, a_value), (b, b_value)):
        values[3, 0], values[-1, -1] = 0x7F, 0xFF
        value[3, 0] = value[-1, -1] = torch.nan
    pairs = [pair if kind == "nt" else (pair[0].mT, pair[1].mT) for pair in ((a, a_scales), (b, b_scales))]
    d, by_reference = junk(m, 260), torch.zeros(m, 260, dtype=BF16)
    getattr(ops, f"fp8_gemm_{kind}")(*((place(values), lay_out(scales)) for values, scales in pairs), d)
    getattr(mindspeed_ops.reference, f"fp8_gemm_{kind}")(*pairs, by_reference)
    for got in (d, by_reference):
        assert_nans_as_in(got, a_value @ b_value.t())


def test_a_nan_byte_stays_in_its_own_group():
    (a, a_scales, a_value), (b, b_scales, b_value) = operand(3, 20, 200), operand(3, 40, 200, rows_per_scale=128)
    a[0, 5, 130], b[1, 39, 7] = 0xFF, 0x7F
    a_value[0, 5, 130] = b_value[1, 39, 7] = torch.nan
    d, counts = junk(3, 20, 40), lay_out(torch.full([3], 20))
    ops.m_grouped_fp8_gemm_nt_masked((place(a), lay_out(a_scales)), (place(b), lay_out(b_scales)), d, counts, 20)
    assert_nans_as_in(d, a_value @ b_value.mT)


def test_a_row_has_the_same_bits_alone_as_in_a_panel_and_on_any_number_of_cores():
    (a, _), (b, _) = factor(270, 600, scaling=(1, "any")), factor(300, 600, scaling=(128, "any"))
    whole, part = junk(270, 300, dtype=torch.float32), junk(200, 300, dtype=torch.float32)
    ops.fp8_gemm_nt(a, b, whole)
    try:
        ops.set_num_cores(1)
        ops.fp8_gemm_nt((a[0][:200], a[1][:200]), b, part)
    finally:
        ops.set_num_cores(None)
    assert_same([part], [whole.cpu()[:200]])


def allocated_by(function, *arguments):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function(*arguments)
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.function_events)


@pytest.mark.slow
@on_cpu
def test_panels_take_at_most_64_mebibytes():
    a = torch.zeros(1280, 32768, dtype=torch.uint8), torch.ones(1280, 256)
    assert 2**25 < allocated_by(ops.fp8_gemm_nt, a, a, junk(1280, 1280), None, (1, 1, 128)) <= 2**26


@pytest.mark.slow
@pytest.mark.parametrize("splits", [None, (100, 12, 50)])
def test_several_panels_each_way(splits):
    m, n, k = 770, 1050, 32768
    (a, a_value), (b, b_value) = factor(m, k), factor(n, k, scaling=(128, "powers"), transposed=splits is None)
    c, product = randn(m, n), a_value @ b_value.t()
    if splits is None:
        ops.fp8_gemm_nn(a, b, d := junk(m, n), lay_out(c))
        return assert_accurate(d, product + c)
    ops.fp8_gemm_nt_skip_head_mid(a, b, d := junk(m, 7 * 162), splits)
    heads = d.cpu().view(m, 7, 162)
    assert heads[..., 100:112].isnan().all()
    assert_accurate(torch.cat([heads[..., :100], heads[..., 112:]], -1).flatten(1), product)


@pytest.mark.parametrize(
    ("m", "heads", "splits"), [(5, 2, (128, 64, 128)), (260, 3, (50, 7, 45)), (17, 9, (0, 3, 20)), (3, 2, (140, 0, 0))]
)
def test_the_middle_of_each_head_is_left_untouched(m, heads, splits):
    left, gap, right = splits
    (a, a_value), (b, b_value) = factor(m, 140), factor(heads * (left + right), 140, scaling=(128, "powers"))
    before = randn(m, heads, sum(splits), dtype=BF16)
    d = lay_out(before.flatten(1))
    ops.fp8_gemm_nt_skip_head_mid(a, b, d, splits)
    got = d.cpu().view(before.shape)
    assert torch.equal(got[..., left : left + gap], before[..., left : left + gap])
    assert_accurate(torch.cat([got[..., :left], got[..., left + gap :]], -1).flatten(1), a_value @ b_value.t())


@settings(max_examples=15)
@given(st.sampled_from(["nt", "nn"]), st.lists(sizes, min_size=4, max_size=4), sizes, sizes, scalings)
@example("nt", [100, 15, 129, 16], 300, 300, (128, "any"))
def test_contiguous_groups(kind, counts, n, k, scaling):
    index, scaling = torch.tensor([2, -1, 0, 1]).repeat_interleave(torch.tensor(counts)), scaled(scaling, n)
    a, a_value = factor(len(index), k, scaling=(1, scaling[1]), lying=("contiguous", "transposed"))
    b, b_value = factor(3, n, k, scaling=scaling, transposed=kind == "nn")
    d = junk(len(index), n)
    getattr(ops, f"m_grouped_fp8_gemm_{kind}_contiguous")(a, b, d, lay_out(index.int()), recipe_of(scaling))
    assert_within_bound(d, sum((a_value @ b_value[g].t()) * (index == g)[:, None] for g in range(3)), scaling)


@settings(max_examples=15)
@given(st.lists(st.sampled_from([0, 1, 17, 128, 150]), max_size=3), sizes, sizes, scalings, layouts)
@example([150, 0, 17], 300, 300, (128, "any"), "contiguous")
def test_masked_groups(counts, n, k, scaling, layout):
    groups, scaling = len(counts), scaled(scaling, n)
    a, a_value = factor(groups, 150, k, scaling=(1, scaling[1]), lying=(layout, layout))
    b, b_value = factor(groups, n, k, scaling=scaling)
    d, counts = junk(groups, 150, n), torch.tensor(counts, dtype=torch.int32)
    assert ops.m_grouped_fp8_gemm_nt_masked(a, b, d, lay_out(counts), 8, recipe_of(scaling)) is None
    used = torch.arange(150) < counts[:, None]
    assert d.cpu()[~used].isnan().all()
    assert_within_bound(d.cpu()[used], (a_value @ b_value.mT)[used], scaling)


@pytest.mark.parametrize("kind", ["tn", "nt"])
@pytest.mark.parametrize(
    ("m", "n", "scales", "addend"), [(20, 130, "any", "d"), (260, 270, "powers", None), (33, 16, "packed", "other")]
)
def test_groups_along_k(kind, m, n, scales, addend):
    ks = [128, 0, 640]

    def grouped(rows):
        values, parts, exact_values = zip(*(operand(rows, k, kind=scales) for k in ks), strict=True)
        if kind == "nt":
            return (place(torch.cat([part.flatten() for part in values])), lay_out(torch.cat(parts, 1))), exact_values
        return (place(torch.cat(values, 1).t()), lay_out(torch.cat(parts, 1).t().contiguous())), exact_values

    (a, a_values), (b, b_values), c = grouped(m), grouped(n), randn(3, m, n)
    d = lay_out(c) if addend == "d" else junk(3, m, n, dtype=torch.float32)
    given_c = None if addend is None else d if addend == "d" else lay_out(c)
    getattr(ops, f"k_grouped_fp8_gemm_{kind}_contiguous")(a, b, d, ks, lay_out(torch.tensor(ks)), given_c)
    products = torch.stack([left @ right.t() for left, right in zip(a_values, b_values, strict=True)])
    assert_within_bound(d, products + (0 if addend is None else c), (1, scales))


@on_cpu
def test_the_workspace_does_not_grow_with_the_factors():
    def workspace(n, k):
        (a, _), (b, _) = factor(16, k), factor(n, k, scaling=(128, "powers"), lying=("transposed", "transposed"))
        return allocated_by(ops.fp8_gemm_nt, a, b, junk(16, n))

    try:
        ops.set_num_cores(1)
        assert 0 < workspace(256, 128) == workspace(1024, 1024) < 2**20
    finally:
        ops.set_num_cores(None)


def test_bad_arguments():
    (a, _), (b, _), d = factor(4, 200), factor(130, 200, scaling=(128, "powers")), junk(4, 130)
    packed, grouped = factor(130, 200, scaling=(1, "packed"))[0], (b[0][None], b[1][None])
    nt, skip = ops.fp8_gemm_nt, ops.fp8_gemm_nt_skip_head_mid
    masked = ((a[0][None], a[1][None]), grouped, d[None], lay_out(torch.tensor([1])), 1)
    for error, message, call in [
        (TypeError, "a must be a pair of FP8 values and their scales, got Tensor", lambda: nt(a[0], b, d)),
        (TypeError, "b must be float8_e4m3fn or uint8, got float32", lambda: nt(a, b[::-1], d)),
        (TypeError, "sfa must be float32 or int32, got uint8", lambda: nt((a[0], a[0]), b, d)),
        (ValueError, r"sfb must have shape \[130, 2\] for this recipe", lambda: nt(a, b, d, recipe=(1, 1, 128))),
        (ValueError, r"sfa must have shape \[2, 4\]", lambda: ops.fp8_gemm_tt((a[0].t(), a[1]), b, d)),
        (ValueError, r"recipe must be .* got \(1, 64, 128\)", lambda: nt(a, b, d, recipe=(1, 64, 128))),
        (ValueError, "int32 scales are one for each row", lambda: nt(a, packed, d, recipe=(1, 128, 128))),
        (ValueError, r"left \+ right divides the 130 rows of b", lambda: skip(a, b, d, (64, 0, 64))),
        (ValueError, r"d must have shape \[4, 132\], got \[4, 130\]", lambda: skip(a, b, d, (60, 1, 5))),
        (
            ValueError,
            "enable_overlap is not supported",
            lambda: ops.m_grouped_fp8_gemm_nt_masked(*masked, enable_overlap=True),
        ),
        (
            ValueError,
            r"the scales of a must have shape \[4, 2\]",
            lambda: torch.ops.mindspeed_ops.fp8_gemm(a[0], a[1][:, :1], *b, d, None, False),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert d.cpu().isnan().all()


def test_bad_depths():
    (a, _), d = factor(4, 256, transposed=True), junk(2, 4, 4, dtype=torch.float32)
    for ks, message in [
        ([256], "for each of the 2 groups"),
        ([100, 156], "multiple of 128"),
        ([0, 128], r"\[128, 4\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.k_grouped_fp8_gemm_tn_contiguous(a, a, d, ks, lay_out(torch.tensor([0, 128])))
    with pytest.raises(ValueError, match="the depth of 384 that ks adds up to"):
        torch.ops.mindspeed_ops.fp8_gemm_by_depth(*[part.t() for part in a * 2], d, [256, 128], None, False)
    assert d.cpu().isnan().all()


@on_cpu
def test_bad_contents_and_scales_inside_the_result_are_refused_by_name():
    (a, _), (b, _), d = factor(4, 128), factor(2, 128, 16, scaling=(128, "powers")), junk(4, 16, dtype=torch.float32)
    with pytest.raises(ValueError, match=r"^m_grouped_fp8_gemm_nn_contiguous: m_indices must be -1 or a group below 2"):
        ops.m_grouped_fp8_gemm_nn_contiguous(a, b, d, torch.tensor([0, 0, 1, 2]))
    with pytest.raises(ValueError, match=r"^fp8_gemm_nn: d changes in place, and must share no memory with the scales"):
        ops.fp8_gemm_nn((a[0], d[:, :1]), (b[0][0], b[1][0]), d)
    a = factor(4, 128, transposed=True)[0]
    with pytest.raises(ValueError, match=r"ks_tensor must hold ks, which is \[128\], got \[0\]"):
        ops.k_grouped_fp8_gemm_tn_contiguous(a, a, junk(1, 4, 4), [128], torch.tensor([0]))
