import pytest
import torch
from fp8_oracle import FP8, as_given, exact, operand, place
from harness import DTYPES, assert_same, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import mindspeed_ops
import mindspeed_ops as ops

TILES = {"token": (1, 128), "block": (128, 128), "channel": (128, 1)}
sizes = st.sampled_from([0, 1, 7, 64, 65, 128, 129, 256, 300])
NUMBERS = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)


def by_pytorch(x, amax, use_ue8m0):
    scales = amax.clamp(1e-4) / 448
    scales = torch.exp2(scales.double().log2().ceil()).float() if use_ue8m0 else scales
    return (x.float() * (1.0 / scales)).clamp(-448, 448).to(FP8).view(torch.uint8), scales


def tiled_by_pytorch(x, tile, use_ue8m0):
    (m, k), (down, across) = x.shape, (-(-size // side) for size, side in zip(x.shape, tile, strict=True))
    tiles = torch.zeros(down, tile[0], across, tile[1])
    tiles.view(down * tile[0], across * tile[1])[:m, :k] = x
    values, scales = by_pytorch(tiles, tiles.abs().amax((1, 3), keepdim=True), use_ue8m0)
    return values.view(down * tile[0], across * tile[1])[:m, :k], scales.view(down, across)


def assert_cast(name, x, arguments, expected, layout="contiguous"):
    for values, scales in (
        getattr(ops, name)(lay_out(x, layout), *arguments),
        getattr(mindspeed_ops.reference, name)(x, *arguments),
    ):
        assert values.dtype == FP8 and values.is_contiguous()
        assert_same([values.view(torch.uint8), scales], expected)


@settings(max_examples=60)
@given(st.sampled_from(list(TILES)), sizes, sizes, dtypes, st.booleans(), layouts)
def test_the_casts_match_pytorchs_bit_for_bit(kind, m, k, dtype, use_ue8m0, layout):
    x = (randn(m, k) * (3 * randn(m, k)).exp().clamp(max=1e4) * randn(m, 1).sigmoid() ** 8).to(dtype)
    assert_cast(f"per_{kind}_cast_to_fp8", x, [use_ue8m0], tiled_by_pytorch(x, TILES[kind], use_ue8m0), layout)


def test_every_tie_and_its_two_neighbours_round_as_in_pytorch():
    numbers = exact(NUMBERS[:127]).float()
    ties = (numbers[1:] + numbers[:-1]) / 2
    rows = [numbers[:-1], ties, ties.nextafter(numbers[1:]), ties.nextafter(numbers[:-1]), ties * 2.0**-130]
    # The last column makes the scale one.
    x = F.pad(torch.stack([*rows, *(-row for row in rows)]), (0, 1), value=448)
    assert_cast("per_token_cast_to_fp8", x, [False], [x.to(FP8).view(torch.uint8), torch.ones(10, 1)])


@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_the_ends_of_the_range(use_ue8m0):
    largest = torch.tensor([0, 1e-40, 1e-5, 1e-4, 448, 448.00003, 3.4e38])
    x = torch.linspace(-1, 1, 128) * largest[:, None]
    assert_cast("per_token_cast_to_fp8", x, [use_ue8m0], tiled_by_pytorch(x, (1, 128), use_ue8m0))


@pytest.mark.parametrize("kind", TILES)
@pytest.mark.parametrize("use_ue8m0", [False, True])
def test_a_nan_or_an_infinity_shows_in_its_own_scale_only(kind, use_ue8m0):
    x = randn(256, 130)
    x[3, 5], x[200, 129] = torch.nan, -torch.inf
    scales = getattr(ops, f"per_{kind}_cast_to_fp8")(lay_out(x), use_ue8m0)[1]
    expected = tiled_by_pytorch(x, TILES[kind], use_ue8m0)[1]
    assert expected.isnan().sum() == expected.isinf().sum() == 1
    torch.testing.assert_close(scales.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((200, 128), (0,)),
        ((5, 300), (0,)),
        ((3, 1, 50, 7), (3, 0, 1)),
        ((4, 70, 3), (-2,)),
        ((9, 31), ()),
        ((0, 4), (0,)),
    ],
)
def test_a_scale_for_each_index_of_some_dimensions(shape, dims):
    x = randn(*shape, dtype=torch.bfloat16)
    others = [dim for dim in range(x.dim()) if dim not in [given % x.dim() for given in dims]]
    values, scales = by_pytorch(x, x.float().abs().amax(others, keepdim=True), False)
    assert_cast("per_custom_dims_cast_to_fp8", x, [dims, False], [values, scales.squeeze()])


@pytest.mark.parametrize("dtype", DTYPES)
def test_all_254_numbers_decode_exactly(dtype):
    got = ops.dequantize_fp8(place(NUMBERS[None]), lay_out(torch.ones(1, 2)), dtype).cpu()
    assert torch.equal(got.view(torch.uint8), NUMBERS[None].view(FP8).to(dtype).view(torch.uint8))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale_rows", [1, 3])
@pytest.mark.parametrize("scale", [0.0, 2.0**-9, -3.0])
def test_the_two_nans_decode_as_nan_and_no_other_byte_does(dtype, scale_rows, scale):
    values, scales = torch.arange(256, dtype=torch.uint8).repeat(3, 1), torch.full((scale_rows, 2), scale)
    expected = (exact(values) * scale).to(dtype)
    assert expected.isnan().sum() == 6
    for got in (
        ops.dequantize_fp8(place(values), lay_out(scales), dtype),
        mindspeed_ops.reference.dequantize_fp8(values, scales, dtype),
    ):
        torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=40)
@given(
    st.sampled_from([(), (2,), (2, 1)]),
    st.tuples(sizes, sizes | st.just(2200)),
    st.sampled_from([(1, "any"), (128, "any"), (1, "packed")]),
    dtypes,
    st.tuples(layouts, layouts, st.booleans()),
)
def test_dequantize_rounds_the_float32_product_once(groups, shape, scaling, dtype, lying):
    values, scales, product = operand(*groups, *shape, rows_per_scale=scaling[0], kind=scaling[1])
    got = ops.dequantize_fp8(as_given(place(values, lying[0]), lying[2]), lay_out(scales, lying[1]), dtype)
    assert_same([got, mindspeed_ops.reference.dequantize_fp8(values, scales, dtype)], [product.float().to(dtype)] * 2)


def test_a_packed_exponent_of_zero_is_a_scale_of_two_to_the_minus_127():
    values, scales = torch.tensor([[256.0]]).to(FP8).view(torch.uint8), torch.zeros(1, 1, dtype=torch.int32)
    assert ops.dequantize_fp8(place(values), lay_out(scales), torch.float32).cpu().item() == 2.0**-119


def test_bad_arguments():
    x, (values, scales, _) = lay_out(randn(3, 4)), operand(300, 200)
    values, scales = place(values), lay_out(scales)
    with pytest.raises(ValueError, match=r"per_block_cast_to_fp8: x must have shape \[M,K\], got \[1, 3, 4\]"):
        ops.per_block_cast_to_fp8(x[None], False)
    with pytest.raises(ValueError, match=r"dims must be among the 2 dimensions of x, got \(2,\)"):
        ops.per_custom_dims_cast_to_fp8(x, (2,), False)
    with pytest.raises(ValueError, match="each index of dims must have an element"):
        ops.per_custom_dims_cast_to_fp8(x[:, :0], (0,), False)
    with pytest.raises(ValueError, match="a tile must be"):
        torch.ops.mindspeed_ops.fp8_cast(x, 1, 1, False)
    with pytest.raises(TypeError, match="values must be float8_e4m3fn or uint8, got float32"):
        ops.dequantize_fp8(x, x)
    with pytest.raises(ValueError, match=r"scales must end in the shape \[300, 2\] or \[3, 2\], got \[2, 2\]"):
        ops.dequantize_fp8(values, scales[:2])
    with pytest.raises(ValueError, match=r"the scales of values must have shape \[300, 2\]"):
        torch.ops.mindspeed_ops.dequantize_fp8_kernel(values, scales[:2], torch.float32)
