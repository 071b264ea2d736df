import math

import pytest
import torch
from harness import DEVICE, DTYPES, assert_same, check, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import moe_permute, npu_moe_token_permute, npu_moe_token_unpermute, reference, sim

index_types = st.sampled_from([torch.int32, torch.int64])
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="only CPU tensors have their contents checked")


def both(function):
    plain = pytest.param(getattr(reference, function.__name__), id="reference", marks=pytest.mark.builtins)
    return pytest.mark.parametrize("function", [pytest.param(function, id="kernel"), plain])


def order_of(indices, experts=math.inf):
    """The slots in the order of their rows, each slot's row, and each slot's expert or infinity."""
    keys = [expert if 0 <= expert < experts else math.inf for expert in indices.flatten().tolist()]
    order = sorted(range(len(keys)), key=keys.__getitem__)
    return order, sorted(range(len(keys)), key=order.__getitem__), keys


def check_permute(function, tokens, indices, layout="contiguous", **options):
    order, rows, keys = order_of(indices, options.get("num_experts", math.inf))
    kept = order[: options.get("num_out_tokens") or None]
    k = indices.shape[1] if indices.dim() == 2 else 1
    sources = torch.tensor([slot // k if keys[slot] < math.inf else len(tokens) for slot in kept], dtype=torch.long)
    integers = []

    def ours(tokens, indices):
        permuted, *others = function(tokens, indices, **options)
        integers.extend(others)
        return permuted

    def oracle(tokens, indices):
        return torch.cat([tokens, tokens.new_zeros(1, tokens.shape[1])])[sources]

    (permuted,) = check(ours, oracle, {"tokens": tokens, "indices": indices}, layout)
    assert_same([permuted.detach()], [oracle(tokens, indices)])
    expected = [rows, [keys.count(expert) for expert in range(options.get("num_experts", 0))]]
    assert [(t.dtype, t.cpu().tolist()) for t in integers] == [(torch.int32, e) for e in expected[: len(integers)]]


@both(npu_moe_token_permute)
@settings(max_examples=25)
@given(
    tokens=st.integers(0, 70),
    k=st.sampled_from([None, 0, 1, 2, 3, 10]),
    width=st.sampled_from([0, 1, 7, 48, 301, 1100]),
    experts=st.sampled_from([1, 5, 512, 1025, 2**24 - 1]),
    kept=st.sampled_from([None, 0, 1, 30, 10**6, -1, -30, -(10**6)]),
    dtype=dtypes,
    index_type=index_types,
    layout=layouts,
)
def test_permute_against_the_oracle(function, tokens, k, width, experts, kept, dtype, index_type, layout):
    indices = torch.randint(-2, experts, (tokens,) if k is None else (tokens, k), dtype=index_type)
    check_permute(function, randn(tokens, width, dtype=dtype), indices, layout, num_out_tokens=kept)


@both(moe_permute)
@pytest.mark.parametrize("experts", [1, 13, 512, 2048])
def test_the_counts_leave_out_ids_of_no_expert(function, experts):
    indices = torch.randint(-1, experts + 2, (90, 4))
    indices[0] = torch.tensor([2**32, -(2**32), 2**31, -(2**63)])
    indices[1, 0] = experts - 1
    check_permute(function, randn(90, 200, dtype=torch.bfloat16), indices, num_experts=experts)
    check_permute(function, randn(0, 8), indices[:0], num_experts=experts)


@pytest.mark.parametrize("slots", [31, 32, 127, 500, 1023, 1024, 4000, pytest.param(50000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ids", [[3], [-1, 0, 1, 2], [1022, 1023, -1], [5, 1023, 1024, 1025, 2**24 - 2, -1]], ids=str)
def test_the_sort_is_stable_within_and_across_chunks(slots, ids):
    indices = torch.tensor(ids)[torch.randint(len(ids), (slots,))]
    # The first chunks then have only ids with a bin, whatever the others have.
    indices[: slots // 2] = indices[: slots // 2].clamp(max=1023)
    _, rows = npu_moe_token_permute(lay_out(torch.zeros(slots, 0)), lay_out(indices))
    assert rows.cpu().tolist() == order_of(indices)[1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_permute_of_rows_wider_than_a_tile(dtype):
    check_permute(npu_moe_token_permute, randn(5, 9001, dtype=dtype), torch.randint(-1, 4, (5, 3)))


def unpermute_oracle(permuted_tokens, sorted_indices, probs=None):
    padded = torch.cat([permuted_tokens, permuted_tokens.new_zeros(len(sorted_indices), permuted_tokens.shape[1])])
    rows = padded[sorted_indices.long()]
    return rows if probs is None else torch.einsum("tk,tkh->th", probs, rows.view(*probs.shape, rows.shape[1]))


@both(npu_moe_token_unpermute)
@settings(max_examples=30)
@given(
    tokens=st.integers(0, 40),
    k=st.sampled_from([None, 0, 1, 2, 3, 10]),
    width=st.sampled_from([0, 1, 7, 48, 301, 1100]),
    dropped=st.sampled_from([0, 0, 3, 1000]),
    dtype=dtypes,
    probs_type=dtypes,
    index_type=index_types,
    layout=layouts,
)
def test_unpermute_against_the_oracle(function, tokens, k, width, dropped, dtype, probs_type, index_type, layout):
    slots = tokens * (1 if k is None else k)
    arguments = {
        "permuted_tokens": randn(max(slots - dropped, 0), width, dtype=dtype),
        "sorted_indices": torch.randperm(slots, dtype=index_type),
        "probs": None if k is None else randn(tokens, k, dtype=probs_type),
    }
    check(function, unpermute_oracle, arguments, layout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("tokens", "k", "width"), [(3, 2, 8200), (30, 7, 4096), (200, 8, 3), (2, 700, 2)])
def test_unpermute_over_several_strips_and_windows(tokens, k, width, dtype):
    arguments = {
        "permuted_tokens": randn(tokens * k - 1, width, dtype=dtype),
        "sorted_indices": torch.randperm(tokens * k),
        "probs": randn(tokens, k),
    }
    check(npu_moe_token_unpermute, unpermute_oracle, arguments)


@pytest.mark.builtins
def test_rows_that_no_slot_has_get_a_gradient_of_zero():
    arguments = {"permuted_tokens": randn(9, 5), "sorted_indices": torch.tensor([8, 0, 3, 5]), "probs": randn(2, 2)}
    check(npu_moe_token_unpermute, unpermute_oracle, arguments)


@both(npu_moe_token_unpermute)
def test_a_dropped_slot_adds_nothing_whatever_its_weight(function):
    probs = lay_out(torch.tensor([[2.0, math.nan], [math.inf, 3.0]]))
    y = function(lay_out(torch.tensor([[1.0], [10.0]])), lay_out(torch.tensor([1, 2, 3, 0])), probs)
    assert y.cpu().tolist() == [[20], [3]]


def test_constant_probs_do_not_keep_the_permuted_rows():
    permuted, sizes = lay_out(randn(6, 100)).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        y = npu_moe_token_unpermute(permuted, lay_out(torch.arange(6)), lay_out(torch.full((3, 2), 0.5)))
    assert max(sizes) == 6
    assert torch.autograd.grad(y, permuted, lay_out(torch.ones(3, 100)))[0].cpu().eq(0.5).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_there_and_back(dtype):
    tokens = lay_out(randn(6, 10, dtype=dtype))
    permuted, rows = npu_moe_token_permute(tokens, lay_out(torch.randint(4, (6, 2))))
    back = npu_moe_token_unpermute(permuted, rows, lay_out(torch.full((6, 2), 0.5)), False, torch.Size([2, 3, 10]))
    assert_same([back], [tokens.view(2, 3, 10)])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, i: npu_moe_token_permute(x, i, padded_mode=True), ValueError, "padded_mode is not supported"),
        (lambda x, i: npu_moe_token_permute(x, i[:2]), ValueError, r"indices must have shape \[4, K\], got \[2, 1\]"),
        (lambda x, i: npu_moe_token_permute(x, i[:, None, None]), ValueError, r"shape \[T,K\] or \[T\], got"),
        (lambda x, i: npu_moe_token_permute(x, x), TypeError, "indices must be int32 or int64, got float32"),
        (lambda x, i: npu_moe_token_permute(x, i, 2.0), TypeError, "num_out_tokens must be an integer, got float"),
        (lambda x, i: moe_permute(x, i, 0), ValueError, "moe_permute: num_experts must be above zero, got 0"),
        (lambda x, i: moe_permute(x, i, 2049), RuntimeError, "the kernels take num_experts up to 2048"),
        (lambda x, i: npu_moe_token_unpermute(x, i, padded_mode=True), ValueError, "padded_mode is not supported"),
        (lambda x, i: npu_moe_token_unpermute(x, i, x), ValueError, r"each of the 4 sorted_indices, got \[4, 3\]"),
        (lambda x, i: npu_moe_token_unpermute(x, i, restore_shape=[2, 3]), ValueError, r"\[4, 3\], got \[2, 3\]"),
        (lambda x, i: npu_moe_token_unpermute(x, i, restore_shape=[-4, -3]), ValueError, r"got \[-4, -3\]"),
        (lambda x, i: npu_moe_token_unpermute(x, i, restore_shape=[4.0, 3]), TypeError, "restore_shape must be an int"),
        (lambda x, i: npu_moe_token_unpermute(x, i, restore_shape=12), TypeError, "sequence of sizes, got int"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(lay_out(randn(4, 3)), lay_out(torch.arange(4)))


@on_cpu
@both(npu_moe_token_permute)
def test_an_id_too_large_to_sort_raises(function):
    with pytest.raises(ValueError, match="npu_moe_token_permute: indices must be below 16777215, got 16777215"):
        function(randn(2, 3), torch.tensor([0, 2**24 - 1]))


@on_cpu
@both(npu_moe_token_unpermute)
@pytest.mark.parametrize("row", [-1, 3])
def test_a_row_that_no_permute_gives_raises(function, row):
    with pytest.raises(ValueError, match=f"sorted_indices must be rows below 3, got {row}"):
        function(randn(2, 3), torch.tensor([0, row, 1]))


@on_cpu
def test_a_row_taken_twice_has_a_result_and_no_gradient():
    y = npu_moe_token_unpermute(torch.eye(2, requires_grad=True), torch.tensor([1, 1]))
    assert y.tolist() == [[0, 1], [0, 1]]
    with pytest.raises(ValueError, match="sorted_indices must be distinct, got 1 twice"):
        y.sum().backward()


def test_the_kernel_stays_inside_the_matrix_whatever_the_rows_are():
    rows = lay_out(torch.tensor([[1, 2**40], [-(2**40), 2]]))
    assert torch.ops.mindspeed_ops.moe_permute_backward(lay_out(torch.eye(2)), rows).cpu().tolist() == [[0, 1], [0, 0]]


@pytest.mark.parametrize(("end", "index_type"), [(1024, torch.int32), (3000, torch.int64), (2**24 - 1, torch.int32)])
def test_more_chunks_than_a_search_would_serve(end, index_type):
    indices = torch.randint(-1, end, (50_000, 4), dtype=index_type)
    # These chunks have no large id, and go by their bins.
    indices[:2000] %= 1000
    tokens = randn(50_000, 2, dtype=torch.bfloat16)
    permuted, rows = npu_moe_token_permute(lay_out(tokens), lay_out(indices))
    keys, order = indices.flatten().masked_fill(indices.flatten() < 0, 2**24).sort(stable=True)
    assert_same([rows, permuted], [order.argsort().int(), tokens[order // 4] * (keys < 2**24)[:, None]])


@on_cpu
@pytest.mark.parametrize("end", [2048, 2**24 - 1])
def test_the_estimate_is_linear_in_the_tokens_with_large_ids(end):
    def estimate(tokens):
        with sim.checked(False), sim.profile() as profile:
            npu_moe_token_permute(torch.ones(tokens, 16).bfloat16(), torch.randint(end, (tokens, 8)))
        return profile.estimated_us

    assert estimate(60_000) < 12 * estimate(6000)
