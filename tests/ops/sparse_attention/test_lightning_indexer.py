import dsa_oracle as oracle
import pytest
import torch
from harness import lay_out, randn, rms

import mindspeed_ops as ops

both = pytest.mark.parametrize(
    "function", [ops.lightning_indexer, pytest.param(ops.reference.lightning_indexer, marks=pytest.mark.builtins)]
)


def inputs(queries, heads, dim, keys, dtype=torch.bfloat16):
    return randn(queries, heads, dim, dtype=dtype), randn(keys, dim, dtype=dtype), randn(queries, heads)


def choose(q, k, weights, topk, starts, ends, function=ops.lightning_indexer, layout="contiguous"):
    tensors = [lay_out(torch.as_tensor(x), layout) for x in (q, k, weights, starts, ends)]
    indices, scores = function(*tensors[:3], topk, *tensors[3:])
    assert (indices.dtype, scores.dtype) == (torch.int32, torch.float32)
    assert indices.shape == scores.shape == (len(q), topk)
    return indices.cpu().long(), scores.cpu()


def check(q, k, weights, topk, starts, ends, **options):
    """Rounding may swap two keys that are all but equal, so the keys are held to the scores that they should have."""
    indices, scores = choose(q, k, weights, topk, starts, ends, **options)
    for t in range(len(q)):
        first = min(max(int(starts[t]), 0), len(k))
        exact = oracle.scores_of(q[t].double(), k[first : max(int(ends[t]), 0)].double(), weights[t].double())
        count = min(len(exact), topk)
        assert (indices[t, count:] == -1).all() and (scores[t, count:] == -torch.inf).all()
        chosen, best = indices[t, :count] - first, exact.sort(descending=True).values[:count]
        assert len(chosen.unique()) == count and (chosen >= 0).all() and (scores[t, :count].diff() <= 0).all()
        for got in (scores[t, :count].double(), exact[chosen]):
            torch.testing.assert_close(got, best, rtol=1e-5, atol=1e-5 * float(rms(exact)) if count else 0)


@pytest.mark.parametrize(
    ("queries", "heads", "dim", "keys", "topk", "dtype"),
    [
        (2, 64, 128, 700, 512, torch.bfloat16),
        (3, 128, 128, 200, 64, torch.float16),
        (3, 3, 16, 7000, 2048, torch.bfloat16),
        (2, 2, 16, 9000, 4096, torch.float16),
        (101, 5, 20, 300, 37, torch.bfloat16),
        (2, 100, 7, 130, 1, torch.bfloat16),
        pytest.param(50, 64, 128, 16384, 2048, torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_the_last_queries_of_a_causal_sequence(queries, heads, dim, keys, topk, dtype):
    ends = torch.arange(keys - queries, keys, dtype=torch.int32) + 1
    check(*inputs(queries, heads, dim, keys, dtype), topk, torch.zeros_like(ends), ends)


@both
def test_ranges_are_clipped_and_unseen_keys_may_hold_nan(function):
    q, k, weights = inputs(9, 3, 16, 5000)
    k[40:1001] = k[3100:4990] = torch.nan
    starts = [-5, 4990, 1001, 7, 30, 2**40, 2500, 1003, -(2**62)]
    ends = [40, 2**40, 3100, 7, 9, 2**41, 3100, 1004, -3]
    check(q, k, weights.bfloat16(), 100, starts, ends, function=function, layout="padded")


@both
def test_a_tie_goes_to_the_lower_key(function):
    """Small whole numbers sum exactly. A negative weight times a zero gives -0, which must tie with 0."""
    q, k = torch.randint(-1, 2, (4, 2, 4)).half(), torch.randint(-1, 2, (5000, 4)).half()
    weights = torch.tensor([[1.0, 2], [-1, -1], [1, -1], [0, 0]])
    indices, _ = choose(q, k, weights, 3000, [0] * 4, [5000] * 4, function)
    for t in range(4):
        exact = oracle.scores_of(q[t].double(), k.double(), weights[t].double())
        assert torch.equal(indices[t], exact.sort(descending=True, stable=True).indices[:3000])


@both
def test_a_key_whose_score_is_nan_is_left_out(function):
    q, k, weights = inputs(1, 2, 16, 4)
    k[2] = torch.nan
    assert sorted(choose(q, k, weights, 4, [0], [4], function)[0][0].tolist()) == [-1, 0, 1, 3]


@pytest.mark.parametrize(("queries", "keys", "topk"), [(0, 9, 4), (3, 0, 4), (3, 9, 0)])
def test_nothing_to_choose(queries, keys, topk):
    check(*inputs(queries, 2, 16, keys), topk, torch.zeros(queries).int(), torch.full((queries,), 9))


@pytest.mark.parametrize(
    ("shape", "topk", "error", "message"),
    [
        ((2, 16), -1, ValueError, "topk must be zero or more"),
        ((2, 16), 4097, RuntimeError, "the kernel takes topk up to 4096"),
        ((129, 16), 4, RuntimeError, "the kernels take H up to 128"),
        ((2, 144), 4, RuntimeError, "the kernels take D up to 128"),
    ],
)
def test_bad_arguments_and_limits(shape, topk, error, message):
    with pytest.raises(error, match=message):
        choose(*inputs(1, *shape, 9), topk, [0], [9])
