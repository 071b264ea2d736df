"""What the manual says of a vector call's operands: counts, masks, strides, overlaps and alignment."""

import pytest
import torch
from test_calls import assert_starts, call, filled, packed, small
from torch import float16, float32, int16, int32, uint32

RAMP = torch.arange(1024.0)


def lanes_of(a, lanes, repeats, repeat_stride):
    return a.as_strided((repeats, lanes), (repeat_stride * 32 // a.itemsize, 1))


@pytest.mark.parametrize(
    ("name", "dtype", "empty", "some"),
    [
        *((name, float32, (0,), (1,)) for name in ("Add", "Div", "MulAddDst", "Exp", "Muls", "Axpy", "Duplicate")),
        ("And", int16, (0,), (1,)),
        ("ShiftLeft", uint32, (0, 1), (1, 1)),
        ("Cast half", float32, (0, 1), (1, 1)),
        ("Compare", float32, (0,), (64,)),
        ("Select", float32, (0, 2), (1, 2)),
        ("CreateVecIndex", int32, (0,), (1,)),
        ("Gather", float32, (0,), (1,)),
        ("strided Brcb", float32, (0, 1, 8), (1, 1, 8)),
        ("Sort32", float32, (0,), (1,)),
        ("repeated MrgSort", float32, (0,), (1,)),
        ("repeated Compares", float32, (64, 0, 8), (64, 1, 8)),
        *(
            (f"repeated {name}", dtype, empty, (1, 1, 8))
            for name, dtype in (("Sub", float32), ("Cast", float16), ("Select", float32), ("sum", float32))
            for empty in ((0, 1, 8), (1, 0, 8))
        ),
    ],
)
def test_a_count_or_mask_of_zero_or_no_repeats_writes_nothing(name, dtype, empty, some):
    a, y = torch.tensor([3]).to(dtype), torch.tensor([0x3A5A5A5A], dtype=int32)
    b = torch.zeros(1) if name in ("Gather", "And") else a
    assert torch.equal(call(name, a, *empty, b=b, y=y).view(int32), filled(y))
    assert not torch.equal(call(name, a, *some, b=b, y=y).view(int32), filled(y))


# The same repeat again, repeats that share blocks, adjacent ones, and ones with a gap.
@pytest.mark.parametrize("stride", [0, 3, 8, 11])
def test_repeat_strides(stride):
    a, b = small(float32), small(float32, 999)
    expected = a.clone()
    # A block stride of zero reads one block eight times.
    expected.view(-1, 64)[:4, :50] = lanes_of(a, 50, 4, stride) - b.view(-1, 8)[:4].repeat(1, 8)[:, :50]
    assert torch.equal(call("repeated Sub", a, 50, 4, stride, b=b), expected)
    assert_starts(call("repeated sum", a, 50, 4, stride), torch.cat([a[:1], lanes_of(a, 50, 4, stride).sum(1)]), a)


@pytest.mark.parametrize("stride", [4, 8])
def test_a_widening_cast_has_the_lanes_of_its_wider_type(stride):
    a = small(float16)
    assert_starts(call("repeated Cast", a, 64, 3, stride), lanes_of(a, 64, 3, stride).float(), a)


@pytest.mark.parametrize("stride", [0, 8, 16])
def test_the_bits_of_a_comparison_follow_each_other_lowest_first(stride):
    a = small(float32)
    bits = packed((lanes_of(a, 64, 5, stride) < 2).flatten().long())
    assert_starts(call("repeated Compares", a, 64, 5, stride, b=torch.tensor([2.0])), bits, a)


@pytest.mark.parametrize("lanes", [20, 64])
def test_each_repeat_of_select_uses_64_bits_whatever_its_mask(lanes):
    bits, expected = small(float32)[:192].view(3, 64) > 0, RAMP.clone()
    expected.view(-1, 64)[:3, :lanes] = torch.where(bits, lanes_of(RAMP, 64, 3, 16), 77)[:, :lanes]
    assert torch.equal(call("repeated Select", RAMP, lanes, 3, 16, b=packed(bits.long())), expected)


@pytest.mark.parametrize(("block_stride", "repeat_stride"), [(1, 8), (2, 16), (3, 1), (4, 40)])
def test_brcb_reads_in_a_row_and_writes_by_its_strides(block_stride, repeat_stride):
    expected = -RAMP
    blocks = torch.arange(3)[:, None] * repeat_stride + torch.arange(8) * block_stride
    expected.view(-1, 8)[blocks.flatten()] = RAMP[:24, None]
    assert torch.equal(call("strided Brcb", RAMP, 3, block_stride, repeat_stride, y=-RAMP), expected)


def test_gather_counts_bytes_from_its_base():
    order = torch.arange(150).flip(0) * 5
    assert_starts(call("Gather", RAMP, 150, 12, b=4 * order.int()), RAMP[order + 3], RAMP)


@pytest.mark.parametrize("stray", [None, 1, 32, 500, 700])
@pytest.mark.parametrize(("rows", "cols"), [(32, 32), (16, 48), (23, 32), (40, 24)])
def test_a_gather_that_transposes_but_for_one_offset(rows, cols, stray):
    order = torch.arange(rows * cols).view(cols, rows).T.flatten()
    if stray:
        order[stray] = 9
    assert_starts(call("Gather", RAMP, len(order), 0, b=4 * order.int()), RAMP[order], RAMP)


def test_moves_keep_every_bit():
    """Kernels move integers as floats, and some of those spell NaNs or subnormals."""
    bits = torch.tensor([1, -1, 0x7F800001, -(2**31), 0x7FFFFFFF, 5, -0x7FFFFF, 0], dtype=int32)
    a, offsets = bits.view(float32), 4 * torch.arange(8, dtype=int32)
    assert torch.equal(call("Gather", a, 8, b=offsets, y=RAMP).view(int32)[:8], bits)
    assert torch.equal(call("strided Brcb", a, 1, 1, 8, y=RAMP).view(int32)[:64:8], bits)
    assert torch.equal(call("repeated Select", a, 8, 1, 8, b=-torch.ones(1, dtype=int32), y=RAMP).view(int32)[:8], bits)
    assert torch.equal(call("Sort32", -RAMP, 1, b=bits).view(int32)[1:16:2], bits)


def test_each_repeat_of_a_sort_or_a_merge_keeps_to_itself():
    scores, order = small(float32)[:96].view(3, 32).sort(descending=True, stable=True)
    entries = torch.stack([scores, RAMP[:96].view(3, 32).gather(1, order)], -1)
    assert_starts(call("Sort32", small(float32), 3, b=RAMP), entries, small(float32))
    # The lists start on 8 bytes, and on no block. Each takes a quarter of a sorted run, the last quarter first.
    quarters = torch.stack([RAMP[:96].flip(0), RAMP[:96]], -1).view(3, 4, 8, 2)
    a = torch.cat([torch.zeros(2), quarters.flip(1).flatten()])
    assert_starts(call("repeated MrgSort", a, 3, 2), quarters, a)


@pytest.mark.parametrize("dtype", [float16, float32, int32])
def test_repeats_may_pile_up_on_the_second_source(dtype):
    a, y = small(dtype), small(dtype, 999)
    assert_starts(call("Add onto", a, 5, y=y), y[:64] + lanes_of(a, 64, 5, 8).sum(0).to(dtype), y)


def test_a_repeat_may_read_what_a_later_one_writes():
    assert_starts(call("Add over", RAMP, 64), RAMP[64:192] + RAMP[:128], RAMP)


@pytest.mark.parametrize(
    ("name", "dtype", "right", "wrong", "message"),
    [
        ("Add over", float32, (0,), (8,), "partial overlap"),
        ("Add over", float32, (128,), (132,), "misaligned address: src0"),
        ("Cast over", float16, (128,), (0,), "partial overlap"),
        ("Axpy over", float16, (128,), (0,), "partial overlap"),
        ("Compare over", float32, (8,), (0,), "partial overlap"),
        ("Compares over", float32, (8,), (0,), "partial overlap"),
        ("Brcb over", float32, (64,), (0,), "partial overlap"),
        ("Brcb over", float32, (64,), (68,), "misaligned address: src0"),
        ("Gather over", float32, (8,), (0,), "partial overlap"),
        ("Sort32 over", float32, (64,), (0,), "partial overlap"),
        ("Add onto", float32, (2, 0), (2, 1), "a repeat reads what an earlier repeat wrote"),
        ("Add onto", int16, (1,), (2,), "a repeat reads what an earlier repeat wrote"),
        ("Div onto", float32, (1,), (2,), "a repeat reads what an earlier repeat wrote"),
        ("Gather one", float32, (4, 4), (6, 4), "misaligned address: an offset"),
        ("Gather one", float32, (4, 4), (4, 6), "misaligned address: an offset"),
        ("repeated MrgSort", float32, (1, 2), (1, 1), "misaligned address: a list"),
        ("block sum", float32, (64, 8), (64, 4), "misaligned address: dst .* a multiple of 32"),
        ("strided Brcb", float32, (1, 1, 8), (1, 0, 8), "field out of range: a block stride is 0"),
        ("strided Brcb", float32, (128, 1, 0), (256, 1, 0), "field out of range: the repeat count is 256"),
        ("repeated sum", float32, (64, 1, 65535), (64, 1, 65536), "field out of range: a repeat stride is 65536"),
        ("repeated Cast", float16, (64, 1, 4), (65, 1, 4), "field out of range: the mask is 65"),
        ("repeated Compares", float32, (64, 1, 8), (32, 1, 8), "a comparison covers whole repeats"),
        ("ShiftRight", int32, (8, 32), (8, 33), "field out of range: the shift is 33"),
        ("ShiftRight", int16, (8, 0), (8, -1), "field out of range: the shift is -1"),
        ("Cast float", float16, (8, 0), (8, 1), "illegal cast mode"),
        ("Cast float", torch.int64, (8, 1), (8, 0), "illegal cast mode"),
        ("Cast half", torch.int8, (8, 0), (8, 1), "illegal cast mode"),
    ],
)
def test_each_bug_is_caught_and_its_repair_is_clean(name, dtype, right, wrong, message):
    call(name, torch.ones(1, dtype=dtype), *right)
    with pytest.raises(RuntimeError, match=message):
        call(name, torch.ones(1, dtype=dtype), *wrong)
