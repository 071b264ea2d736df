"""Each vector instruction against what Huawei's manual says of it, special values included."""

import math
import operator
import re
from pathlib import Path

import pytest
import torch

from mindspeed_ops import sim

SOURCE = (Path(__file__).parent / "op_kernel/vector.cpp").read_text()
CASES = [(int(key), comment) for key, comment in re.findall(r"KEY_IS\((\d+)\).*// (.*)", SOURCE)]
KEYS = {comment: key for key, comment in CASES}
SPECIAL = torch.tensor(
    [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-30, 7.25, 3e38, -3e38, math.inf, -math.inf, math.nan]
)
# Every pair of the special values.
A, B = SPECIAL.repeat_interleave(16), SPECIAL.repeat(16)
RAMP = torch.arange(256.0) * (-1) ** torch.arange(256)
# In the order of CMPMODE. On the chip, NaN is not unequal to anything.
COMPARISONS = [operator.lt, operator.gt, operator.eq, operator.le, operator.ge, lambda a, b: (a < b) | (a > b)]


@pytest.fixture
def run(aclnn):
    def call(case, variant=0, a=A, b=B):
        y = torch.empty(256)
        with sim.checked():
            aclnn("MindspeedVector", a, b, KEYS.get(case, case), variant, y)
        return y

    return call


def assert_equal(actual, expected):
    """With the sign of zero, and any NaN for a NaN."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit()[expected == 0], expected.signbit()[expected == 0])


def larger(a, b):
    return torch.where(a == b, torch.where(a.signbit(), b, a), torch.maximum(a, b))


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("Max", larger(A, B)),
        ("Min", -larger(-A, -B)),
        ("Abs", A.abs()),
        ("Axpy", B + A * 0.5),
        ("spread", A[:32].view(4, 8).repeat(1, 8).flatten()),
    ],
)
def test_exact_arithmetic(run, case, expected):
    assert_equal(run(case), expected)


def test_bounds_by_each_special_scalar(run):
    for index, scalar in enumerate(SPECIAL):
        assert_equal(run("Maxs", index), larger(A, scalar))
        assert_equal(run("Mins", index), -larger(-A, -scalar))


def test_exp_over_its_whole_range(run):
    for x in [B, *torch.linspace(-110, 95, 256 * 40).view(40, 256), torch.linspace(-110, 95, 256)[torch.randperm(256)]]:
        y = run("Exp", 256, x)
        torch.testing.assert_close(y, x.double().exp().float(), rtol=3e-7, atol=2e-45, equal_nan=True)
        # The last lanes take another path.
        assert_equal(run("Exp", 61, x)[:61], y[:61])


def test_ln(run):
    torch.testing.assert_close(run("Ln"), A.double().log().float(), rtol=3e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize(("mode", "holds"), list(enumerate(COMPARISONS)))
def test_compare_and_select(run, mode, holds):
    assert_equal(run("Compare", mode), torch.cat([torch.where(holds(A, B), A, 77)[:250], B[250:]]))
    assert_equal(run("Compares", mode), torch.where(holds(A, 0), A, B))


@pytest.mark.parametrize(
    ("mode", "whole"),
    list(enumerate([torch.round, torch.floor, torch.ceil, lambda x: (x + x.sign() / 2).trunc(), torch.trunc], 1)),
)
def test_a_cast_to_int32_rounds_and_saturates(run, mode, whole):
    expected = whole(A.double()).nan_to_num(0).clamp(-(2**31), 2**31 - 1).int()
    assert torch.equal(run("to int32", mode).view(torch.int32), expected)


def test_a_cast_from_int32_rounds_to_even(run):
    integers = (torch.arange(256) + 2**24 - 100).int() * RAMP.sign().int()
    assert_equal(run("from int32", a=integers.view(torch.float32)), integers.float())


@pytest.mark.parametrize("mask", [1, 13, 64])
@pytest.mark.parametrize("a", [A, B, -RAMP.abs()])
def test_whole_reduce_max(run, mask, a):
    expected = B.clone()
    expected[1:8:2] = a.view(4, 64)[:, :mask].amax(1)
    torch.testing.assert_close(run("WholeReduceMax", mask, a), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block_stride", [0, 1, 3])
@pytest.mark.parametrize(
    ("case", "maths"),
    [
        ("Abs", lambda a, y: a.abs()),
        ("Axpy", lambda a, y: y + a / 2),
        ("integer Adds", lambda a, y: (a.view(torch.int32) + 1).view(torch.float32)),
        ("Duplicate", lambda a, y: 3.0),
        ("Cast", lambda a, y: a),
        ("Select", lambda a, y: torch.where(a > 0, a, 77)),
    ],
)
def test_strides_and_masks(run, case, maths, block_stride):
    repeat, lane = torch.arange(2)[:, None], torch.arange(43)
    source, target = (
        (3 * repeat + lane // 8 * block_stride) * 8 + lane % 8,
        (16 * repeat + lane // 8 * 2) * 8 + lane % 8,
    )
    expected = RAMP.flip(0)
    expected[target] = maths(RAMP[source], expected[target])
    assert_equal(run(f"strided {case}", block_stride, RAMP, RAMP.flip(0)), expected)


def entries(scores, indices, length):
    """(score, index) pairs, sorted in runs of `length`."""
    scores, order = scores.view(-1, length).sort(descending=True, stable=True)
    return torch.stack([scores, indices.view(-1, length).gather(1, order)], -1).flatten()


def test_sort32_is_descending_and_stable(run):
    scores, indices = SPECIAL[torch.randint(15, (256,))], torch.arange(256.0)
    assert_equal(run("Sort32", 0, scores, indices), entries(scores[:128], indices[:128], 32))


@pytest.mark.parametrize("length", [1, 2, 3, 12, 32])
def test_a_merge_prefers_the_earlier_list(run, length):
    used = 32 // length * length * 4
    lists = entries(SPECIAL[torch.randint(15, (used,))], torch.arange(float(used)), length)
    merged = run("MrgSort", length, torch.cat([lists, B[2 * used :]]))
    assert_equal(merged, torch.cat([entries(*lists.view(-1, 2).T.contiguous(), 4 * length), B[2 * used :]]))


@pytest.mark.parametrize(("key", "message"), [case for case in CASES if ": " in case[1]])
def test_each_bug_is_caught_and_its_repair_is_clean(run, key, message):
    ones = torch.ones(256)
    run(key, 0, ones, ones)
    with pytest.raises(RuntimeError, match=rf"^MindspeedVector, core 0, \S+: {message}"):
        run(key, 1, ones, ones)
