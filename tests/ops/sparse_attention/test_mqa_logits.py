import pytest
import torch
from fp8_oracle import as_given, exact, place, random_bytes
from harness import DEVICE, assert_accurate, lay_out, layouts, randn
from hypothesis import example, given, settings
from hypothesis import strategies as st

import mindspeed_ops as ops
from mindspeed_ops import reference

heads = st.sampled_from([(1, 16), (5, 40), (32, 128), (64, 128), (70, 130), (128, 256)])
index_types = st.sampled_from([torch.int32, torch.int64])


def oracle_row(q, keys, scales, weights, start, end, width, shift=0):
    row, start = torch.full([width], -torch.inf, dtype=torch.float64), max(start, 0)
    end = min(end, len(keys), width + shift)
    if start < end:
        scores = (exact(q) @ exact(keys[start:end]).t()).relu()
        row[start - shift : end - shift] = weights.double() @ scores * scales[start:end]
    return row


def assert_logits(got, rows):
    expected = torch.stack(rows)
    unseen = expected == -torch.inf
    assert got.dtype == torch.float32 and torch.equal(got.cpu() == -torch.inf, unseen)
    assert_accurate(got.cpu()[~unseen], expected[~unseen])


@settings(max_examples=20)
@given(
    st.sampled_from([1, 3, 18]),
    st.sampled_from([0, 1, 129, 300]),
    heads,
    st.sampled_from([0, 0, 70, 400]),
    index_types,
    layouts,
)
@example(18, 2400, (5, 40), 0, torch.int32, "contiguous")
@example(18, 2400, (5, 40), 2100, torch.int32, "contiguous")
@example(18, 600, (64, 128), 0, torch.int32, "contiguous")
def test_each_query_sees_its_own_run_of_keys(queries, count, shape, width, index_type, layout):
    q, keys, scales = random_bytes(queries, *shape), random_bytes(count, shape[1]), torch.rand(count) + 0.5
    weights = randn(queries, shape[0])
    starts = torch.randint(-5, count // 2 + 1, [queries])
    ends = torch.randint(count // 3, count + 9, [queries])
    starts[0], ends[0] = 0, count
    ends = ends.minimum(starts.clamp(min=0) + width) if width else ends
    bounds = [lay_out(bound.to(index_type), layout) for bound in (starts, ends)]
    pair = (as_given(place(keys, layout), True), lay_out(scales, layout))
    got = ops.fp8_mqa_logits(as_given(place(q, layout), True), pair, lay_out(weights, layout), *bounds, False, width)
    rows = [
        oracle_row(q[i], keys, scales, weights[i], start, end, width or count, max(start, 0) if width else 0)
        for i, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True))
    ]
    assert_logits(got, rows)
    assert_logits(reference.fp8_mqa_logits(q, (keys, scales), weights, starts, ends, False, width), rows)


def paged(lengths, queries, shape, room):
    """Every byte of the cache that no sequence uses is a NaN, as a value and as part of a scale."""
    batch, dim = len(lengths), shape[1]
    keys, scales = random_bytes(batch, room * 64, dim), torch.rand(batch, room * 64) + 0.5
    unused = torch.arange(room * 64) >= torch.tensor(lengths)[:, None]
    keys[unused], scales[unused] = 0xFF, torch.nan
    table, cache = torch.randperm(batch * room), torch.empty(batch * room, 64 * (dim + 4), dtype=torch.uint8)
    cache[table] = torch.cat([keys.view(-1, 64 * dim), scales.view(-1, 64).view(torch.uint8)], 1)
    table = table.view(batch, room).masked_fill(unused[:, ::64], -1)
    return random_bytes(batch, queries, *shape), cache, randn(batch * queries, shape[0]), table, keys, scales


@settings(max_examples=20)
@given(
    st.lists(st.sampled_from([0, 1, 63, 64, 65, 200, 320]), min_size=1, max_size=3),
    st.sampled_from([1, 2, 3]),
    heads,
    st.sampled_from([0, 100, 333]),
    st.booleans(),
    st.sampled_from(["contiguous", "padded", "strided"]),
)
@example([2300, 700], 2, (5, 40), 4200, False, "padded")
@example([320, 200], 1, (64, 128), 333, False, "contiguous")
def test_paged(lengths, queries, shape, width, each_query, layout):
    width = max(width, *lengths)
    q, cache, weights, table, keys, scales = paged(lengths, queries, shape, max(lengths) // 64 + 1)
    ends = torch.tensor(lengths)[:, None] - torch.arange(queries).flip(0)
    ends = (ends // torch.arange(1, queries + 1)).clamp(min=0) if each_query else ends
    context, blocks = ends if each_query else torch.tensor(lengths), (len(cache), 64, 1, shape[1] + 4)
    given = [place(q), place(cache, layout).view(blocks), *map(lay_out, (weights, context, table.int()))]
    rows = [
        oracle_row(q[b, t], keys[b], scales[b], weights[b * queries + t], 0, int(ends[b, t]), width)
        for b in range(len(lengths))
        for t in range(queries)
    ]
    assert_logits(ops.fp8_paged_mqa_logits(*given, None, width, True), rows)
    assert_logits(reference.fp8_paged_mqa_logits(q, cache.view(blocks), weights, context, table, None, width), rows)


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_a_nan_byte_spoils_what_its_query_or_its_key_sees(byte):
    q, keys, scales, weights = random_bytes(3, 5, 40), random_bytes(128, 40), torch.rand(128) + 0.5, randn(3, 5)
    q[1, 4, 39] = keys[70, 0] = byte
    starts, ends = torch.zeros(3, dtype=torch.int32), torch.tensor([70, 100, 128], dtype=torch.int32)
    expected = torch.stack([oracle_row(q[i], keys, scales, weights[i], 0, int(ends[i]), 128) for i in range(3)])
    nans = expected.isnan()
    assert nans.sum(1).tolist() == [0, 100, 1]
    cache = torch.cat([keys.view(2, -1), scales.view(2, 64).view(torch.uint8)], 1).view(2, 64, 1, 44)
    pages = q[:, None], cache, weights, ends, torch.tensor([[0, 1]] * 3)
    for got in (
        ops.fp8_mqa_logits(place(q), (place(keys), lay_out(scales)), *map(lay_out, (weights, starts, ends))),
        ops.fp8_paged_mqa_logits(*map(place, pages), None, 128),
        reference.fp8_mqa_logits(q, (keys, scales), weights, starts, ends),
        reference.fp8_paged_mqa_logits(*pages, None, 128),
    ):
        assert torch.equal(got.cpu().isnan(), nans)
        assert_logits(got.cpu().masked_fill(nans, 0), list(expected.masked_fill(nans, 0)))


def call_paged(lengths, table, function=ops.fp8_paged_mqa_logits, device=DEVICE):
    cache = torch.full((2, 64, 1, 20), 0xFF, dtype=torch.uint8)
    tensors = [random_bytes(2, 1, 4, 16), cache, randn(2, 4), torch.tensor(lengths), torch.tensor(table)]
    return function(*(tensor.to(device) for tensor in tensors), None, 150, False).cpu()


@pytest.mark.parametrize("module", [ops, reference], ids=["kernel", "reference"])
def test_a_width_that_would_cut_a_row_off_raises_on_the_cpu(module):
    q, kv, weights = random_bytes(2, 4, 16), (random_bytes(90, 16), torch.ones(90)), randn(2, 4)
    starts, ends = torch.tensor([0, 20]), torch.tensor([10, 71])
    if DEVICE != "cpu":
        pytest.skip("only CPU tensors have their contents checked")
    assert module.fp8_mqa_logits(q, kv, weights, starts, ends, True, 51)[1].isfinite().all()
    with pytest.raises(ValueError, match="max_seqlen_k must cover the keys that each query sees"):
        module.fp8_mqa_logits(q, kv, weights, starts, ends, True, 50)
    with pytest.raises(ValueError, match="max_context_len must cover each of context_lens, got 150 for 151"):
        call_paged([3, 151], [[0, 1, 0]] * 2, module.fp8_paged_mqa_logits)


def test_with_every_length_zero_no_page_is_read():
    assert call_paged([0, 0], [[10**9, -5]] * 2).eq(-torch.inf).all()


@pytest.mark.parametrize(
    ("lengths", "table", "message"),
    [
        ([-1, 129], [[0, 1], [0, 1]], "context_lens must be 0 to the 128 keys that block_table has room for, got -1"),
        ([64, 65], [[0, 9], [1, 2]], "block_table must name blocks below 2, got 2"),
    ],
)
def test_bad_contents_raise_on_the_cpu_and_stay_inside_the_cache_on_a_device(lengths, table, message):
    with pytest.raises(ValueError, match=message):
        call_paged(lengths, table, reference.fp8_paged_mqa_logits, "cpu")
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match=message):
            call_paged(lengths, table)
    else:
        assert call_paged(lengths, table).isnan().sum(1).tolist() == [min(max(n, 0), 128) for n in lengths]


def test_bad_arguments():
    with pytest.raises(ValueError, match=r"context_lens must have shape \[2\] or \[2, 1\], got \[2, 2\]"):
        call_paged([[0, 0], [0, 0]], [[0], [0]])
    q, bound = place(random_bytes(1, 129, 8)), lay_out(torch.tensor([0]))
    kv, weights = (q[0], lay_out(torch.ones(129))), lay_out(randn(1, 129))
    with pytest.raises(ValueError, match="max_seqlen_k must be zero or more, got -1"):
        ops.fp8_mqa_logits(q, kv, weights, bound, bound, max_seqlen_k=-1)
    with pytest.raises(RuntimeError, match="the kernels take H from 1 to 128"):
        ops.fp8_mqa_logits(q, kv, weights, bound, bound)
    with pytest.raises(ValueError, match="the kernel takes 1 to 128 heads"):
        torch.ops.mindspeed_ops.fp8_mqa_logits_kernel(q, *kv, weights, bound, bound, 0)
