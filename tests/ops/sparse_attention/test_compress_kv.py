import itertools

import dsa_oracle as oracle
import pytest
import torch
from harness import check, lay_out, randn

import mindspeed_ops as ops

both = pytest.mark.parametrize(
    "function", [ops.compress_kv, pytest.param(ops.reference.compress_kv, marks=pytest.mark.builtins)]
)


def inputs(lengths, ratio, channels, dtype=torch.bfloat16, spare=0, index_type=torch.int32):
    kv, gate = randn(2, sum(lengths) + spare, channels, dtype=dtype)
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=index_type)
    return {"kv": kv, "gate": gate, "position_bias": randn(ratio, channels), "cu_seqlens": offsets}


def run(arguments, overlap, function=ops.compress_kv):
    return function(**{name: lay_out(value) for name, value in arguments.items()}, overlap=overlap)


@pytest.mark.parametrize(
    ("lengths", "ratio", "channels", "overlap", "dtype", "layout"),
    [
        ([175, 3, 0, 4, 90], 4, 256, True, torch.bfloat16, "contiguous"),
        ([300, 127, 129], 128, 80, False, torch.bfloat16, "contiguous"),
        ([70, 33], 16, 128, False, torch.float16, "padded"),
        ([1] * 30 + [11, 6], 3, 26, True, torch.float32, "strided"),
        ([515], 256, 40, True, torch.float32, "contiguous"),
        ([900], 2, 7, False, torch.float32, "transposed"),
        pytest.param([175, 430], 4, 1024, True, torch.bfloat16, "contiguous", marks=pytest.mark.slow),
    ],
)
def test_values_gradients_and_offsets(lengths, ratio, channels, overlap, dtype, layout):
    arguments = inputs(lengths, ratio, channels, dtype) | {"overlap": overlap}
    check(
        lambda **given: ops.compress_kv(**given)[0], lambda **given: oracle.compress_kv(**given)[0], arguments, layout
    )
    offsets = run(inputs(lengths, ratio, 2), overlap)[1]
    assert offsets.dtype == torch.int32 and offsets.cpu().tolist() == oracle.compress_kv(**arguments)[1]


@both
@pytest.mark.parametrize("overlap", [False, True])
def test_what_is_in_no_group_may_hold_nan_and_gets_no_gradient(function, overlap):
    arguments = inputs([10, 3, 8], 4, 32, torch.float32, spare=9, index_type=torch.int64)
    unused = torch.zeros(30, 32, dtype=torch.bool)
    unused[8:13] = unused[21:] = True
    unused[4:8, :16] = unused[17:21, :16] = overlap
    leaves = [lay_out(arguments[name].masked_fill(unused, torch.nan)).requires_grad_() for name in ("kv", "gate")]
    out, offsets = function(*leaves, lay_out(arguments["position_bias"]), lay_out(arguments["cu_seqlens"]), overlap)
    torch.testing.assert_close(out.cpu(), oracle.compress_kv(**arguments, overlap=overlap)[0])
    assert offsets.dtype == torch.int64 and offsets.cpu().tolist() == [0, 2, 2, 4]
    for gradient in torch.autograd.grad(out, leaves, lay_out(randn(*out.shape))):
        assert torch.equal(gradient.cpu() == 0, unused) and gradient.cpu().isfinite().all()


def test_large_gates_and_many_empty_sequences():
    arguments = inputs([9, 14] + [0] * 3200, 4, 16, torch.float32)
    arguments["gate"] *= 200
    out, offsets = run(arguments, True)
    wanted, wanted_offsets = oracle.compress_kv(**arguments, overlap=True)
    torch.testing.assert_close(out.cpu(), wanted)
    assert offsets.cpu().tolist() == wanted_offsets


@pytest.mark.parametrize(("lengths", "channels"), [([], 8), ([3], 8), ([3, 3], 8), ([9], 0)])
def test_no_whole_group(lengths, channels):
    arguments = {
        name: lay_out(x).requires_grad_(x.is_floating_point()) for name, x in inputs(lengths, 4, channels).items()
    }
    out, _ = ops.compress_kv(**arguments)
    gradients = torch.autograd.grad(out, list(arguments.values())[:3], lay_out(randn(*out.shape, dtype=out.dtype)))
    assert out.shape == (sum(lengths) // 4, channels) and not any(result.cpu().any() for result in (out, *gradients))


@pytest.mark.parametrize("function", [ops.compress_kv, ops.reference.compress_kv])
@pytest.mark.parametrize("offsets", [[1, 9], [0, 10], [0, 6, 5, 9]])
@pytest.mark.skipif(lay_out(torch.zeros(1)).device.type != "cpu", reason="a device's offsets are not read")
def test_bad_offsets(function, offsets):
    with pytest.raises(ValueError, match="cu_seqlens must rise from 0 to at most the 9 tokens"):
        run(inputs([9], 4, 8) | {"cu_seqlens": torch.tensor(offsets)}, False, function)


def test_bad_shapes_and_limits():
    with pytest.raises(ValueError, match="with overlap the channels must be even, got 7"):
        run(inputs([9], 4, 7), True)
    with pytest.raises(ValueError, match="position_bias must have r above zero"):
        run(inputs([9], 0, 8), False)
    with pytest.raises(RuntimeError, match="the kernels take r up to 256"):
        run(inputs([9], 257, 8), False)
