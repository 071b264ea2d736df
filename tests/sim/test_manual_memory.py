"""What the manual says of copies, of the scalar unit's cache, and of the cube's layouts and products."""

import math

import pytest
import torch
from test_programs import RAMP, check, launch

from mindspeed_ops import sim


def fractals():
    """Sixteen of small whole numbers. With the last, an identity, a kernel shows what lies in L0A."""
    x = torch.randint(-5, 6, (16, 16, 16), generator=torch.Generator().manual_seed(0)).half()
    x[-1] = torch.eye(16)
    return x


@pytest.mark.parametrize(("length", "global_gap", "local_gap"), [(45, 1, 1), (64, 5, 0), (7, 0, 2)])
def test_a_gap_counts_bytes_in_global_memory_and_blocks_in_the_buffer(length, global_gap, local_gap):
    x = torch.arange(-128, 128, dtype=torch.int8)
    second = x[length + global_gap :][:length]
    expected = torch.cat([x[:length], -x.new_ones(3), second, second])
    check("Bursts", x, length, global_gap, local_gap, gives=expected)


@pytest.mark.parametrize(("length", "bursts"), [(0, 1), (4, 0)])
def test_an_empty_copy_moves_nothing(length, bursts):
    check("Lengths", RAMP, length, length, bursts, gives=RAMP[:0])


@pytest.mark.parametrize(("strip_stride", "row_stride", "rows"), [(16, 1, 5), (11, 2, 4), (1, 2, 9), (16, 1, 0)])
def test_rows_become_strips_whose_last_block_is_filled_with_zeros(strip_stride, row_stride, rows):
    x = fractals().flatten()
    expected = x[:1024].clone().view(64, 16)
    for matrix in range(2):
        for row in range(rows):
            values = torch.cat([x[1024 + 200 * matrix + 30 * row :][:21], x.new_zeros(11)])
            start = 32 * matrix + row * row_stride
            expected[[start, start + strip_stride]] = values.view(2, 16)
    check("ToFractals", x, strip_stride, row_stride, rows, gives=expected)


@pytest.mark.parametrize(("products", "by_vector_core"), [(1, False), (0, True), (1, True), (9, True)])
@pytest.mark.parametrize("rows", [32, 27])
def test_a_copy_to_l1_takes_what_its_source_held_then(rows, products, by_vector_core):
    x = fractals()
    expected = x[:4].clone().view(2, 32, 16)
    expected[:, :rows] = -1
    check("CopyThenChange", x.flatten(), rows, products, by_vector_core, gives=expected)


@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize(("stride", "gap"), [(1, 0), (0, 1), (3, 2)])
def test_a_load_has_a_stride_in_l1_and_a_gap_in_l0(stride, gap, transposes):
    x = fractals()
    expected, loaded = x[:4].clone(), x[[4, 4 + stride]]
    expected[[0, 1 + gap]] = loaded.mT if transposes else loaded
    check("Loads", x.flatten(), stride, gap, transposes, gives=expected)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(("m", "k"), [(27, 37), (32, 48), (2, 33)])
def test_a_product_ignores_what_fills_up_its_fractals(m, k, adds):
    x = fractals()
    a, b = x[:6].view(32, 48).clone(), x[6:12].view(48, 32).clone()
    expected = a[:m, :k].float() @ b[:k].float() * (1 + adds)
    a[m:], a[:, k:], b[k:] = math.nan, math.nan, math.nan
    # Fractals go by rows in both. Inside one, a goes by rows and b by columns.
    x[:6] = a.view(2, 16, 3, 16).transpose(1, 2).flatten(0, 1)
    x[6:12] = b.view(3, 16, 2, 16).permute(0, 2, 3, 1).flatten(0, 1)
    check("Ragged", x.flatten(), m, k, k * adds, gives=expected)


@pytest.mark.parametrize("rows", [0, 11, 16])
def test_results_leave_as_rows_or_as_strips(rows):
    x = fractals()
    product = (x[0].float() @ x[1:3].view(32, 16).float().T)[:rows].half()
    spaced, strips = -torch.ones(rows, 45), x[:4].clone().view(64, 16)
    spaced[:, :32] = product
    check("Results", x.flatten(), rows, 45, 0, gives=spaced)
    strips[:rows], strips[24 : 24 + rows] = product.split(16, 1)
    check("Results", x.flatten(), rows, 24, 1, gives=strips)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([math.inf, 1], [-2, 1], -math.inf),
        ([math.inf, 1], [0, 1], math.nan),
        ([math.inf, math.inf], [1, -1], math.nan),
        ([0, 1], [math.nan, 1], math.nan),
        # The sum is a float. It becomes a half only on its way out, to the nearest and ties to even.
        ([60000, 60000], [4, -3.5], 30000),
        ([60000, 60000], [1, 1], math.inf),
        ([2048, 1], [1, 1], 2048),
        ([2048, 3], [1, 1], 2052),
    ],
)
def test_a_product_at_the_ends(a, b, expected):
    x = torch.zeros(512, dtype=torch.half)
    x[:2], x[256:258] = torch.tensor(a), torch.tensor(b)
    with sim.checked():
        assert str(launch("Results", x, (1, 32, 0), 1)[0].item()) == str(float(expected))


@pytest.mark.parametrize(
    ("name", "right", "wrong", "message"),
    [
        ("Lengths", (8, 4, 1), (6, 4, 1), "the block length is a multiple of the element size"),
        ("Lengths", (8, 4, 1), (8, 6, 1), "the block length is a multiple of the element size"),
        ("Lengths", (0, 0, 4095), (0, 0, 4096), "field out of range: the block count is 4096"),
        ("Lengths", (2**21 - 4, 0, 0), (2**21, 0, 0), "field out of range: the block length is 2097152"),
        ("ManyBuffers", (64,), (65,), "at most 64 buffers"),
        # A line has 16 floats.
        ("Cached", (16, 3), (15, 3), "GetValue: stale cache: this core read the line before DataCopy out"),
        ("Cached", (0, 8), (0, 7), "GetValue: stale cache"),
        ("Cached", (16, 3, 1), (15, 3, 1), "GetValue: stale cache"),
        ("ToFractals", (4, 1, 4), (4, 1, 5), "undefined order: two blocks go to the same place"),
        ("ToFractals", (5, 2, 4), (6, 2, 4), "undefined order: two blocks go to the same place"),
        ("ToFractals", (1, 1, 1), (0, 1, 1), "field out of range: dstNzC0Stride is 0"),
        ("ToFractals", (16, 1, 2), (16, 0, 2), "field out of range: dstNzNStride is 0"),
        ("Loads", (1, 0), (65536, 0), "field out of range: srcStride is 65536"),
        ("Loads", (1, 0), (1, 65536), "field out of range: dstGap is 65536"),
        ("Ragged", (16, 16), (16, 4096), "field out of range: m, n or k is 4096"),
        ("Results", (1, 1, 0), (1, 0, 0), "field out of range: dstStride is 0"),
        ("Results", (2, 32, 0), (2, 31, 0), "Fixpipe: .* the same bytes of y"),
        ("Results", (16, 16, 1), (16, 15, 1), "field out of range: dstStride is 15"),
    ],
)
def test_each_bug_is_caught_and_its_repair_is_clean(name, right, wrong, message):
    with sim.checked():
        launch(name, RAMP, right, 1)
        with pytest.raises(RuntimeError, match=message):
            launch(name, RAMP, wrong, 1)
