import random

import infllm_oracle as oracle
import pytest
import torch
from attention_oracle import offsets_of, on_device, spans
from harness import DEVICE, DTYPES, LAYOUTS, assert_accurate, assert_same, lay_out, randn

import mindspeed_ops as ops
from mindspeed_ops import reference
from mindspeed_ops.api.sgl_kernel import infllm_v2 as sglang

BF16 = torch.bfloat16
both = pytest.mark.parametrize(
    "module", [ops, pytest.param(reference, marks=pytest.mark.builtins)], ids=["kernel", "reference"]
)


@both
@pytest.mark.parametrize(
    ("lengths", "heads", "size", "stride"),
    [
        ([175, 0, 31, 32, 300], (2, 128), 32, 16),
        ([127, 700], (1, 24), 128, 64),
        ([40, 9, 0], (3, 201), 7, 3),
        ([600], (1, 3), 300, 300),
        ([], (2, 8), 32, 16),
    ],
)
def test_compression(module, lengths, heads, size, stride):
    k, offsets = (
        randn(sum(lengths) + 5, *heads, dtype=DTYPES[size % 3]),
        offsets_of(lengths, (torch.int32, torch.int64)[size % 2]),
    )
    k[-5:] = torch.nan
    means, ends = module.compress_k(lay_out(k, LAYOUTS[stride % 5]), lay_out(offsets), size, stride)
    expected = [oracle.compressed(k[span], size, stride) for span in spans(offsets)]
    assert_same([ends], [offsets_of(map(len, expected), offsets.dtype)])
    assert_accurate(
        means, torch.cat([*expected, torch.zeros(len(k) // stride - sum(map(len, expected)), *heads).double()])
    )


def stage1_inputs(queries, fine, coarse, heads=(4, 2), dim=32, dtype=BF16):
    """Each tensor has rows past its last offset."""
    arguments = {}
    for name, lengths, count in (("q", queries, heads[0]), ("k", fine, heads[1]), ("v", coarse, heads[1])):
        arguments[name] = randn(sum(lengths) + 2, count, dim, dtype=dtype)
        arguments[name][-2:] = torch.nan
        arguments[f"cu_seqlens_{name}"] = offsets_of(lengths)
    return arguments | {"max_seqlen_q": max(queries), "max_seqlen_k": max(fine) + 3}


@both
@pytest.mark.parametrize(
    ("queries", "fine", "coarse", "heads", "dim", "causal"),
    [
        pytest.param([175, 0, 260], [9, 4, 15], [1, 1, 3], (32, 2), 128, True, id="MiniCPM's prefill"),
        pytest.param([1, 1, 1], [2300, 0, 70], [570, 0, 16], (16, 1), 64, False, id="decoding"),
        pytest.param([70, 5], [1100, 30], [270, 30], (3, 1), 40, True, id="a chunk, and equal counts"),
        pytest.param([300], [200], [200], (2, 2), 256, True, id="no groups"),
        pytest.param([3], [150], [40], (128, 1), 16, True, id="the largest group"),
    ],
)
def test_stage1(module, queries, fine, coarse, heads, dim, causal):
    arguments = stage1_inputs(queries, fine, coarse, heads, dim, BF16 if causal else torch.float16)
    scores = module.infllmv2_attn_stage1(**on_device(arguments, LAYOUTS[dim % 5]), causal=causal)
    expected = torch.zeros(heads[1], sum(queries) + 2, max(fine) + 3, dtype=torch.float64)
    for places in zip(*(spans(arguments[f"cu_seqlens_{name}"]) for name in "qkv"), strict=True):
        part = oracle.window_scores(*(arguments[name][at] for name, at in zip("qkv", places, strict=True)), causal)
        expected[:, places[0], : part.shape[2]] = part
    assert_accurate(scores, expected)
    assert not scores.cpu()[expected == 0].any()


@pytest.mark.parametrize(("length", "fewer"), [(200, 0), (175, 1)])
def test_no_query_sees_a_window_that_ends_after_it(length, fewer):
    q, k, offsets = (
        lay_out(x) for x in (randn(length, 2, 16, dtype=BF16), randn(length, 1, 16, dtype=BF16), offsets_of([length]))
    )
    means, ends = ops.compress_k(k, offsets)
    scores = ops.infllmv2_attn_stage1(q, means, means, offsets, ends, ends, length, 12, causal=True).cpu()[0]
    is_seen = 16 * (torch.arange(12) + fewer) + 31 <= torch.arange(length)[:, None]
    assert torch.equal(scores > 0, is_seen)
    torch.testing.assert_close(scores.float().sum(1), 2.0 * is_seen.any(1), rtol=1e-2, atol=0)


@both
@pytest.mark.parametrize("seed", range(8))
def test_pooling(module, seed):
    draw = random.Random(seed)
    block_size, stride = [(64, 16), (64, 16), (8, 8), (64, 1), (6, 2)][seed % 5]
    queries, cached = [draw.randint(1, 70), 0, 2], [draw.choice([0, 100]), 7, draw.choice([500, 1100 * block_size])]
    windows = [draw.choice([0, (q + c) // stride, draw.randint(1, 40)]) for q, c in zip(queries, cached, strict=True)]
    windows[2] = cached[2] // stride - draw.randint(0, 9)
    scores, forced = randn(2, sum(queries) + 1, max(windows), dtype=DTYPES[seed % 3]), (draw.randint(0, 3), seed % 3)
    places, blocks = (
        (offsets_of(queries), offsets_of(windows), torch.tensor(cached)),
        -(-(70 + max(cached)) // block_size),
    )
    expected = torch.full((2, sum(queries) + 1, blocks), -torch.inf, dtype=scores.dtype)
    for rows, count, before in zip(spans(places[0]), windows, cached, strict=True):
        scores[:, rows, count:] = torch.nan
        expected[:, rows] = oracle.pooled(scores[:, rows, :count], before, blocks, *forced, block_size, stride)
    given = (lay_out(x, LAYOUTS[seed % 5]) for x in (scores, *places))
    assert_same([module.max_pooling_1d_varlen(*given, 70, max(windows), *forced, block_size, stride)], [expected])
    alone = module.max_pooling_1d(lay_out(scores[:, -3:-1, : windows[2]]), cached[2], *forced, block_size, stride)
    assert_same([alone], [expected[:, -3:-1, : -(-(2 + cached[2]) // block_size)]])


@both
@pytest.mark.parametrize(
    ("blocks", "topk"), [(5, 96), (70, 1), (160, 96), (1024, 64), (2500, 97), (3100, 2048), (0, 4)]
)
def test_selection_with_ties_infinities_and_nan(module, blocks, topk):
    queries, cached = [3, 0, 4, 1], [62, 0, 64 * blocks // 2, 64 * blocks - 1]
    if blocks == 0:
        queries, cached = [0], [0]
    values = torch.tensor([-torch.inf, torch.inf, torch.nan, 0.0, -0.0, *torch.randn(30)])
    scores, offsets = values[torch.randint(35, (2, 9, blocks))].to(DTYPES[topk % 3]), offsets_of(queries)
    expected = [
        oracle.selected(scores[:, rows], before, topk) for rows, before in zip(spans(offsets), cached, strict=True)
    ]
    chosen = module.infllmv2_select_blocks(*map(lay_out, (scores, offsets, torch.tensor(cached))), topk)
    assert_same([chosen], [torch.cat([*expected, torch.full((2, 9 - sum(queries), min(topk, blocks)), -1).int()], 1)])


@pytest.mark.builtins
def test_sglangs_forms():
    arguments = on_device(stage1_inputs([3, 150], [140, 8], [30, 1]))
    scores = ops.infllmv2_attn_stage1(**arguments, causal=True)
    multiplied = {name: 2 * arguments[name] for name in ("cu_seqlens_q", "max_seqlen_q")}
    wide = sglang.infllmv2_attn_stage1(**arguments | multiplied, causal=True)
    assert_same([wide], [torch.nn.functional.pad(scores.cpu(), (0, 256 - 143))])
    places = (arguments["cu_seqlens_q"], arguments["cu_seqlens_k"], lay_out(torch.tensor([2250, 0])))
    pooled = sglang.max_pooling_1d_varlen(wide, *places, 150, 4000, 2, 1, total_q=155)
    assert pooled.shape == (2, 155, 63)
    assert_same([pooled[..., :38]], [ops.max_pooling_1d_varlen(scores, *places, 150, 140, 2, 1)])
    with pytest.raises(ValueError, match="total_q must be -1 or the 155 tokens"):
        sglang.max_pooling_1d_varlen(wide, *places, 150, 4000, 2, 1, total_q=154)
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="cu_seqlens_q must come multiplied by the group of 2"):
            sglang.infllmv2_attn_stage1(**arguments)


def test_masks_as_bits():
    chosen = torch.tensor([[0, 63, 63, -1], [64, 2, 70, 69]])
    bits, blocks = ops.topk_to_uint64(chosen, 70 * 64 - 5, 64)
    assert (bits.tolist(), blocks) == ([[1 - 2**63, 0], [4, 33]], 70)
    mask = ops.uint64_to_bool(bits, blocks)
    assert mask.shape == (2, 70) and mask.nonzero().tolist() == [[0, 0], [0, 63], [1, 2], [1, 64], [1, 69]]
    assert torch.equal(ops.blockmask_to_uint64(mask)[0], bits)
    buffer = torch.ones_like(bits)
    assert ops.topk_to_uint64(chosen, 70 * 64, 64, buffer)[0] is buffer and torch.equal(buffer, bits)
    with pytest.raises(TypeError, match="blockmask must be a tensor of bool, got int64"):
        ops.blockmask_to_uint64(chosen)
    with pytest.raises(ValueError, match="at most the 128 bits of a row, got 129"):
        ops.uint64_to_bool(bits, 129)


@pytest.mark.parametrize(
    "option",
    [{"dropout_p": 0.1}, {"window_size": (4, -1)}, {"softcap": 1.0}, {"return_attn_probs": False}]
    + [{name: torch.ones(4)} for name in ("alibi_slopes", "block_table")],
)
def test_stage1_refuses_what_it_would_ignore(option):
    with pytest.raises(ValueError, match=f"infllmv2_attn_stage1: {next(iter(option))} is not supported"):
        ops.infllmv2_attn_stage1(**on_device(stage1_inputs([2], [3], [1]) | option))


def test_bad_sizes():
    x, offsets = lay_out(randn(2, 5, 8)), lay_out(offsets_of([2]))
    for call, message in [
        (lambda: ops.compress_k(x, offsets, 8, 16), "kernel_size must be at least the kernel_stride of 16, got 8"),
        (lambda: ops.compress_k(x, offsets, 8, 0), "kernel_stride must be above zero"),
        (lambda: ops.max_pooling_1d(x, 0, 1, 1, 64, 24), "block_size must be a multiple of the stride of 24"),
        (lambda: ops.max_pooling_1d(x, -1, 1, 1), "cache_len must be zero or more"),
        (lambda: ops.infllmv2_select_blocks(x, offsets, offsets[:1], 0), "topk must be above zero"),
        (lambda: torch.ops.mindspeed_ops.infllm_select(x, offsets, offsets[:1], 2049, 64), "topk from 0 to 2048"),
        (lambda: torch.ops.mindspeed_ops.infllm_pool(x, None, None, None, 0, 1, 0, 0, 65, 1), "stride from 2 to 65"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@both
def test_bad_contents_raise_on_the_cpu_and_stay_in_bounds_on_a_device(module):
    if DEVICE != "cpu" and module is reference:
        pytest.skip("only the kernels promise that")
    x, good, bad, lengths = map(
        lay_out, (randn(40, 40, 8), *map(torch.tensor, ([0, 3, 9], [0, 2**40, 9], [-5, 2**62])))
    )
    far, far_apart = lay_out(torch.tensor([0, 507])), lay_out(torch.tensor([0, 3, 12]))
    stage1 = on_device(stage1_inputs([2, 3], [30, 4], [7, 1]))
    for call, message in [
        (lambda: module.compress_k(x, bad)[0], "cu_seqlens must not decrease"),
        (lambda: module.infllmv2_attn_stage1(**stage1 | {"cu_seqlens_v": bad}), "cu_seqlens_v must not decrease"),
        (lambda: module.infllmv2_attn_stage1(**stage1 | {"max_seqlen_k": 29}), "max_seqlen_k must cover each sequence"),
        (lambda: module.max_pooling_1d_varlen(x, good, bad, good[:2], 6, 8, 1, 1), "cu_seqlens_k must not decrease"),
        (lambda: module.infllmv2_select_blocks(x, good, lengths, 2), "cache_lens must be zero or more"),
        (lambda: module.infllmv2_select_blocks(x, good, far, 2), "block_score must cover each sequence"),
        (lambda: module.max_pooling_1d_varlen(x, good, far_apart, good[:2], 6, 8, 1, 1), "width of input must cover"),
        (
            lambda: module.max_pooling_1d_varlen(x, good, good, far, 6, 8, 1, 1, max_context_len=512),
            "max_context_len must cover each sequence",
        ),
    ]:
        if DEVICE != "cpu":
            assert call().cpu().any()
            continue
        with pytest.raises(ValueError, match=message):
            call()
