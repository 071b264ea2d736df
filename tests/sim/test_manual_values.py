"""What the manual says that a vector call computes: shifts, roundings, and the ends of each type's range."""

import itertools
import math
import operator

import pytest
import torch
from test_calls import REAL, WHOLE, assert_starts, call, larger, name_of, packed, smaller, special
from torch import bfloat16, float16, float32, int8, int16, int32, int64, uint16, uint32

INF, NAN = math.inf, math.nan


def ends(dtype):
    """The values whose results the manual lists, and the least above zero."""
    info = torch.finfo(dtype)
    return torch.tensor([info.min, info.max, 0.0, -0.0, NAN, INF, -INF, info.tiny * info.eps], dtype=dtype)


def pairs(dtype):
    return ends(dtype).repeat_interleave(8), ends(dtype).repeat(8)


def first(name, dtype, a, *numbers, b=None, y=None):
    """For one lane, given as Python numbers."""
    a, b, y = (None if x is None else torch.tensor([x], dtype=dtype) for x in (a, b, y))
    return call(name, a, 1, *numbers, b=b, y=y)[0].item()


@pytest.mark.parametrize(
    ("name", "dtype", "shift", "bits", "expected"),
    [
        ("ShiftLeft", uint16, 1, 0b1001_0000_0000_0110, 0b0010_0000_0000_1100),
        ("ShiftLeft", int16, 1, 0b1001_0000_0000_0110, 0b1010_0000_0000_1100),
        ("ShiftLeft", int16, 1, 0b0101_0000_0000_0110, 0b0010_0000_0000_1100),
        ("ShiftLeft", int16, 7, 0b0000_0001_0000_0001, 0b0000_0000_1000_0000),
        ("ShiftRight", uint16, 2, 0b1001_0000_0000_0111, 0b0010_0100_0000_0001),
        ("ShiftRight", int16, 2, 0b1001_0000_0000_0111, 0b1110_0100_0000_0001),
    ],
)
def test_a_signed_shift_keeps_the_sign_bit(name, dtype, shift, bits, expected):
    result = call(name, torch.tensor([bits]).to(int16).view(dtype), 1, shift)
    assert result.view(int16)[0].item() % 2**16 == expected


@pytest.mark.parametrize(("signed", "unsigned"), [(int16, uint16), (int32, uint32)])
def test_shifts_by_up_to_all_the_bits(signed, unsigned):
    a, bits = special(signed), 8 * signed.itemsize
    wide, sign = a.long(), 2 ** (bits - 1)
    for shift in range(bits + 1):
        assert_starts(call("ShiftLeft", a, 16, shift), ((wide << shift) % sign - sign * (a < 0)).to(signed), a)
        assert_starts(call("ShiftLeft", a.view(unsigned), 16, shift), (wide << shift).to(signed), a)
        assert_starts(call("ShiftRight", a, 16, shift), (wide >> shift).to(signed), a)
        assert_starts(call("ShiftRight", a.view(unsigned), 16, shift), (wide % 2**bits >> shift).to(signed), a)


@pytest.mark.parametrize(("name", "maths"), [("And", operator.and_), ("Or", operator.or_)])
def test_logic_on_unsigned_lanes(name, maths):
    a, b = special(int16).repeat_interleave(16), special(int16).repeat(16)
    assert_starts(call(name, a.view(uint16), 256, b=b), maths(a, b), a)


@pytest.mark.parametrize("dtype", [int16, int32])
def test_integers_wrap_round(dtype):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    for name in ("Add", "Adds"):
        assert first(name, dtype, most, b=3) == least + 2
    for name in ("Mul", "Muls"):
        assert first(name, dtype, most, b=2) == -2
    assert first("Sub", dtype, least, b=1) == most


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize(
    ("name", "maths"),
    [
        ("Add", operator.add),
        ("Sub", operator.sub),
        ("Mul", operator.mul),
        ("Div", operator.truediv),
        ("Max", larger),
        ("Min", smaller),
    ],
)
def test_arithmetic_at_the_ends_is_ieees(name, maths, dtype):
    a, b = pairs(dtype)
    assert_starts(call(name, a, 64, b=b), maths(a, b), a)
    for index in range(0 if name in ("Sub", "Div") else 8):
        assert_starts(call(f"{name}s", a, 64, index, b=b), maths(a, b[index].expand(64)), a)


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Exp", [0.0, 1, 1, NAN, INF, 0.0]),
        ("Ln", [NAN, -INF, -INF, NAN, INF, NAN]),
        ("Sqrt", [NAN, 0.0, -0.0, NAN, INF, NAN]),
        ("Relu", [0.0, 0.0, 0.0, NAN, INF, 0.0]),
    ],
)
def test_functions_at_the_ends(name, expected, dtype):
    a = ends(dtype)[[0, 2, 3, 4, 5, 6]]
    assert_starts(call(name, a, 6), torch.tensor(expected, dtype=dtype), a)


@pytest.mark.parametrize("dtype", REAL)
def test_functions_of_the_largest_and_of_the_least_subnormal(dtype):
    a = ends(dtype)[[1, 7]]
    for name, maths in (("Exp", torch.exp), ("Ln", torch.log), ("Sqrt", torch.sqrt), ("Abs", torch.abs)):
        torch.testing.assert_close(call(name, a, 2)[:2], maths(a.double()).to(dtype), rtol=3e-7, atol=0)


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("name", ["Axpy", "MulAddDst"])
def test_a_product_is_rounded_before_it_is_added(name, dtype):
    most, eps = torch.finfo(dtype).max, torch.finfo(dtype).eps
    # Fused, these would give eps squared, the largest number, and -inf.
    assert first(name, dtype, 1 + eps, b=1 + eps, y=-1 - 2 * eps) == 0
    assert first(name, dtype, most, b=2, y=-most) == INF
    assert math.isnan(first(name, dtype, most, b=2, y=-INF))
    a, b = pairs(dtype)
    for y, index in itertools.product(ends(dtype)[:, None], range(8 if name == "Axpy" else 1)):
        assert_starts(call(name, a, 64, index, b=b, y=y), a * (b[index] if name == "Axpy" else b) + y, y)


def test_a_product_of_halves_is_exact_on_its_way_to_a_float():
    a, y = torch.tensor([65504, 1 + 2**-10], dtype=float16), torch.tensor([-1.0])
    for index in range(2):
        assert_starts(call("Axpy of halves", a, 2, index, y=y), a.float() * a[index].float() - 1, y)


@pytest.mark.parametrize("dtype", REAL)
def test_comparisons_at_the_ends(dtype):
    a, b = (x.repeat(2) for x in pairs(dtype))
    # In the order of CMPMODE. Unlike in IEEE 754, NaN is not unequal to anything.
    for mode, holds in enumerate([a < b, a > b, a == b, a <= b, a >= b, (a < b) | (a > b)]):
        assert_starts(call("Compare", a, 128, mode, b=b), packed(holds.long()), a)


# Each value lies on a tie or past one. Its results are by RoundMode, from CAST_RINT on, in steps above `base`.
@pytest.mark.parametrize(
    ("source", "target", "base", "step", "part", "steps"),
    [
        (float32, float16, 4, 2**-8, 0.5, [0, 0, 1, 1, 0, 1]),
        (float32, float16, 4, 2**-8, 1.5, [2, 1, 2, 2, 1, 1]),
        (float32, float16, -4, -(2**-8), 0.5, [0, 1, 0, 1, 0, 1]),
        (float32, float16, 0, 2**-24, 2.25, [2, 2, 3, 2, 2, 3]),
        (float32, bfloat16, 4, 2**-5, 0.625, [1, 0, 1, 1, 0]),
        (float32, bfloat16, -4, -(2**-5), 0.5, [0, 1, 0, 1, 0]),
        (int16, float16, 8192, 8, 0.5, [0, 0, 1, 1, 0]),
        (int32, float32, 2**27, 16, 0.75, [1, 0, 1, 1, 0]),
        (int64, float32, 2**40, 2**17, 1.5, [2, 1, 2, 2, 1]),
        (float32, int32, 2**21, 1, 0.5, [0, 0, 1, 1, 0]),
        (float16, int32, 0, -1, 3.5, [4, 4, 3, 4, 3]),
        (float16, int8, -127, -1, 1.5, [1, 1, 1, 1, 1]),
        (float32, float32, 0, 1, 2.5, [2, 2, 3, 3, 2]),
    ],
)
def test_each_rounding_mode(source, target, base, step, part, steps):
    a = torch.tensor([base + part * step], dtype=torch.float64).to(source)
    results = [call(f"Cast {name_of(target)}", a, 1, mode + 1).view(target)[0].item() for mode in range(len(steps))]
    assert results == [base + count * step for count in steps]


@pytest.mark.parametrize(("source", "target"), [(float32, float16), (int16, float16), (int32, float32)])
def test_a_cast_with_no_mode_that_loses_bits_rounds_to_even(source, target):
    a = (torch.arange(64) + int(2 / torch.finfo(target).eps)).to(source)
    assert_starts(call(f"Cast {name_of(target)}", a, 64, 0), a.to(target), a)


@pytest.mark.parametrize("narrow", [float16, bfloat16])
def test_casts_between_floats_keep_nan_and_overflow_to_infinity(narrow):
    assert_starts(call("Cast float", ends(narrow), 8, 0), ends(narrow).float(), ends(narrow))
    expected = torch.tensor([-INF, INF, 0.0, -0.0, NAN, INF, -INF, 0.0], dtype=narrow)
    assert_starts(call(f"Cast {name_of(narrow)}", ends(float32), 8, 1), expected, ends(float32))


@pytest.mark.parametrize("mode", range(1, len(WHOLE)))
@pytest.mark.parametrize(("source", "target"), [(float16, int8), (float32, int16), (float32, int32), (float32, int64)])
def test_a_cast_to_integers_saturates_and_takes_nan_to_zero(source, target, mode):
    least, most = torch.iinfo(target).min, torch.iinfo(target).max
    result = call(f"Cast {name_of(target)}", ends(source), 7, mode).view(target)
    assert result[:7].tolist() == [least, most, 0, 0, 0, most, least]


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("kind", ["block", "repeat"])
@pytest.mark.parametrize("lanes", [6, 8])
def test_reductions_at_the_ends(lanes, kind, dtype):
    most = torch.finfo(dtype).max
    # Lanes that repeat, and then their sum, maximum and minimum.
    for values, *results in [
        ([most], INF, most, most),
        ([-most], -INF, -most, -most),
        ([-0.0], -0.0, -0.0, -0.0),
        ([INF, -INF], NAN, INF, -INF),
        ([-INF, NAN], NAN, NAN, NAN),
        ([NAN, INF], NAN, NAN, NAN),
        ([2, 2, 2, -INF], -INF, 2, -INF),
    ]:
        for join, expected in zip(("sum", "max", "min"), results, strict=True):
            result = call(f"{kind} {join}", torch.tensor(values, dtype=dtype), lanes, 2 * (kind == "repeat"))
            assert str(result[0].item()) == str(float(expected)), (values, join)


@pytest.mark.parametrize("dtype", REAL)
@pytest.mark.parametrize("kind", ["block", "repeat"])
def test_a_sum_joins_neighbours_level_by_level(kind, dtype):
    lanes = 256 // dtype.itemsize
    generator = torch.Generator().manual_seed(0)
    a = (torch.randn(3, lanes, generator=generator) * 2.0 ** (torch.arange(lanes) % 7)).to(dtype)
    expected = a
    while expected.shape[1] > (8 if kind == "block" else 1):
        expected = expected[:, ::2] + expected[:, 1::2]
    count = expected.shape[1]
    assert torch.equal(call(f"{kind} sum", a, lanes).view(-1, 2 * count)[:3, :count], expected)
