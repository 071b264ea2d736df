import random

import attention_oracle as oracle
import pytest
import torch
from attention_oracle import assert_lse, assert_near, offsets_of, on_device
from harness import DEVICE, LAYOUTS, assert_accurate, assert_same, lay_out, randn

from mindspeed_ops import flash_attn_varlen_func, flash_attn_with_kvcache, fused_paged_prefill, reference

BF16 = torch.bfloat16


def paged(sequences, page, table=None, spare=1):
    """A cache that holds the sequences in shuffled pages, with NaN in every other slot, and its table."""
    width = max(-(-len(sequence) // page) for sequence in sequences) + spare
    table = torch.randperm(len(sequences) * width).view(-1, width).int() if table is None else table
    cache = torch.full((table.numel(), page, *sequences[0].shape[1:]), torch.nan, dtype=sequences[0].dtype)
    for pages, sequence in zip(table.long(), sequences, strict=True):
        at = torch.arange(len(sequence))
        cache[pages[at // page], at % page] = sequence
    return cache, table


def turned(x, angles, interleaved):
    """As a product of complex numbers."""
    x, pairs = x.double().clone(), angles.shape[-1]
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    product = torch.complex(x[..., real], x[..., imaginary]) * angles[:, None]
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


@pytest.mark.parametrize(
    "function",
    [flash_attn_with_kvcache, pytest.param(reference.flash_attn_with_kvcache, marks=pytest.mark.builtins)],
    ids=["kernel", "reference"],
)
@pytest.mark.parametrize("seed", range(16))
def test_random_caches(seed, function):
    draw = random.Random(seed)
    batch, queries, added = draw.randint(1, 3), draw.choice([1, 1, 4, 37]), draw.choice([0, 1, 4, 20])
    key_heads, group, dtype = draw.randint(1, 2), draw.choice([1, 4, 20]), draw.choice([BF16, torch.float16])
    dim, value_dim = draw.choice([(64, 64), (128, 128), (256, 256), (40, 24)])
    lengths = [draw.choice([0, draw.randint(1, 99), draw.randint(100, 1400)]) for _ in range(batch)]
    starts = [draw.randint(0, length) * (seed % 4 == 1) for length in lengths]
    keys, values = ([randn(length, key_heads, d, dtype=dtype) for length in lengths] for d in (dim, value_dim))
    q, k, v = (
        randn(batch, *shape, dtype=dtype)
        for shape in [(queries, key_heads * group, dim), (added, key_heads, dim), (added, key_heads, value_dim)]
    )
    options = {
        "causal": draw.random() < 0.5,
        "window_size": (draw.choice([-1, -1, 50]), -1),
        "softcap": draw.choice([0.0, 3.0]),
    }
    options |= {"s_aux": torch.randn(key_heads * group)} if seed % 3 == 0 else {}
    is_paged, interleaved, has_rotary = seed % 2 == 0, draw.random() < 0.5, added > 0 and draw.random() < 0.7
    page = draw.choice([16, 48, 256, 7]) if is_paged else max(lengths) + added + 3
    spare = -(-added // page) if is_paged else int(max(lengths) == 0)
    k_cache, table = paged(keys, page, spare=max(spare, is_paged))
    arguments = {
        "q": q,
        "k_cache": k_cache,
        "v_cache": paged(values, page, table)[0],
        "cache_seqlens": torch.tensor(lengths),
    }
    arguments |= (
        {"block_table": table} if is_paged else {"cache_batch_idx": table[:, 0], "cache_leftpad": torch.tensor(starts)}
    )
    arguments |= {"k": k, "v": v} if added else {}
    if has_rotary:
        angles = torch.rand(1500, draw.choice([4, dim // 2])) * 6
        cos, sin = (part.to(dtype if seed % 3 else torch.float32) for part in (angles.cos(), angles.sin()))
        arguments |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
        angles = torch.complex(cos.double(), sin.double())
    given = on_device(arguments | options, LAYOUTS[seed % 5])
    out, lse = function(**given, return_softmax_lse=True)

    stored, expected = given["k_cache"].cpu(), []
    for index, length in enumerate(lengths):
        query, at = q[index], length + torch.arange(added)
        new = stored[table[index].long()[at // page], at % page]
        if has_rotary:
            advances = options["causal"] or options["window_size"][0] >= 0
            query = turned(query, angles[length + torch.arange(queries) * advances], interleaved).to(dtype)
            assert_accurate(new, turned(k[index], angles[at], interleaved), "the new keys")
        keys[index], values[index] = (
            torch.cat([keys[index], new if has_rotary else k[index]]),
            torch.cat([values[index], v[index]]),
        )
        expected.append(
            oracle.one_sequence(query, keys[index][starts[index] :], values[index][starts[index] :], **options)
        )
    assert_near(out, torch.stack([out for out, _ in expected]))
    # A turned query may round the other way.
    torch.testing.assert_close(
        lse.cpu().double(), torch.stack([lse for _, lse in expected]), rtol=1e-5, atol=2e-3 if has_rotary else 1e-4
    )
    for name, sequences in (("k_cache", keys), ("v_cache", values)):
        torch.testing.assert_close(given[name].cpu(), paged(sequences, page, table)[0], rtol=0, atol=0, equal_nan=True)
    assert given["cache_seqlens"].tolist() == lengths


def test_lengths_of_one_and_zero_among_nan():
    rows = [randn(1, 2, 32, dtype=BF16), randn(0, 2, 32, dtype=BF16)]
    cache, table = paged(rows, 16)
    table[0, 1:] = table[1] = -1
    arguments = {"q": randn(2, 1, 2, 32, dtype=BF16), "k_cache": cache, "v_cache": cache, "block_table": table}
    out = flash_attn_with_kvcache(**on_device(arguments | {"cache_seqlens": torch.tensor([1, 0])}))
    assert_same([out[:, 0]], [torch.cat([rows[0], torch.zeros_like(rows[0])])])


@pytest.mark.builtins
@pytest.mark.parametrize("length", [None, 17])
def test_one_length_for_all(length):
    q, k, v = randn(2, 1, 4, 32, dtype=BF16), randn(2, 40, 2, 32, dtype=BF16), randn(2, 40, 2, 32, dtype=BF16)
    out = flash_attn_with_kvcache(*map(lay_out, (q, k, v)), cache_seqlens=length)
    assert_near(out, oracle.batched(q, k[:, :length], v[:, :length])[0])


@pytest.mark.parametrize("page", [16, 80])
def test_packed_queries_on_pages(page):
    queries, lengths = [70, 0, 1, 9], [300, 5, 1200, 0]
    arguments = oracle.packed_inputs(queries, lengths) | {"causal": True}
    k, table = paged(arguments["k"].split(lengths), page)
    caches = {"k": k, "v": paged(arguments["v"].split(lengths), page, table)[0], "block_table": table}
    out, lse, _ = flash_attn_varlen_func(**on_device(arguments | caches), return_attn_probs=True)
    wanted, wanted_lse = oracle.packed(**arguments)
    assert_near(out, wanted)
    assert_lse(lse, wanted_lse)


def test_pages_have_no_backward():
    q, cache, offsets = (
        lay_out(randn(3, 1, 16, dtype=BF16)).requires_grad_(),
        lay_out(randn(1, 16, 1, 16, dtype=BF16)),
        lay_out(offsets_of([3])),
    )
    out = flash_attn_varlen_func(q, cache, cache, offsets, offsets, 3, 3, block_table=lay_out(torch.zeros(1, 1).int()))
    with pytest.raises(
        RuntimeError, match="the derivative for mindspeed_ops::flash_attn_varlen_func is not implemented"
    ):
        out.backward(out.detach())


def step():
    shapes = {
        "q": (2, 1, 2, 16),
        "k_cache": (3, 16, 1, 16),
        "v_cache": (3, 16, 1, 16),
        "k": (2, 1, 1, 16),
        "v": (2, 1, 1, 16),
    }
    return {name: randn(*shape, dtype=BF16) for name, shape in shapes.items()} | {"cache_seqlens": torch.tensor([3, 3])}


TABLES = dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(3, 8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": None}, "k needs v"),
        ({"cache_seqlens": None}, "k needs cache_seqlens"),
        ({"cache_seqlens": 16}, "cache_seqlens must lie between 0 and the 15 tokens"),
        (TABLES | {"k": None, "v": None}, "rotary_cos needs k"),
        (dict.fromkeys(TABLES, torch.ones(9, 9)), "rotary_cos must have at most 8 columns"),
        ({"block_table": torch.zeros(2, 1).int(), "cache_batch_idx": torch.zeros(2).int()}, "give block_table or"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=f"flash_attn_with_kvcache: {message}"):
        flash_attn_with_kvcache(**on_device(step() | change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": torch.tensor([3, 16])}, "a length in cache_seqlens must lie between 0 and the 16 tokens"),
        ({"cache_seqlens": torch.tensor([3, -1])}, "a length in cache_seqlens must lie between"),
        ({"cache_batch_idx": torch.tensor([0, 3])}, "cache_batch_idx must name one of the 3 rows"),
        ({"block_table": torch.tensor([[0], [-1]])}, "within a length, block_table must name one of the 3 blocks"),
        ({"cache_leftpad": torch.tensor([0, 5])}, "cache_leftpad must lie between 0 and"),
        (TABLES, "rotary_cos must have a row for"),
        pytest.param(
            {"cache_batch_idx": torch.tensor([1, 1])},
            "cache_batch_idx must give each new key a slot of its own",
            marks=pytest.mark.skipif(DEVICE != "cpu", reason="the two writes would race"),
        ),
    ],
)
def test_bad_contents_raise_before_a_write_on_the_cpu_and_stay_in_bounds_on_a_device(change, message):
    arguments = step() | change
    given = on_device(arguments)
    if DEVICE != "cpu":
        assert flash_attn_with_kvcache(**given).cpu().isfinite().all()
        return
    for function in (flash_attn_with_kvcache, reference.flash_attn_with_kvcache):
        with pytest.raises(ValueError, match=f"flash_attn_with_kvcache: {message}"):
            function(**given)
    assert_same([given["k_cache"], given["v_cache"]], [arguments["k_cache"], arguments["v_cache"]])


def test_one_tensor_cannot_take_both_new_keys_and_new_values():
    given = on_device(step())
    with pytest.raises(ValueError, match="k_cache changes in place, and must share no memory with v_cache"):
        flash_attn_with_kvcache(**given | {"v_cache": given["k_cache"]})


def prefill(queries, context, heads, dims, page, dtype):
    q, k, v = (
        randn(*shape, dtype=dtype)
        for shape in [(queries, heads[0], dims[0]), *((context + queries, heads[1], d) for d in dims)]
    )
    keys, table = paged([k[:context]], page)
    return (q, k, v), {
        "query": q,
        "key_new": k[context:],
        "value_new": v[context:],
        "key_cache": keys.unflatten(3, (-1, 8)).permute(0, 2, 3, 1, 4).contiguous(),
        "value_cache": paged([v[:context]], page, table)[0].permute(0, 2, 3, 1).contiguous(),
        "block_table": table[0],
        "context_len": context,
        "scale": 0.1,
    }


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((50, 208, (6, 1), (256, 256), 16, torch.float16), "contiguous"),
        ((3, 2101, (4, 2), (24, 40), 48, BF16), "offset"),
        ((140, 0, (2, 2), (128, 128), 16, BF16), "padded"),
        ((2, 1100, (26, 26), (8, 8), 16, BF16), "contiguous"),
        ((0, 20, (2, 1), (8, 8), 32, BF16), "contiguous"),
        ((1, 7, (1, 1), (64, 64), 32, BF16), "transposed"),
    ],
)
def test_paged_prefill(shape, layout):
    dense, arguments = prefill(*shape)
    out, lse = fused_paged_prefill(**on_device(arguments, layout))
    wanted, wanted_lse = oracle.one_sequence(*dense, softmax_scale=0.1, causal=True)
    assert_near(out, wanted)
    assert_lse(lse, wanted_lse.T)


def test_what_paged_prefill_refuses():
    _, arguments = prefill(2, 20, (1, 1), (16, 16), 16, BF16)
    changes = [({"context_len": 49}, "context_len must lie between 0 and the 48 tokens")]
    changes += [({"key_cache": arguments["key_cache"][:, :, :1]}, r"key_cache must have shape \[blocks, Hk, 16 / 8")]
    changes += [({"block_table": torch.tensor([0, 3])}, "within context_len, block_table must name")] * (
        DEVICE == "cpu"
    )
    for change, message in changes:
        with pytest.raises(ValueError, match=f"fused_paged_prefill: {message}"):
            fused_paged_prefill(**on_device(arguments | change))
