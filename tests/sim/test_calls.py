"""The table in calls.cpp against what Huawei's manual says of each call. All of it runs in checked mode."""

import ctypes
import functools
import math
import operator

import kernel_library
import pytest
import torch
from torch import bfloat16, float16, float32, int8, int16, int32, int64, uint8, uint16, uint32

from mindspeed_ops import sim

# In the order of Element.
TYPES = [float32, float16, bfloat16, int32, uint32, int16, uint16, int8, uint8, int64]
BYTES = 4096
FLOATS = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 6e-8, 200.25, 65504, -65504, math.inf, -math.inf, math.nan]
# By RoundMode.
WHOLE = [torch.round, torch.round, torch.floor, torch.ceil, lambda x: (x + x.sign() / 2).trunc(), torch.trunc]


@functools.cache
def entry():
    function = ctypes.CDLL(f"{kernel_library.folder()}/libcalls.so").mindspeed_sim_call
    function.restype = ctypes.c_char_p
    return function


def filled(values):
    raw = values.contiguous().flatten().view(uint8)
    return raw.repeat(-(-BYTES // len(raw)))[:BYTES].view(values.dtype)


def call(name, a, *numbers, b=None, y=None):
    """Each tensor is repeated until it fills its buffer. b and y default to a."""
    memory = torch.cat([filled(a if x is None else x).view(uint8) for x in (a, b, y, a)])
    with sim.checked():
        pointer = ctypes.c_void_p(memory.data_ptr())
        fault = entry()(name.encode(), TYPES.index(a.dtype), pointer, (ctypes.c_int64 * 3)(*numbers))
    if fault:
        raise RuntimeError(fault.decode())
    return memory[-BYTES:].view(a.dtype)


def assert_starts(actual, expected, rest):
    """`actual` is `expected`, with the sign of zero and any NaN for a NaN, and then what `rest` holds there."""
    start = actual.view(expected.dtype)[: expected.numel()]
    torch.testing.assert_close(start, expected.flatten(), rtol=0, atol=0, equal_nan=True)
    assert not (start.signbit() != expected.flatten().signbit())[start == 0].any()
    assert torch.equal(actual.view(uint8)[start.nbytes :], filled(rest).view(uint8)[start.nbytes :])


def special(dtype):
    if dtype.is_floating_point:
        return torch.tensor(FLOATS).to(dtype)
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.tensor([least, least + 1, most, most - 1, most // 3, *range(-5, 6)]).to(dtype)


def small(dtype, count=BYTES):
    """Whole numbers whose sums are exact."""
    return filled(torch.randint(-9, 10, (count,), generator=torch.Generator().manual_seed(count)).to(dtype))


def larger(a, b):
    return torch.where(a == b, torch.where(a.signbit(), b, a), torch.maximum(a, b))


def smaller(a, b):
    return torch.where(a == b, torch.where(a.signbit(), a, b), torch.minimum(a, b))


def relu(a):
    return larger(a, torch.zeros_like(a))


ALL = (float16, int16, int32)
REAL = (float16, float32)
BINARY = {"Add": operator.add, "Mul": operator.mul, "Max": larger, "Min": smaller}


def each_type(*rows):
    return [pytest.param(name, dtype, *rest, id=f"{name}-{dtype}") for name, dtypes, *rest in rows for dtype in dtypes]


@pytest.mark.parametrize(
    ("name", "dtype", "maths"),
    each_type(
        *((name, (*ALL, float32), maths) for name, maths in BINARY.items()),
        ("Sub", (*ALL, float32), operator.sub),
        ("Div", REAL, operator.truediv),
        ("MulAddDst", REAL, lambda a, b: a * b + a),
        ("AddRelu", [float16, float32], lambda a, b: relu(a + b)),
        ("And", [int16], operator.and_),
        ("Or", [int16], operator.or_),
        ("Not", [int16], lambda a, b: ~a),
        ("Abs", REAL, lambda a, b: a.abs()),
        ("Sqrt", [float16], lambda a, b: a.sqrt()),
        ("Relu", [float16, float32, int32], lambda a, b: relu(a)),
    ),
)
def test_every_pair_of_special_values(name, dtype, maths):
    a, b = filled(special(dtype).repeat_interleave(16)), filled(special(dtype))
    count = len(a) - 3
    assert_starts(call(name, a, count, b=b), maths(a, b)[:count], a)


@pytest.mark.parametrize(
    ("name", "dtype", "maths"),
    each_type(
        *((f"{name}s", (*ALL, float32), maths) for name, maths in BINARY.items()),
        ("Axpy", REAL, lambda a, b: a * b + a),
        ("LeakyRelu", [float16, float32], lambda a, b: torch.where(a.signbit(), a * b, a)),
        ("Duplicate", [*REAL, int16], lambda a, b: b),
    ),
)
def test_each_special_scalar(name, dtype, maths):
    a = special(dtype).repeat(2)[:19]
    for index in range(16):
        assert_starts(call(name, a, 19, index), maths(a, a[index].expand(19)), a)


def test_half_scalars():
    floats = torch.cat([special(float32), torch.tensor([65519.9, 65520, 2049, 2051, 2**-25, 3e-8]), torch.randn(500)])
    assert_starts(call("scalar", floats, len(floats)), floats.half(), floats)
    assert_starts(call("scalar", floats.half(), len(floats)), floats.half().float(), floats.half())


def name_of(dtype):
    return {float32: "float", float16: "half"}.get(dtype, str(dtype)[6:] + "_t")


@pytest.mark.parametrize(
    ("source", "target", "modes"),
    [
        *((float16, target, range(6)) for target in (int8, uint8)),
        *((source, int16, range(1, 6)) for source in (float16, float32)),
        *((source, int32, range(1, 6)) for source in (float16, bfloat16)),
        (float32, int64, range(1, 6)),
        (float32, float32, range(1, 6)),
        (int32, int16, [0]),
        (int32, int64, [0]),
        (int64, int32, [0]),
        (int8, float16, [0]),
        (uint8, float16, [0]),
        (int16, float32, [0]),
    ],
)
def test_a_cast_to_whole_numbers_rounds_and_saturates(source, target, modes):
    a = special(source).repeat(20)[:-1]
    for mode in modes:
        expected = WHOLE[mode](a.double()) + 0.0
        if not target.is_floating_point:
            limits = torch.iinfo(target)
            expected = torch.tensor(
                [int(min(max(x, limits.min), limits.max)) for x in expected.nan_to_num(0).tolist()], dtype=target
            )
        assert_starts(call(f"Cast {name_of(target)}", a, len(a), mode), expected.to(target), a)


@pytest.mark.parametrize(
    ("source", "target"),
    [(float32, float16), (float32, bfloat16), (int16, float16), (int32, float32), (int64, float32)],
)
def test_a_cast_to_a_coarser_float_picks_the_neighbour_that_its_mode_names(source, target):
    ramp = torch.arange(-100, 100)
    a = (ramp + ramp.sign() * int(4 / torch.finfo(target).eps)).to(source)
    if source == float32:
        a = torch.cat([a, a * 2**-30, torch.tensor([65505, -7e4, 3.4e38, 1e-9, -1e-9, math.inf])])
    exact, nearest = a.double(), a.to(target)
    below, above = (
        torch.where(
            sign * nearest.double() < sign * exact, nearest.nextafter(torch.tensor(sign * math.inf).to(target)), nearest
        )
        for sign in (-1, 1)
    )
    inner, outer = torch.where(a < 0, above, below), torch.where(a < 0, below, above)
    expected = [nearest, below, above, torch.where(exact - below == above - exact, outer, nearest), inner]
    if (source, target) == (float32, float16):
        expected.append(torch.where(inner.view(int16) % 2 == 1, inner, outer))
    for mode, values in enumerate(expected, 1):
        assert_starts(call(f"Cast {name_of(target)}", a, len(a), mode), values, a)


def test_a_cast_to_odd_halves_on_and_between_all_of_them():
    bits = torch.arange(0x7BFF, dtype=int16)
    low, high = bits.view(float16), (bits + 1).view(float16)
    odd = (bits | 1).view(float16)
    inside = [low.float().nextafter(high.float()), high.float().nextafter(low.float())]
    a, expected = torch.cat([low.float(), *inside]), torch.cat([low, odd, odd])
    for part, values in zip(a.split(1024), expected.split(1024), strict=True):
        assert_starts(call("Cast half", -part, len(part), 6), -values, -part)
    assert call("Cast half", torch.tensor([math.nan]), 1, 6).view(float16)[0].isnan()


def test_int4():
    a = special(float16)
    assert_starts(call("Cast through int4", a, 16, 3), a.ceil().nan_to_num(0).clamp(-8, 7) + 0.0, a)


def test_a_narrowing_cast_or_a_reduction_may_work_in_place():
    a = small(float32)
    assert_starts(call("Cast in place", a, 1000), a[:1000].half(), a)
    assert_starts(call("sum in place", a), a[:256].view(-1, 8).sum(1), a)


@pytest.mark.parametrize("block_stride", [0, 1, 3])
@pytest.mark.parametrize(
    ("name", "dtype"), each_type(("strided Add", ALL), ("strided Copy", [float16, int32]), ("strided Cast", [float16]))
)
def test_strides(name, dtype, block_stride):
    a, b, width = small(dtype), small(dtype, 999), 32 // dtype.itemsize
    repeat, lane = torch.arange(2)[:, None], torch.arange(7 * width - 3)

    def at(repeat_stride, stride):
        return (repeat * repeat_stride + lane // width * stride) * width + lane % width

    expected = a.clone()
    expected[at(16, 2)] = a[at(3, block_stride)] + (b[at(8, 1)] if "Add" in name else 0)
    assert torch.equal(call(name, a, len(lane), block_stride, b=b), expected)


@pytest.mark.parametrize(
    ("name", "numbers", "lanes"),
    [
        ("bit mask", (31, 0), 5),
        ("bit mask", (-1, 7), 67),
        ("mask register", (70, 0), 70),
        # A counted call leaves the mask full.
        ("mask register", (70, 1), 128),
    ],
)
def test_masks(name, numbers, lanes):
    expected = -torch.ones(16, 128).half()
    expected[:2, :lanes] = 1
    assert torch.equal(call(name, -torch.ones(1).half(), *numbers), expected.flatten())


def test_a_counter_mask_sets_the_repeats():
    a = small(float16)
    assert_starts(call("counter mask", a, 300), a.view(-1, 256)[:, :128].abs().flatten()[:300], a)


@pytest.mark.parametrize("dtype", [float16, int32])
def test_copy_keeps_its_repeats_under_a_counter_mask(dtype):
    a, width = filled(torch.arange(2048).to(dtype)), 32 // dtype.itemsize
    repeat, lane = torch.arange(2)[:, None], torch.arange(19 * width - 3)
    expected = a.clone()
    expected[32 * width * repeat + lane] = a[(repeat + lane // width * 3) * width + lane % width]
    assert torch.equal(call("counter Copy", a, len(lane)), expected)


@pytest.mark.parametrize("dtype", [float16, float32])
def test_select_by_all_the_bits_or_by_those_of_one_repeat(dtype):
    a, b, lane = small(dtype), small(dtype, 999), torch.arange(500)
    for mode, bits in ((2, (a < b)[lane]), (0, (a < b)[lane % (256 // dtype.itemsize)])):
        assert_starts(call("Select", a, 500, mode, b=b), torch.where(bits, a[lane], b[lane]), a)


def packed(bits):
    return (bits.view(-1, 8) << torch.arange(8)).sum(1).to(uint8)


@pytest.mark.parametrize("dtype", [float16, float32])
def test_a_comparison_into_the_register(dtype):
    a, b = small(dtype), small(dtype, 999)
    assert_starts(
        call("GetCmpMask", a, b=b), packed(((a < b)[:128] & (torch.arange(128) < 256 // a.itemsize)).long()), a
    )


def test_select_keeps_the_bits_of_a_signalling_nan():
    a, y = filled(torch.arange(0x7C00, 0x8000, dtype=int16)), filled(torch.arange(-1024, 0, dtype=int16))
    bits = torch.arange(2048) % 3 == 0
    for scalar, other in enumerate([a, a[1]]):
        result = call("Select by b", a.view(float16), 2048, scalar, b=packed(bits.long()), y=y)
        assert torch.equal(result.view(int16), torch.where(bits, y, other))


def test_integers_compare_equal():
    a, b = special(int32).repeat_interleave(16), special(int32).repeat(16)
    assert_starts(call("Compare", a, 256, 2, b=b), packed((a == b).long()), a)


@pytest.mark.parametrize("lanes", [1, 43, 64])
@pytest.mark.parametrize(
    ("name", "dtype"),
    each_type(
        ("repeat sum", [float16]),
        *(
            (name, [float16, float32])
            for name in ("repeat max", "repeat min", "block sum", "block max", "block min", "pair sum")
        ),
    ),
)
def test_reductions_leave_masked_results_alone(name, dtype, lanes):
    kind, join = name.split()
    a, width = small(dtype), 256 // dtype.itemsize
    a[width + 9] = math.nan
    group = {"repeat": width, "block": width // 8, "pair": 2}[kind]
    expected = a.clone()
    for index, part in enumerate(a.view(-1, width)[:3, : lanes * width // 64].split(group, 1)):
        expected.view(-1, 2 * width // group)[:3, index] = getattr(part, join if join == "sum" else f"a{join}")(1)
    assert_starts(call(name, a, lanes * width // 64, 2 * (kind == "repeat")), expected, a)


@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize(("dtype", "integer"), [(float16, int16), (float32, int32)])
def test_a_reduction_gives_the_first_index(name, dtype, integer):
    a = small(dtype)
    values, indices = getattr(a.view(-1, 256 // dtype.itemsize)[:3, :60], name)(1)
    pairs = torch.stack([values.view(integer), indices.to(integer)], 1)
    for order, expected in ((0, pairs), (1, pairs.flip(1))):
        assert torch.equal(call(f"repeat {name}", a, 60, order).view(integer).view(-1, 4)[:3, :2], expected)
    assert torch.equal(call(f"repeat {name}", a, 60, 3).view(int32)[:6:2], indices.int())


@pytest.mark.parametrize(("lanes", "repeats"), [(1, 0), (64, 0), (1001, 0), (43, 1), (43, 7)])
@pytest.mark.parametrize(("dtype", "integer"), [(float16, int16), (float32, int32)])
def test_reductions_of_a_whole_tensor(dtype, integer, lanes, repeats):
    a = small(dtype).clone()
    a[[512 // a.itemsize + 5, 990]], a[[1024 // a.itemsize + 7, 995]] = 20, -20
    taken = (torch.arange(repeats or 1)[:, None] * 512 // a.itemsize + torch.arange(lanes)).flatten()
    assert_starts(call("total sum", a, lanes, 0, repeats), a[taken].sum(0, keepdim=True), a)
    for name in ("max", "min"):
        value, index = getattr(a[taken], name)(0, keepdim=True)
        assert_starts(call(f"total {name}", a, lanes, 0, repeats), value, a)
        pair = torch.cat([value.view(integer), taken[index].to(integer)])
        assert_starts(call(f"total {name}", a, lanes, 1, repeats), pair, a)
    assert_starts(call("sum register", a, lanes), a[:lanes].sum(0, keepdim=True), a)


@pytest.mark.parametrize("dtype", [float16, float32])
def test_transposes(dtype):
    a, width = filled(torch.arange(2048).to(dtype)), 32 // dtype.itemsize
    assert_starts(call("Transpose image", a, 3, 1), a[:96].view(2, 3, 16).mT, a)
    assert_starts(call("Transpose image", a, 3, 2), a[:96].view(2, 16, 3).mT, a)
    rows = a[: 64 * width].view(16, 4 * width)
    for by_address in (0, 1):
        assert_starts(call("TransDataTo5HD", a, 4, 3, by_address), rows[:, : 3 * width].T, a)
    # A single repeat starts one stride on.
    assert_starts(call("TransDataTo5HD", a, 4, 1), torch.cat([a[: 16 * width], rows.T[width : 2 * width].flatten()]), a)


@pytest.mark.parametrize(("signed", "unsigned"), [(int16, uint16), (int32, uint32)])
def test_a_gather_of_blocks(signed, unsigned):
    a, order = filled(torch.arange(2048).to(signed)), torch.randperm(128)[:24]
    assert_starts(call("Gatherb", a.view(unsigned), 3, b=32 * order.int()), a.view(128, -1)[order], a)


@pytest.mark.parametrize("dtype", [float16, float32, int16, int32])
def test_create_vec_index(dtype):
    assert_starts(call("CreateVecIndex", small(dtype), 1021, -7), torch.arange(-7, 1014).to(dtype), small(dtype))


def test_rearranging_halves():
    a, order = torch.arange(2048.0).half(), torch.randperm(300)
    assert_starts(call("Transpose", a), a[:256].view(16, 16).T, a)
    assert_starts(call("Brcb", a, 3), a[:24].repeat_interleave(16), a)
    assert_starts(call("Gather", a, 300, 6, b=2 * order.int()), a[order + 3], a)


@pytest.mark.parametrize("mask", [0, 37, 75])
@pytest.mark.parametrize("dtype", [int16, int32])
def test_gather_mask(dtype, mask):
    a = filled(torch.arange(2048).to(dtype))
    rows = a.view(-1, 512 // dtype.itemsize)[:3, : mask or 256 // dtype.itemsize]

    def check(y, kept):
        rest = torch.cat([a[:-1], torch.tensor([kept.numel()], dtype=dtype)])
        assert_starts(y, kept, rest)

    for pattern, (first, step) in enumerate([(0, 2), (1, 2), (0, 4), (1, 4), (2, 4), (3, 4), (0, 1)], 1):
        check(call("GatherMask", a, mask, pattern), rows[:, first::step])
    bits = torch.randint(2, (3, 256))
    for stride in (0, 1):
        chosen = bits[torch.arange(3) * stride, : rows.shape[1]] == 1
        check(call("GatherMask by bits", a, mask, stride, b=packed(bits)), rows[chosen])


@pytest.mark.parametrize(("lengths", "lists"), [((128, 128), 4), ((5, 70), 4), ((100, 0), 3), ((1, 128), 2)])
def test_a_merge_of_any_lists_prefers_the_earlier(lengths, lists):
    scores = small(float32)[:512].view(4, 128).sort(descending=True).values
    entries = torch.stack([scores, torch.arange(512.0).view(4, 128)], -1)
    merged = torch.cat([entries[index, : lengths[index % 2]] for index in range(lists)])
    expected = merged[merged[:, 0].argsort(descending=True, stable=True)]
    assert_starts(call("MrgSort", entries, *lengths, 2**lists - 1), expected, entries)


JUNK = "DataCopyPad out: .* depends on uninitialised memory"


@pytest.mark.parametrize(
    ("name", "dtype", "right", "wrong", "message"),
    [
        ("ShiftLeft", int16, (8, 16), (8, 17), "field out of range: the shift is 17"),
        ("Compare", int32, (64, 2), (64, 0), "field out of range: an A2 compares integers with EQ only"),
        ("Cast int16_t", float16, (8, 1), (8, 0), "illegal cast mode: half to int16 needs a rounding mode"),
        ("Cast int16_t", int32, (8, 0), (8, 1), "illegal cast mode: int32 to int16 takes CAST_NONE"),
        ("Cast bfloat16_t", float32, (8, 5), (8, 6), "illegal cast mode: float to bf16 has no CAST_ODD"),
        ("Cast int32_t", float16, (1024, 1), (1025, 1), "buffer overflow: dst reaches 4 bytes past"),
        ("Cast through int4", float16, (8, 1), (7, 1), "field out of range: int4 lanes come in pairs"),
        ("strided Add", float16, (128, 1), (129, 1), "field out of range: the mask is 129"),
        ("bit mask", float16, (3, 0), (5, 0), "sim/ takes only masks whose lanes start at 0"),
        ("block sum", float16, (128, 8), (128, 4), "misaligned address: dst .* a multiple of 16"),
        ("sum in place", float32, (0, 0), (0, 64), "partial overlap"),
        ("Transpose", float16, (256,), (128,), "partial overlap"),
        ("GatherMask", int32, (0, 7, 0), (0, 8, 0), "field out of range: the patterns are 1 to 7"),
        ("GatherMask", int32, (0, 1, 512), (0, 1, 8), "partial overlap"),
        ("GatherMask by bits", int32, (0, 0, 0), (0, 0, 1), "depends on uninitialised memory"),
        ("MrgSort", float32, (1, 1, 7), (1, 1, 5), "illegal lists: validBit"),
        ("Transpose image", float16, (6, 1), (7, 1), "buffer overflow: sharedTmpBuffer is too small"),
        ("TransDataTo5HD", float16, (8, 8), (9, 8), "buffer overflow: a listed block"),
        ("junk total", float32, (0,), (1,), "depends on uninitialised memory"),
        ("junk And", int16, (0,), (1,), JUNK),
        ("junk Cast", float16, (0,), (1,), JUNK),
        ("junk block sum", float32, (0,), (1,), JUNK),
        ("junk Transpose", float16, (0,), (1,), JUNK),
        ("junk GatherMask", float32, (0,), (1,), JUNK),
    ],
)
def test_each_bug_is_caught_and_its_repair_is_clean(name, dtype, right, wrong, message):
    call(name, torch.ones(1, dtype=dtype), *right)
    with pytest.raises(RuntimeError, match=message):
        call(name, torch.ones(1, dtype=dtype), *wrong)


@pytest.mark.parametrize(
    ("name", "dtype", "numbers", "cycles"),
    [
        ("Sqrt", float16, (1280,), 22 + 40),
        ("Not", int16, (1280,), 22 + 10),
        ("block sum", float16, (128,), 22 + 21),
        ("GatherMask", int32, (100, 1), 22 + 12),
        ("CreateVecIndex", int32, (130,), 23 * 10),
        ("MrgSort", float32, (20, 30, 15), 22 + 50),
        ("counter mask", float16, (129,), 22 + 2),
    ],
)
def test_costs(name, dtype, numbers, cycles):
    with sim.profile(soc="ascend910b1") as profile:
        call(name, torch.ones(1, dtype=dtype), *numbers)
    assert profile.kernels[0].busy_us["V"] * 1850 == pytest.approx(cycles, rel=0.1)
