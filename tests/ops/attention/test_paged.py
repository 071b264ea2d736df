import math
import os

import pytest
import torch
from guard_bands import WILD_IDS, assert_bands_intact, guarded
from harness import DEVICE, DTYPES, assert_same, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import kv_block_transfer, paged_kv_gather, reference

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="only CPU tensors have their contents checked")
on_npu = pytest.mark.skipif(DEVICE == "cpu", reason="on CPU tensors, bad contents raise")
cache_types = st.sampled_from([*DTYPES, torch.int32])
index_types = st.sampled_from([torch.int32, torch.int64])
# From less than one 32-byte block to more than the copier's buffers.
block_shapes = st.sampled_from([(1, 1, 1), (3, 1, 5), (4, 2, 8), (16, 1, 128), (5, 3, 333), (16, 9, 257)])


def cache(*shape, dtype=torch.bfloat16):
    return (100 * randn(*shape)).to(dtype)


def ids(*rows, dtype=torch.int64):
    return torch.tensor(rows, dtype=dtype).to(DEVICE)


def gather_oracle(values, tables, lengths):
    """Token by token."""
    size = values.shape[1]
    result = values.new_zeros(len(lengths), tables.shape[1] * size, *values.shape[2:])
    for row, length in enumerate(lengths):
        for token in range(length):
            result[row, token] = values[tables[row, token // size], token % size]
    return result


def transfer_oracle(src, dst, pairs):
    result = dst.clone()
    for source, target in pairs:
        if -1 not in (source, target):
            result[target] = src[source]
    return result


@settings(max_examples=60)
@given(st.data(), block_shapes, cache_types, index_types, index_types, layouts)
def test_gather(data, block, dtype, table_type, length_type, layout):
    blocks, width = data.draw(st.integers(1, 9)), data.draw(st.integers(0, 5))
    lengths = data.draw(st.lists(st.integers(0, width * block[0]), max_size=6))
    keys = cache(blocks, *block, dtype=dtype)
    values = cache(blocks, *block[:2], data.draw(st.sampled_from([block[2], 7])), dtype=data.draw(cache_types))
    tables = torch.randint(blocks, (len(lengths), width), dtype=table_type)
    for row, length in zip(tables, lengths, strict=True):
        row[math.ceil(length / block[0]) :] = data.draw(st.sampled_from([-1, 0, 2**31 - 1]))
    arguments = [keys, values, tables, torch.tensor(lengths, dtype=length_type)]
    expected = [gather_oracle(keys, tables, lengths), gather_oracle(values, tables, lengths)]
    assert_same(paged_kv_gather(*(lay_out(value, layout) for value in arguments)), expected)
    assert_same(reference.paged_kv_gather(*arguments), expected)


def test_unused_slots_full_of_nan_do_not_reach_the_result():
    keys = torch.full((3, 4, 2, 8), float("nan"))
    keys[1, 0] = 5
    k, v = paged_kv_gather(lay_out(keys), lay_out(-keys), ids([1, 2], [0, 2]), ids(1, 0))
    expected = torch.zeros(2, 8, 2, 8)
    expected[0, 0] = 5
    assert_same([k, v], [expected, -expected])


@settings(max_examples=60)
@given(st.data(), block_shapes, cache_types, index_types, layouts)
def test_transfer(data, block, dtype, index_type, layout):
    src, dst = (cache(data.draw(st.integers(0, most)), *block, dtype=dtype) for most in (6, 40))
    targets = data.draw(st.lists(st.integers(-1, len(dst) - 1), unique=True))
    pairs = [(data.draw(st.integers(-1, len(src) - 1)), target) for target in targets]
    mapping = torch.tensor(pairs, dtype=index_type).view(-1, 2)
    expected = transfer_oracle(src, dst, pairs)
    ours = [lay_out(value, layout) for value in (src, dst, mapping)]
    assert kv_block_transfer(*ours) is None
    reference.kv_block_transfer(src, dst, mapping)
    assert_same([*ours, dst], [src, expected, mapping, expected])


@pytest.mark.parametrize("block", [(), (24,), (2, 1000)])
def test_many_small_blocks(block):
    src, dst = cache(900, *block), cache(900, *block)
    mapping = torch.stack([torch.randperm(900), torch.cat([torch.arange(300), 300 + torch.randperm(600)])], dim=1)
    ours = lay_out(dst)
    kv_block_transfer(lay_out(src), ours, lay_out(mapping))
    assert_same([ours], [transfer_oracle(src, dst, mapping.tolist())])


@on_cpu
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float8_e4m3fn, torch.int64, torch.complex64])
def test_any_type_keeps_its_bits(dtype):
    raw = torch.randint(2 if dtype == torch.bool else 256, (4, 2, 3, 40), dtype=torch.uint8)
    k, _ = paged_kv_gather(raw.view(dtype), raw.view(dtype), ids([3, 1]), ids(3))
    dst = torch.zeros_like(raw)
    kv_block_transfer(raw.view(dtype), dst.view(dtype), ids([2, 0], [0, 3]))
    assert k.dtype == dtype
    assert_same([k.view(torch.uint8)], [gather_oracle(raw, ids([3, 1]), [3])])
    assert_same([dst], [transfer_oracle(raw, torch.zeros_like(raw), [(2, 0), (0, 3)])])


@pytest.mark.parametrize("shift", [0, 1])
def test_within_one_cache_every_read_comes_before_every_write(shift):
    values = cache(7, 16, 4, 200)
    pairs = [(0, 1), (1, 0), (2, 3), (3, 4), (5, 5), (-1, 2)]
    ours = lay_out(values)
    kv_block_transfer(ours, ours[shift:], ids(*pairs))
    assert_same([ours[:shift], ours[shift:]], [values[:shift], transfer_oracle(values, values[shift:], pairs)])


def test_keys_and_values_that_interleave_in_one_cache():
    values = cache(5, 2, 4, 2, 24)
    ours, tables = lay_out(values), torch.tensor([[4, 1]])
    gathered = paged_kv_gather(ours[:, 0], ours[:, 1], lay_out(tables), ids(7))
    assert_same(gathered, [gather_oracle(values[:, part], tables, [7]) for part in (0, 1)])
    kv_block_transfer(ours[:, 0], ours[:, 1], ids([0, 3], [4, 4]))
    assert_same([ours[:, 0], ours[:, 1]], [values[:, 0], transfer_oracle(values[:, 0], values[:, 1], [(0, 3), (4, 4)])])


@on_cpu
def test_a_cache_with_gaps_between_its_blocks_is_not_copied():
    first, second = cache(2, 5, 2, 4, 2, 24)
    with torch.autograd.profiler.profile() as profile:
        kv_block_transfer(first[:, 0], second[:, 1], ids([0, 3]))
        paged_kv_gather(first[:, 0], first[:, 1], ids([4, 1]), ids(7))
    names = {event.name for event in profile.function_events}
    assert "mindspeed_ops::kv_block_transfer_kernel" in names and "aten::copy_" not in names


@on_cpu
@pytest.mark.parametrize("gather", [paged_kv_gather, reference.paged_kv_gather])
@pytest.mark.parametrize(
    ("table", "length", "message"),
    [
        ([0, 1], 9, "context_lens must lie between 0 and the 8 tokens .* got 9"),
        ([0, 1], -1, "context_lens must lie between 0 and the 8 tokens .* got -1"),
        ([0, 3], 5, "within a length, block_tables must name one of the 3 blocks, got 3"),
        ([-1, 0], 1, "within a length, block_tables must name one of the 3 blocks, got -1"),
    ],
)
def test_bad_tables_raise(gather, table, length, message):
    with pytest.raises(ValueError, match=f"paged_kv_gather: {message}"):
        gather(cache(3, 4, 1, 8), cache(3, 4, 1, 8), ids(table), ids(length))


@on_cpu
@pytest.mark.parametrize("transfer", [kv_block_transfer, reference.kv_block_transfer])
@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ([3, 1], r"must pair one of the 3 blocks of src with one of the 4 of dst, or hold -1, got \[3, 1\]"),
        ([0, 4], r"must pair .* got \[0, 4\]"),
        ([-2, 1], r"must pair .* got \[-2, 1\]"),
        ([1, 2], "must write each block of dst at most once, got 2"),
    ],
)
def test_a_bad_mapping_raises_before_anything_is_written(transfer, pair, message):
    dst = torch.zeros(4, 8)
    with pytest.raises(ValueError, match=f"kv_block_transfer: mapping {message}"):
        transfer(torch.ones(3, 8), dst, ids([0, 2], pair))
    assert not dst.any()


@on_npu
@pytest.mark.parametrize("wild", [3, 4, *WILD_IDS])
def test_wild_tables_read_nothing_outside_the_caches(wild):
    values = cache(3, 4, 2, 40)
    ours, _ = guarded(values)
    k, v = paged_kv_gather(ours, ours, ids([wild, 2], [1, 0], [-1, 1]), ids(8, wild, 99))
    with_zeros = torch.cat([values, torch.zeros_like(values[:1])])
    expected = gather_oracle(with_zeros, torch.tensor([[3, 2], [1, 0], [3, 1]]), [8, min(max(wild, 0), 8), 8])
    assert_same([k, v], [expected, expected])


@on_npu
@pytest.mark.parametrize("wild", [3, 4, *WILD_IDS])
@pytest.mark.parametrize("one_cache", [False, True])
def test_a_wild_mapping_touches_nothing_outside_the_caches(wild, one_cache):
    src, dst = cache(3, 300), cache(3, 300)
    ours, whole = guarded(dst)
    kv_block_transfer(ours if one_cache else guarded(src)[0], ours, ids([wild, 0], [1, wild], [0, 2], [wild, wild]))
    assert_same([ours], [transfer_oracle(dst if one_cache else src, dst, [(0, 2)])])
    assert_bands_intact(whole)


@on_npu
@pytest.mark.skipif("MINDSPEED_OPS_CHECK" in os.environ, reason="checked mode rightly reports the two writes")
def test_two_pairs_with_one_destination_change_only_that_block():
    ours, whole = guarded(torch.zeros(3, 300))
    kv_block_transfer(lay_out(torch.tensor([[1.0], [2.0]]).repeat(1, 300)), ours, ids([0, 1], [1, 1]))
    result = ours.cpu()
    assert set(result[1].tolist()) <= {1, 2} and not result[::2].any()
    assert_bands_intact(whole)


def test_neither_has_a_gradient():
    tracked = lay_out(cache(3, 4, 1, 8)).requires_grad_()
    k, _ = paged_kv_gather(tracked, tracked, ids([0]), ids(2))
    with pytest.raises(RuntimeError, match="derivative for mindspeed_ops::paged_kv_gather is not implemented"):
        k.backward(k.detach())
    with pytest.raises(RuntimeError, match="kv_block_transfer has no gradient, and src requires one"):
        kv_block_transfer(tracked, lay_out(cache(3, 4, 1, 8)), ids([0, 1]))


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_autograd_notices_that_a_saved_cache_has_changed(layout):
    dst = lay_out(cache(3, 8), layout)
    version = dst._version
    kv_block_transfer(lay_out(cache(3, 8)), dst, ids([0, 1]))
    assert dst._version > version


@pytest.mark.parametrize("gather", [paged_kv_gather, torch.ops.mindspeed_ops.paged_kv_gather_kernel])
@pytest.mark.parametrize(
    ("name", "shape"),
    [("key_cache", (3, 4, 8)), ("value_cache", (2, 4, 1, 8)), ("block_tables", (2,)), ("context_lens", (3,))],
)
def test_gather_refuses_bad_shapes(gather, name, shape):
    shapes = {"key_cache": (3, 4, 1, 8), "value_cache": (3, 4, 1, 8), "block_tables": (2, 1), "context_lens": (2,)}
    with pytest.raises(ValueError, match=f"paged_kv_gather: {name} must have .* got"):
        gather(**{key: lay_out(torch.zeros(size).int()) for key, size in (shapes | {name: shape}).items()})


@pytest.mark.parametrize("transfer", [kv_block_transfer, torch.ops.mindspeed_ops.kv_block_transfer_kernel])
def test_transfer_refuses_bad_arguments(transfer):
    src = lay_out(cache(3, 8))
    for dst, mapping, error, message in [
        (lay_out(cache(3, 9)), ids([0, 1]), ValueError, "dst must have .*shape"),
        (src.float(), ids([0, 1]), TypeError, "dst must be"),
        (src, ids([0, 1, 2]), ValueError, "mapping must have shape"),
        (src[:1].expand(3, 8), ids([0, 1]), ValueError, "dst changes in place, and its elements must not share"),
    ]:
        with pytest.raises(error, match=f"kv_block_transfer: .*{message}"):
            transfer(src, dst, mapping)


@pytest.mark.slow
def test_blocks_past_4_gib():
    huge = torch.empty(2**12 + 2, 16, 32, 1024, dtype=torch.bfloat16, device=DEVICE)
    block = cache(1, 16, 32, 1024)
    kv_block_transfer(lay_out(block), huge, ids([0, len(huge) - 1]))
    assert_same([huge[-1:], *paged_kv_gather(huge, huge, ids([len(huge) - 1]), ids(16))], 3 * [block])
