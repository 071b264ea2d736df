import random

import attention_oracle as oracle
import pytest
import torch
from attention_oracle import assert_lse, assert_near, check, offsets_of, on_device, packed_inputs
from harness import DEVICE, LAYOUTS, assert_same, lay_out, randn

import mindspeed_ops as ops
from mindspeed_ops import infllmv2_attention, infllmv2_attn_varlen_func, infllmv2_attn_with_kvcache, reference

BF16 = torch.bfloat16
CONFIG = {"kernel_size": 32, "kernel_stride": 16, "block_size": 64, "init_blocks": 1, "use_nope": False}
CONFIG |= {"window_size": 64, "topk": 4, "dense_len": 0}


def with_choice(arguments, width, dtype=torch.int32):
    """In no order, with repeats, and with numbers that name no block."""
    shape, blocks = (arguments["k"].shape[1], len(arguments["q"]), width), arguments["max_seqlen_k"] // 64 + 1
    return arguments | {"topk_idx": torch.randint(-1, blocks + 1, shape, dtype=dtype)}


def random_case(seed, most):
    draw = random.Random(seed)
    count, key_heads = draw.randint(1, 3), draw.randint(1, 2)
    queries = [draw.choice([0, 1, draw.randint(2, most), draw.randint(2, most)]) for _ in range(count)]
    keys = [draw.choice([0, *(draw.randint(1, 30 * most) for _ in range(4))]) for _ in range(count)]
    heads = (key_heads * draw.choice([1, 3, 16, 24]), key_heads)
    dims, dtype = [draw.choice([8, 33, 128, 256]) for _ in "kv"], draw.choice([BF16, torch.float16])
    arguments = packed_inputs(queries, keys, heads, dims, dtype, spare=draw.choice([0, 3])) | {
        "causal": draw.random() < 0.6,
        "window_size": (draw.choice([-1, -1, 200]), draw.choice([-1, 3])),
        "softcap": draw.choice([0.0, 0.0, 2.0]),
    }
    return with_choice(arguments, draw.choice([2, 7, 8, 70]), draw.choice([torch.int32, torch.int64])), draw.choice(
        LAYOUTS
    )


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 50))])
def test_random_choices(seed):
    check(infllmv2_attn_varlen_func, oracle.packed, *random_case(seed, 20 if seed < 12 else 130))


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "dim", "width"),
    [
        pytest.param([70], [200], (32, 2), 128, 3, id="MiniCPM"),
        pytest.param([2], [7000], (16, 1), 16, 300, id="split keys"),
        pytest.param([30], [2500], (2, 1), 16, 2048, id="the longest lists"),
        pytest.param([2, 1], [150, 70], (300, 1), 16, 4, id="a group larger than a tile"),
        pytest.param([5], [100], (2, 1), 16, 0, id="empty lists"),
    ],
)
def test_tiles_steps_and_splits(queries, keys, heads, dim, width):
    arguments = with_choice(packed_inputs(queries, keys, heads, (dim, dim)), width)
    check(infllmv2_attn_varlen_func, oracle.packed, arguments | {"causal": True})


@pytest.mark.builtins
def test_the_reference_matches_the_oracle():
    for seed in range(4):
        check(reference.infllmv2_attn_varlen_func, oracle.packed, random_case(seed, 20)[0])


def test_with_every_block_it_is_dense_attention():
    """In float16 both backwards round at the same places."""

    def run(function, **choice):
        torch.manual_seed(0)
        arguments = packed_inputs([70, 9], [70, 250], dtype=torch.float16)
        return check(function, oracle.packed, arguments | {"causal": True} | choice)

    dense = run(ops.flash_attn_varlen_func)
    assert_same(run(infllmv2_attn_varlen_func), dense)
    for got, expected in zip(
        run(infllmv2_attn_varlen_func, topk_idx=torch.arange(4).expand(2, 79, 4)), dense, strict=True
    ):
        assert_near(got, expected.double(), 1e-3 / 8)


def test_the_bits_depend_on_neither_the_cores_nor_the_order_although_all_choose_one_block():
    def run(cores, others):
        torch.manual_seed(0)
        ops.set_num_cores(cores)
        arguments = with_choice(packed_inputs([150], [300], (8, 1), (16, 16)), 1)
        chosen = torch.cat([torch.tensor(others).expand(1, 150, -1), arguments["topk_idx"]], 2)
        return check(infllmv2_attn_varlen_func, oracle.packed, arguments | {"topk_idx": chosen})

    try:
        assert_same(run(1, [0, 3]), run(5, [3, 2**32 + 1, 0, -(2**63), 3]))
    finally:
        ops.set_num_cores(None)


def test_a_block_that_is_not_chosen_is_never_read():
    arguments = packed_inputs([3], [256]) | {"topk_idx": torch.tensor([3, 1]).expand(2, 3, 2)}
    clean = infllmv2_attn_varlen_func(**on_device(arguments))
    for name in "kv":
        arguments[name].view(2, 2, -1)[:, 0] = torch.nan
    given = on_device(arguments)
    out = infllmv2_attn_varlen_func(**given | {"k": given["k"].requires_grad_()})
    (dk,) = torch.autograd.grad(out, given["k"], clean)
    assert_same([out.detach()], [clean])
    assert dk.cpu().view(4, -1).abs().sum(1).sign().tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    "function",
    [infllmv2_attn_with_kvcache, pytest.param(reference.infllmv2_attn_with_kvcache, marks=pytest.mark.builtins)],
    ids=["kernel", "reference"],
)
@pytest.mark.parametrize("page", [None, 16, 80])
def test_decoding(function, page):
    lengths, queries, room = [1500, 0, 126], 3, 1600
    q, k, v = (randn(3, tokens, heads, 32, dtype=BF16) for tokens, heads in [(queries, 12), (room, 3), (room, 3)])
    chosen, at = torch.randint(-1, 25, (3, 3, queries, 30)), torch.tensor(lengths)[:, None] + torch.arange(queries)
    new, is_unused = (x[torch.arange(3)[:, None], at] for x in (k, v)), torch.arange(room) >= at[:, :1]
    caches = [x.masked_fill(is_unused[..., None, None], torch.nan) for x in (k, v)]
    places = {"cache_seqlens": torch.tensor(lengths), "topk_idx": chosen}
    if page:
        order = torch.randperm(3 * room // page)
        caches, places["block_table"] = [x.view(-1, page, 3, 32)[order] for x in caches], order.argsort().view(3, -1)
    given = list(map(lay_out, (q, *caches, *new)))
    out, lse = function(*given, **on_device(places), causal=True, return_softmax_lse=True)
    for row, keys in enumerate(length + queries for length in lengths):
        allowed = oracle.blocks_allowed(chosen[row], keys)
        wanted, wanted_lse = oracle.one_sequence(q[row], k[row, :keys], v[row, :keys], causal=True, allowed=allowed)
        assert_near(out[row], wanted)
        assert_lse(lse.cpu()[row], wanted_lse)
    if page:
        offsets = (lay_out(offsets_of(x)) for x in ([queries] * 3, [length + queries for length in lengths]))
        packed = on_device({"block_table": places["block_table"], "topk_idx": chosen.transpose(0, 1).flatten(1, 2)})
        again = infllmv2_attn_varlen_func(given[0].flatten(0, 1), *given[1:3], *offsets, 3, 1503, causal=True, **packed)
        assert_near(again, out.cpu().double().flatten(0, 1))


def stage_by_stage(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
    """As MiniCPM's code goes about it."""
    (k1, offsets1), (k2, offsets2) = ops.compress_k(k, cu_seqlens_k), ops.compress_k(k, cu_seqlens_k, 128, 64)
    sizes, cached = (max_seqlen_q, max_seqlen_k // 16), lay_out((cu_seqlens_k.cpu() - cu_seqlens_q.cpu()).diff())
    scores = ops.infllmv2_attn_stage1(q, k1, k2, cu_seqlens_q, offsets1, offsets2, *sizes, causal=max_seqlen_q != 1)
    pooled = ops.max_pooling_1d_varlen(scores, cu_seqlens_q, offsets1, cached, *sizes, 1, 1)
    return ops.infllmv2_select_blocks(pooled, cu_seqlens_q, cached, 5).cpu()


@pytest.mark.parametrize(
    ("queries", "keys", "heads"),
    [
        pytest.param([1, 1, 1], [900, 5, 2000], (32, 2), id="decoding"),
        pytest.param([104, 0, 100], [1000, 10, 100], (6, 2), id="a chunk"),
        pytest.param([1100, 500], [1100, 500], (1, 1), id="more tokens than go at once"),
    ],
)
def test_the_layer_is_its_stages(queries, keys, heads):
    arguments = packed_inputs(queries, keys, heads, (16, 16), spare=2)
    chosen, given = stage_by_stage(**on_device(arguments)), on_device(arguments)
    out = infllmv2_attention(**given, **CONFIG)
    assert_near(out, oracle.packed(**arguments, causal=True, topk_idx=chosen)[0])


def test_the_layer_has_stage_2s_gradients_and_is_dense_when_short():
    arguments = packed_inputs([9], [700])
    chosen, given = lay_out(stage_by_stage(**on_device(arguments))), on_device(arguments)
    leaves = [given[name].requires_grad_() for name in "qkv"]
    for dense_len, choice in [(700, chosen), (701, None)]:
        outs = (
            infllmv2_attention(**given, **CONFIG | {"dense_len": dense_len}),
            infllmv2_attn_varlen_func(**given, causal=True, topk_idx=choice),
        )
        assert_same(*([out.detach(), *torch.autograd.grad(out, leaves, out.detach())] for out in outs))


each_layer = pytest.mark.parametrize(
    "function",
    [infllmv2_attention, pytest.param(reference.infllmv2_attention, marks=pytest.mark.builtins)],
    ids=["kernel", "reference"],
)


def layer_with_gradients(function, arguments, upstream, **config):
    given = on_device(arguments)
    leaves = [given[name].requires_grad_() for name in "qkv"]
    out = function(**given, **CONFIG | config)
    return [x.detach().cpu() for x in (out, *torch.autograd.grad(out, leaves, lay_out(upstream)))]


@each_layer
@pytest.mark.parametrize("hint", [900, 100, 0], ids=["true", "too short", "zero"])
def test_each_sequence_is_dense_or_sparse_by_its_own_length(function, hint):
    lengths, arguments = [499, 900, 500], packed_inputs([499, 900, 500], [499, 900, 500], (2, 1), (16, 16), spare=2)
    upstream = randn(*arguments["q"].shape, dtype=BF16)
    got = layer_with_gradients(function, arguments | {"max_seqlen_q": 1, "max_seqlen_k": hint}, upstream, dense_len=500)
    for begin, length in zip([0, 499, 1399], lengths, strict=True):
        own, offsets = slice(begin, begin + length), offsets_of([length])
        alone = {name: arguments[name][own] for name in "qkv"} | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        alone |= {"max_seqlen_q": length, "max_seqlen_k": length}
        expected = layer_with_gradients(function, alone, upstream[own], dense_len=500)
        for first, second in zip(got, expected, strict=True):
            assert_near(first[own], second.double())
        is_dense = torch.allclose(got[0][own].double(), oracle.packed(**alone, causal=True)[0], atol=0.03)
        assert is_dense == (length < 500)
    assert not any(result[1899:].any() for result in got)


@each_layer
@pytest.mark.parametrize(("queries", "keys"), [(250, 512), (1, 511), (77, 1000)])
def test_the_last_queries_get_what_a_whole_prefill_gives_them(function, queries, keys):
    whole, config = packed_inputs([keys], [keys], (2, 1), (16, 16)), CONFIG | {"window_size": 0, "topk": 3}
    whole["q"] *= 4
    last = whole | {"q": whole["q"][-queries:], "cu_seqlens_q": offsets_of([queries]), "max_seqlen_q": queries}
    expected = function(**on_device(whole), **config)[-queries:].cpu()
    torch.testing.assert_close(function(**on_device(last), **config).cpu(), expected, rtol=0, atol=0.02)


@each_layer
def test_scores_that_overflow_float16_leave_a_token_its_own_block(function):
    """The coarse windows cancel, so a fine one's weight is far past 65504."""
    arguments = packed_inputs([1], [8192], (1, 1), (16, 16), torch.float16)
    arguments["q"][:], arguments["k"][:] = 1, 16 - 32 * (torch.arange(8192) // 32 % 2)[:, None, None]
    arguments["v"][:] = (torch.arange(8192) >= 8192 - 64)[:, None, None]
    # Five blocks share the weight, and only the last holds ones.
    assert_near(function(**on_device(arguments), **CONFIG), torch.full((1, 1, 16), 0.2).double())


@each_layer
def test_the_layer_finds_one_key_far_back(function):
    """With the models' own settings, which choose 96 of these 1100 blocks."""
    arguments, needle = packed_inputs([2], [70400], (4, 1), (16, 16)), 4321
    direction = torch.nn.functional.normalize(torch.randn(16), dim=0)
    arguments["q"][:], arguments["k"][needle] = 4 * direction, 60 * direction
    assert_near(function(**on_device(arguments)), arguments["v"][needle].double().expand(2, 4, 16))
    forced_only = function(**on_device(arguments), topk=2).cpu()
    assert not torch.allclose(forced_only[0, 0], arguments["v"][needle], atol=0.1)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="it asks the CPU's allocator")
def test_the_layers_memory_grows_with_the_tokens():
    from measure import peak_bytes

    def peak(tokens):
        arguments = packed_inputs([tokens], [tokens], (4, 4), (16, 16))
        return peak_bytes(lambda: infllmv2_attention(**arguments, **CONFIG), "cpu")

    # The scores of all the tokens would take 200 MB. Those of a few and the cores' rings take up to 84.
    assert peak(20000) < min(10 * peak(2000), 100e6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_size": 128}, "block_size must be 64"),
        ({"kernel_size": 48}, "kernel_size must be two strides, got 64, 16 and 48"),
        ({"use_nope": True}, "use_nope is not supported"),
        ({"topk": 0}, "topk must be above zero"),
        ({"window_size": -1}, "window_size must be zero or more"),
        ({"topk": 2, "init_blocks": 2}, "topk must exceed init_blocks"),
    ],
)
def test_bad_settings(change, message):
    with pytest.raises(ValueError, match=f"infllmv2_attention: .*{message}"):
        infllmv2_attention(**on_device(packed_inputs([2], [100])) | CONFIG | change)


def test_bad_lists():
    arguments = on_device(packed_inputs([2], [100]))
    with pytest.raises(ValueError, match=r"topk_idx must have shape \[2, 2, K\], got \[4, 2, 1\]"):
        infllmv2_attn_varlen_func(**arguments, topk_idx=lay_out(torch.zeros(4, 2, 1).int()))
    too_long = lay_out(torch.zeros(2, 2, 2049).int())
    with pytest.raises(RuntimeError, match="the kernels take up to 2048 blocks for a token"):
        infllmv2_attn_varlen_func(**arguments, topk_idx=too_long)
    tokens, offsets = torch.empty(2**20, 1, 16, dtype=BF16, device="meta"), torch.empty(2, device="meta").int()
    too_many = torch.empty(1, 2**20, 2048, dtype=torch.int32, device="meta")
    with pytest.raises(RuntimeError, match=r"fewer than 2\^31 chosen blocks in all"):
        infllmv2_attn_varlen_func(tokens, tokens, tokens, offsets, offsets, 1, 1, topk_idx=too_many)
    with pytest.raises(ValueError, match="up to 2048 blocks a token"):
        torch.ops.mindspeed_ops.infllm_forward(*list(arguments.values())[:5], too_long, 1.0, -1, -1, 0.0)
