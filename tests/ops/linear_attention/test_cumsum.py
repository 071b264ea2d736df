import inspect
import itertools

import pytest
import torch
from decoding import BAD_OFFSETS, BF16, FP32, check_values, clamped, index_types, on_device
from harness import DEVICE, DTYPES, dtypes, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

import mindspeed_ops
from mindspeed_ops.api.triton.cumsum import chunk_local_cumsum
from mindspeed_ops.reference import chunk_local_cumsum as reference


def oracle(g, chunk_size, reverse=False, scale=None, cu_seqlens=None, head_first=False, output_dtype=None):
    """Each chunk times a triangle of ones."""
    values = g.transpose(2 if head_first else 1, -1)
    sums = torch.zeros_like(values)
    for begin, end in itertools.pairwise([0, values.shape[-1]] if cu_seqlens is None else cu_seqlens.tolist()):
        for start in range(begin, end, chunk_size):
            size = min(chunk_size, end - start)
            ones = values.new_ones(size, size)
            sums[..., start : start + size] = values[..., start : start + size] @ (
                ones.tril() if reverse else ones.triu()
            )
    return sums.transpose(2 if head_first else 1, -1) * (1 if scale is None else scale)


@st.composite
def calls(draw):
    lengths = draw(st.lists(st.one_of(st.integers(0, 9), st.integers(10, 400)), min_size=1, max_size=4))
    packed, head_first = draw(st.booleans()), draw(st.booleans())
    batch, length = (1, sum(lengths)) if packed else (len(lengths), lengths[0])
    heads, *last = draw(st.sampled_from([(1,), (3,), (32,), (70,), (2, 1), (3, 7), (2, 64), (3, 100), (1, 257)]))
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=draw(index_types))
    return {
        "g": randn(batch, *((heads, length) if head_first else (length, heads)), *last, dtype=draw(dtypes)),
        "chunk_size": draw(st.one_of(st.integers(1, 20), st.sampled_from([64, 128, 129, 250, 2**63 - 1]))),
        "reverse": draw(st.booleans()),
        "scale": draw(st.sampled_from([None, -0.7, 2])),
        "cu_seqlens": offsets if packed else None,
        "head_first": head_first,
        "output_dtype": draw(st.sampled_from([None, *DTYPES])),
    }


@pytest.mark.parametrize("function", [chunk_local_cumsum, pytest.param(reference, marks=pytest.mark.builtins)])
@settings(max_examples=100)
@given(calls(), layouts)
def test_chunk_local_cumsum(function, arguments, layout):
    (sums,) = check_values(function, oracle, arguments, layout)
    assert sums.dtype == (arguments["output_dtype"] or arguments["g"].dtype)
    assert sums.is_contiguous()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("chunk_size", [64, 600])
def test_a_packed_batch_of_the_model(reverse, head_first, chunk_size):
    g = -torch.rand((1, 32, 4096) if head_first else (1, 4096, 32))
    options = {"reverse": reverse, "head_first": head_first, "cu_seqlens": torch.tensor([0, 175, 1024, 2764, 4096])}
    check_values(chunk_local_cumsum, oracle, {"g": g, "chunk_size": chunk_size, **options})


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0), (2, 5, 3, 0)])
def test_empty_shapes(shape, head_first):
    assert chunk_local_cumsum(lay_out(randn(*shape)), 4, head_first=head_first).shape == shape


@pytest.mark.parametrize("head_first", [False, True])
@pytest.mark.parametrize(("reverse", "spoilt"), [(False, range(21, 32)), (True, range(16, 22))])
def test_an_infinity_spoils_only_the_sums_that_hold_it(head_first, reverse, spoilt):
    g = randn(1, 50, 2)
    g[0, 21, 1] = -float("inf")
    swap = (lambda x: x.transpose(1, 2)) if head_first else (lambda x: x)
    sums = swap(chunk_local_cumsum(lay_out(swap(g)), 16, reverse, head_first=head_first).cpu())
    assert (~sums[0].isfinite()).nonzero().tolist() == [[t, 1] for t in spoilt]


def test_the_signature_that_callers_use():
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(chunk_local_cumsum).parameters.values()]
    assert chunk_local_cumsum is mindspeed_ops.chunk_local_cumsum
    assert ", ".join(map(str, parameters)) == (
        "g, chunk_size, reverse=False, scale=None, cu_seqlens=None, head_first=False, output_dtype=torch.float32, "
        "chunk_indices=None, **kwargs"
    )
    sums = chunk_local_cumsum(lay_out(torch.ones(1, 5, 1, dtype=BF16)), 2, chunk_indices=torch.zeros(3, 2))
    assert (sums.cpu().flatten().tolist(), sums.dtype) == ([1, 2, 1, 2, 1], FP32)


def test_a_backward_raises():
    sums = chunk_local_cumsum(lay_out(randn(1, 5, 2)).requires_grad_(), 4)
    with pytest.raises(RuntimeError, match="derivative for mindspeed_ops::chunk_local_cumsum is not implemented"):
        sums.backward(sums.detach())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"g": randn(5, 8)}, ValueError, r"g must have shape \[B,T,H\] or \[B,T,H,D\], got \[5, 8\]"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be above zero, got 0"),
        ({"chunk_size": 4.0}, TypeError, "chunk_size must be an integer, got float"),
        ({"scale": "2"}, TypeError, "scale must be a number, got str"),
        ({"output_dtype": torch.int32}, ValueError, "output_dtype must be one of None, .*, got torch.int32"),
        ({"cu_seqlens": torch.tensor([0, 5])}, ValueError, "with cu_seqlens, the batch must be 1"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match="chunk_local_cumsum: " + message):
        chunk_local_cumsum(**on_device({"g": randn(2, 5, 8), "chunk_size": 4} | changes))


@pytest.mark.skipif(DEVICE != "cpu", reason="only CPU tensors have their contents checked")
@pytest.mark.parametrize("offsets", BAD_OFFSETS)
@pytest.mark.parametrize("function", [chunk_local_cumsum, reference])
def test_bad_offsets_raise_on_the_cpu(function, offsets):
    with pytest.raises(ValueError, match="chunk_local_cumsum: cu_seqlens must"):
        function(randn(1, 100, 8), 16, cu_seqlens=torch.tensor(offsets))


@pytest.mark.skipif(DEVICE != "npu", reason="CPU tensors raise instead")
@pytest.mark.parametrize("offsets", BAD_OFFSETS)
def test_bad_offsets_are_clamped_on_the_npu(offsets):
    arguments = {"g": randn(1, 100, 80), "chunk_size": 16, "cu_seqlens": torch.tensor(offsets)}
    check_values(chunk_local_cumsum, lambda **call: oracle(**call | {"cu_seqlens": clamped(offsets)}), arguments)
