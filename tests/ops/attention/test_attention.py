import random

import attention_oracle as oracle
import pytest
import torch
from attention_oracle import check, on_device, packed_inputs
from harness import DEVICE, LAYOUTS, assert_same, lay_out, randn

import mindspeed_ops
from mindspeed_ops import flash_attn_func, flash_attn_varlen_func, reference

on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="contents are checked on the CPU only")


def inputs(batch, queries, keys, heads=(4, 2), dims=(32, 32), dtype=torch.bfloat16):
    return {
        "q": randn(batch, queries, heads[0], dims[0], dtype=dtype),
        "k": randn(batch, keys, heads[1], dims[0], dtype=dtype),
        "v": randn(batch, keys, heads[1], dims[1], dtype=dtype),
    }


@pytest.mark.parametrize(
    ("heads", "dims", "options"),
    [
        pytest.param((16, 2), (256, 256), {}, id="Qwen3-Next"),
        pytest.param((64, 8), (64, 64), {"window_size": (127, 0), "s_aux": torch.linspace(-2, 4, 64)}, id="GPT-OSS"),
        pytest.param((8, 8), (192, 128), {}, id="DeepSeek-V3"),
        pytest.param((4, 4), (256, 256), {}, id="GLM-5"),
        pytest.param((32, 2), (128, 128), {}, id="MiniCPM"),
        pytest.param((8, 4), (256, 256), {"softcap": 50.0, "softmax_scale": 0.25}, id="Gemma-2"),
    ],
)
def test_the_models_heads(heads, dims, options):
    check(flash_attn_func, oracle.batched, inputs(1, 40, 150, heads, dims) | {"causal": True} | options)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "options"),
    [
        pytest.param(30, 2200, (24, 24), {}, id="three steps of keys"),
        pytest.param(300, 70, (8, 1), {"window_size": (-1, 200)}, id="three steps of rows"),
        pytest.param(9, 2100, (2, 1), {"causal": True, "s_aux": torch.tensor([7.0, -1.0])}, id="split keys"),
        pytest.param(2, 4200, (26, 26), {}, id="a last round that is split"),
        pytest.param(257, 257, (12, 12), {"causal": True}, id="tiles of 256 and of 1"),
        pytest.param(2, 50, (300, 1), {"causal": True}, id="a group larger than a tile"),
    ],
)
def test_tiles_steps_and_splits(queries, keys, heads, options):
    check(flash_attn_func, oracle.batched, inputs(1, queries, keys, heads, (16, 16)) | options)


def test_long_steps():
    q, k, v = inputs(1, 259, 16500, (1, 1), (8, 8)).values()
    out, lse, _ = flash_attn_func(
        *map(lay_out, (q.expand(3, -1, -1, -1), k.expand(3, -1, -1, -1), v.expand(3, -1, -1, -1))),
        causal=True,
        return_attn_probs=True,
    )
    wanted, wanted_lse = oracle.batched(q, k, v, causal=True)
    oracle.assert_near(out, wanted.expand(out.shape))
    oracle.assert_lse(lse, wanted_lse.expand(lse.shape))


def random_case(seed, most):
    draw = random.Random(seed)
    count, key_heads = draw.randint(1, 4), draw.randint(1, 3)
    queries, keys = (
        [draw.choice([0, 1, draw.randint(2, most), draw.randint(2, most)]) for _ in range(count)] for _ in "qk"
    )
    heads = (key_heads * draw.choice([1, 1, 2, 3, 8]), key_heads)
    dims = [draw.choice([8, 33, 64, 80, 128, 136, 256]) for _ in "kv"]
    dtype = draw.choice([torch.bfloat16, torch.float16])
    arguments = packed_inputs(queries, keys, heads, dims, dtype, spare=draw.choice([0, 0, 5])) | {
        "causal": draw.random() < 0.5,
        "window_size": tuple(draw.choice([-1, -1, draw.randint(3, most)]) for _ in "lr"),
        "softcap": draw.choice([0.0, 0.0, 2.0]),
        "softmax_scale": draw.choice([None, 0.05, -0.1]),
    }
    sinks = {"s_aux": randn(heads[0], dtype=draw.choice([dtype, torch.float32]))} if draw.random() < 0.3 else {}
    return arguments | sinks, draw.choice(LAYOUTS)


# Seed 63 draws one key for 520 rows, whose exact dk is zero and so sets no scale. The next test has that case.
SLOW_SEEDS = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 70) if seed != 63]


@pytest.mark.parametrize("seed", [*range(30), *SLOW_SEEDS])
def test_random_packed_sequences(seed):
    check(flash_attn_varlen_func, oracle.packed, *random_case(seed, 140 if seed < 30 else 1300))


def test_with_one_key_dk_is_zero_to_float32s_rounding():
    q, k, v = inputs(1, 520, 1, (2, 2), (256, 128), torch.float16).values()
    upstream, leaves = randn(1, 520, 2, 128, dtype=torch.float16), [lay_out(x).requires_grad_() for x in (k, v)]
    out = flash_attn_func(lay_out(q), *leaves)
    dk, dv = torch.autograd.grad(out, leaves, lay_out(upstream))
    oracle.assert_near(out, v.double().expand(out.shape))
    oracle.assert_near(dv, upstream.double().sum(1, keepdim=True), name="dv")
    # Each row adds q times the difference of two float32 sums of the same products.
    products = (upstream.float() * v).abs().sum(-1, keepdim=True)
    terms = (products * q.abs()).sum(1, keepdim=True) / 256**0.5
    assert (dk.cpu().abs() <= torch.finfo(torch.float32).eps * terms).all()


@pytest.mark.slow
@pytest.mark.skipif(DEVICE != "cpu", reason="it asks the CPU's allocator")
def test_the_scores_are_never_stored():
    from measure import peak_bytes

    def peak(tokens):
        q, k, v = (x.requires_grad_() for x in inputs(1, tokens, tokens, (2, 2), (16, 16)).values())
        return peak_bytes(lambda: torch.autograd.grad(flash_attn_func(q, k, v, causal=True), [q, k, v], q), "cpu")

    # Scores would make it grow fourfold.
    assert peak(8192) < 2 * peak(4096)


def test_dozens_of_one_token_sequences_and_int64_offsets():
    arguments = packed_inputs([1] * 40 + [9], [1] * 40 + [30])
    arguments["cu_seqlens_q"] = arguments["cu_seqlens_q"].long()
    check(flash_attn_varlen_func, oracle.packed, arguments | {"causal": True})


def test_views_are_read_where_they_lie():
    """Heads before tokens, as transformers has them; one key for all tokens; and a pitch that no copy's field holds."""
    arguments = inputs(2, 5, 5)
    expected = flash_attn_func(**on_device(arguments))
    turned = {name: lay_out(x.transpose(1, 2)).transpose(1, 2) for name, x in arguments.items()}
    wide = {name: torch.cat([x.flatten(2), x.new_zeros(2, 5, 70000)], 2).to(DEVICE) for name, x in arguments.items()}
    wide = {name: wide[name][..., : x[0, 0].numel()].unflatten(2, x.shape[2:]) for name, x in arguments.items()}
    assert_same([flash_attn_func(**turned), flash_attn_func(**wide)], [expected, expected])
    q, k, v = on_device(arguments).values()
    same = k[:, :1].expand(-1, 5, -1, -1)
    assert_same([flash_attn_func(q, same, v)], [flash_attn_func(q, same.contiguous(), v)])


def test_keys_that_no_query_has_get_zero_gradients():
    _, _, dk, dv = check(flash_attn_varlen_func, oracle.packed, packed_inputs([0, 2], [3, 2]))
    assert not dk[:3].any() and not dv[:3].any() and dv[3:].any()


def test_three_causal_queries_on_one_key():
    q, k, v = (x.requires_grad_() for x in on_device(inputs(1, 3, 1, (1, 1))).values())
    out, lse, _ = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    upstream = randn(1, 3, 1, 32, dtype=torch.bfloat16)
    dq, dk, dv = (gradient.cpu() for gradient in torch.autograd.grad(out, (q, k, v), lay_out(upstream)))
    assert_same(
        [out.detach(), dv], [torch.cat([torch.zeros_like(upstream[:, :2]), v.detach().cpu()], 1), upstream[:, 2:]]
    )
    assert lse.cpu()[0, 0, :2].tolist() == [-torch.inf] * 2
    assert not dq[:, :2].any() and max(dq.abs().max(), dk.abs().max()) < 1e-6


def test_a_row_without_keys_has_its_sink_for_lse():
    sinks = torch.tensor([1.5, -torch.inf, 0.0, 90.0])
    out, lse, _ = flash_attn_func(**on_device(inputs(1, 2, 0) | {"s_aux": sinks}), return_attn_probs=True)
    assert not out.cpu().any() and lse.cpu()[0, :, 1].tolist() == [1.5, -torch.inf, 0, 90]


@pytest.mark.parametrize("shape", [(2, 0, 5), (2, 5, 0)])
def test_empty_sequences(shape):
    check(flash_attn_func, oracle.batched, inputs(*shape))


def test_an_empty_batch():
    q, k, v = (x.requires_grad_() for x in on_device(inputs(0, 3, 4)).values())
    out = flash_attn_func(q, k, v)
    assert [g.shape for g in (out, *torch.autograd.grad(out, (k, v), out))] == [q.shape, k.shape, v.shape]


def test_scores_far_beyond_the_range_of_exp():
    q, k, v = inputs(1, 8, 1500, (1, 1)).values()
    wanted = (q[0, :, 0].double() @ k[0, :, 0].double().T * 50).softmax(1) @ v[0, :, 0].double()
    oracle.assert_near(flash_attn_func(*map(lay_out, (q, k, v)), softmax_scale=50.0)[0, :, 0], wanted)


def test_nan_in_one_sequence_stays_there():
    arguments = packed_inputs([20, 30], [20, 30])
    clean = flash_attn_varlen_func(**on_device(arguments)).cpu()
    arguments["k"][19] = arguments["v"][19] = torch.nan
    out = flash_attn_varlen_func(**on_device(arguments)).cpu()
    assert out[:20].isnan().all() and torch.equal(out[20:], clean[20:])


@on_the_host
def test_masked_tiles_are_skipped_and_no_scores_are_kept():
    def profile(tokens, **options):
        with mindspeed_ops.sim.checked(False), mindspeed_ops.sim.profile() as result:
            flash_attn_func(**inputs(1, tokens, tokens, (2, 1), (16, 16)), **options)
        return result.gm_bytes

    assert profile(1024, causal=True) < 0.6 * profile(1024)
    assert profile(8192, window_size=(63, 0)) < 2.1 * profile(4096, window_size=(63, 0))


@pytest.mark.builtins
def test_the_reference_matches_the_oracle_with_alibi():
    for seed in range(6):
        arguments, _ = random_case(seed, 40 if seed else 700)
        check(
            reference.flash_attn_varlen_func,
            oracle.packed,
            arguments | {"alibi_slopes": torch.rand(arguments["q"].shape[1])},
        )


@pytest.mark.builtins
def test_dropout_and_alibi_run_the_reference(monkeypatch):
    arguments = on_device(inputs(2, 64, 32))
    for option, reason in [
        ({"dropout_p": 0.5}, "no dropout"),
        ({"alibi_slopes": lay_out(torch.rand(2, 4))}, "no ALiBi"),
        ({"softcap": 1e6}, "softcap up to"),
    ]:
        with pytest.raises(RuntimeError, match=reason):
            flash_attn_func(**arguments, **option)
    monkeypatch.delenv("MINDSPEED_OPS_STRICT")
    if DEVICE != "cpu":
        return
    # With these values the output is the weights. Under autocast, the backward runs the forward again.
    v = torch.eye(32, dtype=torch.bfloat16)[None, :, None].repeat(2, 1, 2, 1).requires_grad_()
    with pytest.warns(RuntimeWarning, match="no dropout"), torch.autocast("cpu"):
        weights = flash_attn_func(arguments["q"], arguments["k"], v, 0.25)
    assert 0.23 < (weights == 0).float().mean() < 0.27 and 0.97 < weights.float().sum(3).mean() < 1.03
    (dv,) = torch.autograd.grad(weights.sum(), v)
    oracle.assert_near(dv[..., 0], weights.double().unflatten(2, (2, 2)).sum((1, 3)).mT)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": randn(5, 3, 32, dtype=torch.bfloat16)}, ValueError, "must be a multiple of the key heads, got 3 and 2"),
        ({"v": randn(5, 2, 32, dtype=torch.float16)}, TypeError, "v must be bfloat16, got float16"),
        ({"cu_seqlens_k": torch.tensor([0, 5])}, ValueError, r"cu_seqlens_k must have shape \[3\], got \[2\]"),
        ({"window_size": 4}, TypeError, "window_size must be a pair of integers, got 4"),
        ({"window_size": (-2, 0)}, ValueError, "window_size must be -1 or more"),
        ({"softcap": -1.0}, ValueError, "softcap must be zero or more"),
        ({"dropout_p": 1.0}, ValueError, "dropout_p must be from 0 up to 1"),
        ({"s_aux": torch.ones(2)}, ValueError, r"s_aux must have shape \[4\]"),
        ({"alibi_slopes": torch.ones(3, 4)}, ValueError, r"alibi_slopes must have shape \[4\] or \[2, 4\]"),
        ({"v": randn(5, 2, 257, dtype=torch.bfloat16)}, RuntimeError, "the kernels take Dv from 1 to 256"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"flash_attn_varlen_func.*{message}"):
        flash_attn_varlen_func(**on_device(packed_inputs([2, 3], [2, 3]) | change))


def test_the_binding_refuses_a_head_past_its_buffers():
    with pytest.raises(ValueError, match="the kernel takes up to 4096 heads of 1 to 256 channels"):
        torch.ops.mindspeed_ops.flash_attn_forward(
            *on_device(inputs(1, 2, 2, dims=(264, 8))).values(), None, 1, -1, -1, 0
        )


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(
    ("offsets", "message"),
    [([1, 2, 5], "start at 0"), ([0, -9, 5], "not decrease"), ([0, 2, 2**30], "end within the 5")],
)
def test_bad_offsets_raise_on_the_cpu_and_stay_in_bounds_on_a_device(name, offsets, message):
    arguments = on_device(packed_inputs([2, 3], [2, 3]) | {name: torch.tensor(offsets)})
    if DEVICE != "cpu":
        assert flash_attn_varlen_func(**arguments).cpu().isfinite().all()
        return
    for function in (flash_attn_varlen_func, reference.flash_attn_varlen_func):
        with pytest.raises(ValueError, match=f"flash_attn_varlen_func: {name} must {message}"):
            function(**arguments)
