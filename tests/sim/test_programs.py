"""The kernels of programs.cpp against what Huawei's manual says of their calls."""

import ctypes
import functools

import kernel_library
import pytest
import torch

from mindspeed_ops import sim

BYTES = 8192
RAMP = torch.arange(2048.0)


@functools.cache
def entry():
    function = ctypes.CDLL(f"{kernel_library.folder()}/libprograms.so").mindspeed_sim_program
    function.restype = ctypes.c_char_p
    return function


def launch(name, x, numbers, blocks, memory=None):
    """x is padded with zeros, and y starts as all -1. Returns y."""
    memory = torch.zeros(4, BYTES // x.itemsize, dtype=x.dtype) if memory is None else memory
    memory[0, : len(x)], memory[1], memory[2] = x, -1, 0
    if fault := entry()(name.encode(), blocks, ctypes.c_void_p(memory.data_ptr()), (ctypes.c_int64 * 3)(*numbers)):
        raise RuntimeError(fault.decode())
    return memory[1].clone()


def check(name, x, *numbers, gives, blocks=1, memory=None):
    """In both modes, y starts with `gives`, and is untouched after that."""
    for checked in (False, True):
        with sim.checked(checked):
            y = launch(name, x, numbers, blocks, memory)
        assert y[: gives.numel()].tolist() == gives.flatten().tolist()
        assert (y[gives.numel() :] == -1).all()


def test_a_copy_by_count_drops_what_does_not_fill_a_block():
    check("ByCount", RAMP.half(), 47, gives=RAMP[:32])


def test_gaps_count_blocks():
    expected = -torch.ones(3, 40)
    expected[:, :16] = RAMP[:144].view(3, 48)[:, :16]
    check("WithGaps", RAMP, 3, 4, gives=expected)


@pytest.mark.parametrize("source", [1, 2, 3])
@pytest.mark.parametrize(("left", "right"), [(0, 1), (3, 0), (4, 7)])
def test_padding_fills_up_the_block(left, right, source):
    expected = torch.full((2, 16), -2.0)
    expected[:, left : left + 5] = RAMP[:14].view(2, 7)[:, :5]
    check("Padded", RAMP.half(), left, right, source, gives=expected)


def test_slices():
    x, expected, columns = RAMP[:240].view(6, 40), -torch.ones(12, 40), [*range(3, 11), *range(16, 24)]
    expected.view(-1)[:48] = x[1::2, columns].flatten()
    expected[7::2, columns] = x[1::2, columns]
    check("Slices", RAMP, gives=expected)


def test_an_allocator_hands_out_whole_blocks():
    check("Allocate", RAMP.int(), 8, gives=torch.tensor([64, 101, 3, 7, 2048]))


def test_a_pipe_starts_anew():
    check("Pipes", RAMP, 1, 1, gives=RAMP[:3].repeat_interleave(8))


def test_part_of_a_buffer():
    check("PartOfBuffer", RAMP, 8, 96, gives=RAMP[24:32])


def test_a_list_of_tensors():
    memory, x = torch.zeros(4, 2048), RAMP.clone()
    x.view(torch.int64)[:5] = torch.tensor([24, 0, 0, memory.data_ptr() + 400, memory.data_ptr() + 800])
    check("Listed", x, gives=RAMP[200:208], memory=memory)


@pytest.mark.parametrize(("op", "join"), [(0, torch.sum), (1, torch.amax), (2, torch.amin)])
@pytest.mark.parametrize(
    ("name", "dtype"), [("Float", torch.float32), ("Half", torch.half), ("Bf16", torch.bfloat16), ("Int", torch.int32)]
)
def test_blocks_may_share_the_target_of_an_atomic_copy(name, dtype, op, join):
    x = torch.randint(-9, 10, (5, 16), generator=torch.Generator().manual_seed(0))
    check(f"Atomic{name}", x.flatten().to(dtype), op, gives=join(torch.cat([x, -x.new_ones(1, 16)]), 0), blocks=5)


@pytest.mark.parametrize("blocks", [1, 5, 48])
def test_sync_all(blocks):
    x, expected = RAMP[: 8 * blocks], -torch.ones(3, 512)
    expected[:, : len(x)] = torch.stack([x.roll(-16) + 2, x.roll(-8) + 1, x])
    check("Ring", x, 2, gives=expected, blocks=blocks)


def test_a_block_waits_for_a_later_one():
    check("Relay", RAMP, 1, gives=RAMP[:8] + torch.arange(6, 0, -1)[:, None], blocks=6)


def test_blocks_take_turns():
    y = functools.reduce(lambda y, block: 2 * y + block, [*range(5)] * 2, -1)
    check("Turns", RAMP, 1, gives=torch.full((8,), y), blocks=5)


def test_a_block_that_polls_lets_the_others_run():
    check("Polls", RAMP.int(), 42, gives=torch.tensor([42]), blocks=7)


def test_the_estimate_follows_waits_between_blocks():
    with sim.profile() as profile:
        for blocks in (1, 11, 21):
            launch("Relay", RAMP, [1], blocks)
    alone, eleven, twenty_one = (kernel.estimated_us for kernel in profile.kernels)
    # Each of ten more links costs at least a flag's way to another core.
    assert eleven - alone > 10 * 0.5
    assert twenty_one - eleven == pytest.approx(eleven - alone, rel=0.1)


def test_the_place_of_a_vector_core_in_a_mixed_launch():
    check("Places", RAMP, gives=RAMP[:8] + torch.tensor([0, 1, 10, 11])[:, None], blocks=2)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("rows", [1, 2, 16])
def test_products_of_a_vector_or_of_fractals(rows, relu):
    x = torch.randint(-5, 6, (2048,), generator=torch.Generator().manual_seed(0)).float()
    a, b = x[:1024].view(2, 2, 16, 16), x[1024:].view(2, 32, 16)
    a = a.view(2, 1, 512)[..., :32] if rows == 1 else a.transpose(1, 2).reshape(2, 16, 32)[:, :rows]
    check("Products", x.half(), rows, 0, relu, gives=(a @ b).relu() if relu else a @ b)


@pytest.mark.parametrize(
    ("name", "blocks", "right", "wrong", "message"),
    [
        ("ByCount", 1, (4096,), (4112,), "DataCopy in: buffer overflow"),
        ("WithGaps", 1, (3, 0), (2, 0), "DataCopy out: .* depends on uninitialised memory"),
        ("WithGaps", 1, (3, 0), (3, 65536), "field out of range: .* take 0 to 65535"),
        ("Padded", 1, (1, 0, 1), (1, 0, 0), "depends on uninitialised memory"),
        ("Padded", 1, (1, 0, 1), (0, 0, 1), "depends on uninitialised memory"),
        ("Padded", 1, (16, 0, 1), (17, 0, 1), "field out of range: the padding"),
        ("Slices", 1, (0,), (1,), "field out of range: a slice ends with a whole piece"),
        ("JunkTail", 1, (1,), (0,), "DataCopy out: .* depends on uninitialised memory"),
        ("JunkTail", 1, (3, 2), (3, 3), "GetValue: it reads uninitialised memory"),
        ("Allocate", 1, (196512,), (196513,), "buffer overflow: a LocalTensor brings .* to 196640"),
        ("Pipes", 1, (1, 1), (0, 1), "buffer overflow: InitBuffer"),
        ("Pipes", 1, (1, 1), (1, 0), "a core has one TPipe at a time"),
        ("PartOfBuffer", 1, (8, 96), (9, 96), "buffer overflow: the tensor is longer than its TBuf"),
        ("PartOfBuffer", 1, (8, 32), (8, 16), "misaligned address: bufOffset"),
        ("Asserts", 1, (1,), (0,), "ascendc_assert: i > 0"),
        ("AtomicFloat", 2, (0,), (3,), "race between cores"),
        ("AtomicFloat", 2, (0,), (0, 1), "the atomic copy depends on uninitialised memory"),
        ("AtomicFloat", 2, (0,), (0, 0, 1), "the kernel ends with its atomic"),
        ("Ring", 3, (2,), (0,), "race between cores"),
        ("Ring", 3, (2,), (1,), "race between cores"),
        ("Ring", 3, (2,), (2, 2), "deadlock: no block gives what this one waits for"),
        ("Relay", 3, (1,), (0,), "deadlock: no block gives what this one waits for"),
        ("Relay", 3, (1,), (1, 1), "deadlock: the workspace of IBSet and IBWait must start as zeros"),
        ("Turns", 3, (1,), (0,), "race between cores"),
        ("Polls", 3, (1,), (0,), "ascendc_assert"),
        ("Products", 1, (16, 0), (16, 1), "sim/ has no bias table"),
    ],
)
def test_each_bug_is_caught_and_its_repair_is_clean(name, blocks, right, wrong, message):
    with sim.checked():
        launch(name, RAMP, right, blocks)
        with pytest.raises(RuntimeError, match=message):
            launch(name, RAMP, wrong, blocks)


@pytest.mark.parametrize(
    ("name", "numbers", "blocks", "message"),
    [("Ring", (2, 2), 5, "no block gives"), ("Ring", (2,), 49, "need a core each"), ("Polls", (0,), 5, "assert")],
)
def test_a_wait_that_cannot_end_raises_in_fast_mode_too(name, numbers, blocks, message):
    with sim.checked(False), pytest.raises(RuntimeError, match=message):
        launch(name, RAMP, numbers, blocks)
