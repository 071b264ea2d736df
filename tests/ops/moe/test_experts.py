import pytest
import torch
from guard_bands import WILD_IDS, guarded
from harness import DEVICE, DTYPES, assert_accurate, assert_same, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

import mindspeed_ops
from mindspeed_ops import moe_exact_reduce, moe_w2_reduce, moe_w13, moe_weight_gather, reference
from mindspeed_ops._core.operators import OPERATORS
from mindspeed_ops._core.samples import Samples

BF16, FP16, FP32 = DTYPES
NAMES = ["moe_w13", "moe_w2_reduce", "moe_weight_gather", "moe_exact_reduce"]
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="needs the host target")
on_npu = pytest.mark.skipif(DEVICE == "cpu", reason="on CPU tensors, bad contents raise")


def products_oracle(x, matrices, ids):
    """One float64 product for each id. x has a row for each."""
    result = torch.zeros(*ids.shape, matrices.shape[1], dtype=torch.float64)
    for token, k in (ids >= 0).nonzero().tolist():
        result[token, k] = matrices[ids[token, k]].double() @ x[token, k].double()
    return result


def w13_oracle(hidden, w13, ids):
    return products_oracle(hidden[:, None].expand(*ids.shape, hidden.shape[1]), w13, ids)


def w2_oracle(act, w2, ids, weights):
    return torch.einsum("tkh,tk->th", products_oracle(act, w2, ids), weights.double())


def ordered_sum(expert_out, weights):
    """In float64, where the product of two floats is exact, and their sum rounds to the same float as the exact one."""
    total = torch.zeros(expert_out.shape[0], expert_out.shape[2])
    for k in range(expert_out.shape[1]):
        product = (expert_out[:, k].double() * weights[:, k, None].double()).float()
        total = (total.double() + product.double()).float()
    return total.to(expert_out.dtype)


def run(function, *arguments, layout="contiguous"):
    """The result on the device, after checking that no argument changed."""
    ours = [lay_out(value, layout) for value in arguments]
    result = function(*ours)
    assert_same(ours, arguments)
    return result


def sample(name):
    return OPERATORS[name].sample(Samples(DEVICE, BF16))


@st.composite
def experts(draw):
    """Matrices, from one element to several strips or bands, and ids for them."""
    small = st.tuples(st.integers(0, 70), st.integers(0, 130))
    rows, cols = draw(st.one_of(small, st.sampled_from([(1100, 20), (96, 512), (50, 1024), (33, 1025), (9, 7168)])))
    count, shape = draw(st.integers(0, 4)), (draw(st.integers(0, 4)), draw(st.integers(0, 5)))
    ids = torch.randint(-1, count, shape, dtype=draw(st.sampled_from([torch.int32, torch.int64])))
    return randn(count, rows, cols, dtype=draw(dtypes)), ids


@settings(max_examples=80)
@given(experts(), dtypes, dtypes, layouts)
def test_products(drawn, dtype, weights_type, layout):
    matrices, ids = drawn
    act, weights = randn(*ids.shape, matrices.shape[2], dtype=dtype), randn(*ids.shape, dtype=weights_type)
    for ours, oracle, arguments in [
        (moe_w13, w13_oracle, (randn(len(ids), matrices.shape[2], dtype=dtype), matrices, ids)),
        (moe_w2_reduce, w2_oracle, (act, matrices, ids, weights)),
    ]:
        for result in run(ours, *arguments, layout=layout), getattr(reference, ours.__name__)(*arguments):
            assert result.dtype == dtype
            assert_accurate(result, oracle(*arguments))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "top", "rows", "cols"), [(1, 3, 600, 2048), (2, 300, 5, 8), (60, 2, 1100, 3)])
def test_full_tiles_many_experts_and_many_tokens(dtype, tokens, top, rows, cols):
    matrices, ids = randn(2, rows, cols, dtype=dtype), torch.randint(2, (tokens, top))
    act, weights = randn(tokens, top, cols, dtype=dtype), randn(tokens, top)
    assert_accurate(run(moe_w13, act[:, 0], matrices, ids), w13_oracle(act[:, 0], matrices, ids))
    assert_accurate(run(moe_w2_reduce, act, matrices, ids, weights), w2_oracle(act, matrices, ids, weights))


@pytest.mark.parametrize("module", [mindspeed_ops, reference])
def test_an_id_of_minus_one_gives_zero_whatever_else_it_has(module):
    device = DEVICE if module is mindspeed_ops else "cpu"
    matrices, act, weights = torch.ones(3, 4, 8), torch.ones(1, 2, 8), torch.tensor([[float("inf"), 2]])
    matrices[0] = matrices[2] = act[0, 0] = float("nan")
    matrices, act, weights, ids = (value.to(device) for value in (matrices, act, weights, torch.tensor([[-1, 1]])))
    assert module.moe_w2_reduce(act, matrices, ids, weights).tolist() == [4 * [16]]
    assert module.moe_w13(act[:, 1], matrices, ids).tolist() == [[4 * [0], 4 * [8]]]
    assert module.moe_w13(act[:, 0], matrices, ids[:, :1]).tolist() == [[4 * [0]]]


@on_cpu
def test_one_token_occupies_every_core_and_reads_only_its_experts():
    ids = torch.tensor([[3, -1, 0]])
    w13, w2 = torch.ones(4, 256, 2048, dtype=BF16), torch.ones(4, 2048, 512, dtype=BF16)
    with mindspeed_ops.sim.profile() as profile:
        moe_w13(w13[0, :1], w13, ids)
        moe_w2_reduce(w2[:1, :3], w2, ids, torch.ones(1, 3))
    for kernel, matrices in zip(profile.kernels, (w13, w2), strict=True):
        assert kernel.blocks == 48
        assert 1 <= kernel.gm_bytes / matrices[:2].nbytes <= 1.1


@settings(max_examples=40)
@given(experts(), dtypes, st.sampled_from([(0, 1), (5, 37), (300, 150)]), layouts)
def test_weight_gather(drawn, dtype, shape, layout):
    w13, ids = drawn
    w2 = randn(len(w13), *shape, dtype=dtype)
    expected = [torch.cat([matrices, matrices.new_zeros(1, *matrices.shape[1:])])[ids] for matrices in (w13, w2)]
    assert_same(run(moe_weight_gather, w13, w2, ids, layout=layout), expected)
    assert_same(reference.moe_weight_gather(w13, w2, ids), expected)


@pytest.mark.parametrize("ids", [torch.tensor(2), torch.tensor([1, 1, 0])])
def test_weight_gather_takes_ids_of_any_shape_and_quantised_weights(ids):
    w13, w2 = torch.randint(256, (3, 6, 5), dtype=torch.uint8), torch.randint(256, (3, 5, 3), dtype=torch.uint8)
    assert_same(run(moe_weight_gather, w13, w2, ids), [w13[ids], w2[ids]])


@settings(max_examples=80)
@given(
    st.one_of(
        st.tuples(st.integers(0, 9), st.integers(0, 11), st.integers(0, 600)),
        st.sampled_from([(1, 10, 2048), (2, 8, 7168), (50, 11, 4100), (3, 300, 17), (1500, 10, 3)]),
    ),
    dtypes,
    dtypes,
    layouts,
)
def test_exact_reduce_bit_for_bit(shape, dtype, weights_type, layout):
    expert_out, weights = randn(*shape, dtype=dtype), randn(*shape[:2], dtype=weights_type)
    results = [
        run(moe_exact_reduce, expert_out, weights, layout=layout),
        reference.moe_exact_reduce(expert_out, weights),
    ]
    assert_same(results, 2 * [ordered_sum(expert_out, weights)])


@pytest.mark.parametrize(
    ("values", "weights", "dtype", "expected"),
    [
        # Backwards or in pairs, the first 1 would survive.
        ([1, 2**30, -(2**30), 3], [1, 1, 1, 1], FP32, 3),
        # A fused multiply-add would leave 2**-24.
        ([-1 - 2**-11, 1 + 2**-12], [1, 1 + 2**-12], FP32, 0),
        # Rounding after each term would leave 256.
        ([256, 1, 1], [1, 1, 1], BF16, 258),
    ],
)
def test_exact_reduce_keeps_its_order_and_its_roundings(values, weights, dtype, expected):
    expert_out = torch.tensor(values, dtype=dtype)[None, :, None].repeat(1, 1, 100)
    assert run(moe_exact_reduce, expert_out, torch.tensor([weights], dtype=FP32)).tolist() == [100 * [expected]]


@on_cpu
@pytest.mark.parametrize("name", NAMES[:3])
@pytest.mark.parametrize("bad", [5, -2, 2**32])
def test_bad_ids_raise(name, bad):
    for function in OPERATORS[name].function, getattr(mindspeed_ops.reference, name):
        with pytest.raises(ValueError, match=f"{name}: expert_ids must be -1 or name one of the 5 experts, got {bad}"):
            function(**sample(name) | {"expert_ids": torch.tensor([[0, 1, 2], [3, bad, 4]])})


@on_npu
@pytest.mark.parametrize("wild", [3, 4, *WILD_IDS])
def test_wild_ids_read_nothing_outside_the_weights(wild):
    matrices, act, weights = randn(3, 20, 70), randn(2, 2, 70), randn(2, 2)
    ours, _ = guarded(matrices)
    ids, tame = lay_out(torch.tensor([[wild, 2], [0, wild]])), torch.tensor([[-1, 2], [0, -1]])
    assert_accurate(moe_w13(lay_out(act[0]), ours, ids), w13_oracle(act[0], matrices, tame))
    assert_accurate(moe_w2_reduce(lay_out(act), ours, ids, lay_out(weights)), w2_oracle(act, matrices, tame, weights))
    assert_same(moe_weight_gather(ours, ours, ids), 2 * [matrices[tame] * (tame >= 0)[..., None, None]])


@pytest.mark.parametrize("name", NAMES)
def test_asking_for_a_gradient_raises(name):
    for key in (key for key, value in sample(name).items() if value.is_floating_point()):
        arguments = sample(name)
        arguments[key].requires_grad_()
        result = OPERATORS[name].function(**arguments)
        result = result[0] if isinstance(result, tuple) else result
        with pytest.raises(RuntimeError, match=f"derivative for mindspeed_ops::{name} is not implemented"):
            result.backward(result.detach())


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(
    ("name", "argument", "cut"),
    [
        ("moe_w13", "hidden", (..., slice(1, None))),
        ("moe_w13", "hidden", slice(1, None)),
        ("moe_w13", "w13", 0),
        ("moe_w13", "expert_ids", 0),
        ("moe_w2_reduce", "act", (..., slice(1, None))),
        ("moe_w2_reduce", "weights", slice(1, None)),
        ("moe_weight_gather", "w2", slice(1, None)),
        ("moe_exact_reduce", "expert_out", 0),
        ("moe_exact_reduce", "weights", (..., slice(1, None))),
    ],
)
def test_bad_shapes_raise(name, argument, cut, direct):
    arguments = sample(name)
    # The first tensor decides the sizes, so where it is the odd one out, the error names another.
    blamed = r"\w+" if argument in ("hidden", "act") else argument
    with pytest.raises(ValueError, match=f"{name}: {blamed} must have .* got"):
        (getattr(torch.ops.mindspeed_ops, f"{name}_kernel") if direct else getattr(mindspeed_ops, name))(
            **arguments | {argument: arguments[argument][cut]}
        )


@pytest.mark.slow
def test_an_expert_past_4_gib():
    huge = torch.empty(2**12 + 2, 512, 1024, dtype=BF16, device=DEVICE)
    last, hidden = randn(1, 512, 1024, dtype=BF16), randn(1, 1024, dtype=BF16)
    huge[-1:] = last
    result = moe_w13(lay_out(hidden), huge, lay_out(torch.tensor([[len(huge) - 1]], dtype=torch.int32)))
    assert_accurate(result, w13_oracle(hidden, last, torch.tensor([[0]])))
