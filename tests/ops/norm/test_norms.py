import pytest
import torch
from harness import DEVICE, DTYPES, assert_accurate, assert_same, check, dtypes, lay_out, layouts, randn
from hypothesis import given
from hypothesis import strategies as st

import mindspeed_ops as ops
from mindspeed_ops import reference

BF16, FP16, FP32 = DTYPES


def normalised(x, eps):
    return x / (torch.einsum("...d,...d->...", x, x).unsqueeze(-1) / x.shape[-1] + eps).sqrt()


def affine(x, weight, bias=None):
    return x * (1 if weight is None else weight) + (0 if bias is None else bias)


def rms_norm_oracle(x, weight=None, eps=1e-6):
    return affine(normalised(x, eps), weight)


def add_norm_oracle(dtype):
    def oracle(x1, x2, gamma, beta=None, epsilon=1e-6):
        exact = x1 + x2
        x = exact + (exact.to(dtype).double() - exact).detach()
        rstd = ((x.detach() ** 2).mean(-1, keepdim=True) + epsilon) ** -0.5
        return affine(normalised(x, epsilon), gamma, beta), rstd, x

    return oracle


def gated_oracle(x, g, weight, bias=None, activation="swish", residual=None, prenorm=False, eps=1e-6, **_):
    total = x + (0 if residual is None else residual)
    y = affine(normalised(total, eps), weight, bias) * (1 if activation == "sigmoid" else g) / (1 + (-g).exp())
    return (y, total) if prenorm else y


def l2norm_oracle(x, eps=1e-6, **_):
    rstd = (torch.linalg.vector_norm(x, dim=-1) ** 2 + eps) ** -0.5
    return x * rstd[..., None], rstd.detach()


# The widths straddle a block, a repeat, the narrow and the folded row, and what fits the buffer once and twice.
widths = st.one_of(
    st.integers(3, 140),
    st.sampled_from([255, 511, 512, 513, 577, 1023, 1025, 2048, 3000, 4096]),
    st.integers(4500, 17000),
)


@st.composite
def shapes(draw):
    width = draw(widths)
    rows = draw(st.integers(1, max(2, min(3000, 300_000 // width))))
    return draw(st.sampled_from([(rows, width), (rows, width), (2, (rows + 1) // 2, width), (width,)]))


def parameter(draw, shape, dtype, optional=True):
    kind = draw(st.sampled_from([dtype, FP32, None] if optional else [dtype, FP32]))
    return None if kind is None else randn(shape[-1], dtype=kind)


@given(st.data(), shapes(), dtypes, layouts, st.sampled_from([1e-6, 0.3]))
def test_rms_norm(data, shape, dtype, layout, eps):
    arguments = {"x": randn(*shape, dtype=dtype), "weight": parameter(data.draw, shape, dtype), "eps": eps}
    (y,) = check(ops.rms_norm, rms_norm_oracle, arguments, layout)
    assert y.dtype == dtype


@given(st.data(), shapes(), dtypes, layouts)
def test_add_rms_norm_bias(data, shape, dtype, layout):
    arguments = {
        "x1": randn(*shape, dtype=dtype),
        "x2": randn(*shape, dtype=dtype),
        "gamma": parameter(data.draw, shape, dtype, optional=False),
        "beta": parameter(data.draw, shape, dtype),
    }
    y, rstd, x = check(ops.npu_add_rms_norm_bias, add_norm_oracle(dtype), arguments, layout)
    assert (y.dtype, rstd.dtype) == (dtype, FP32)
    assert_same([x], [arguments["x1"] + arguments["x2"]])


@given(
    st.data(), shapes(), dtypes, layouts, st.sampled_from(["swish", "silu", "sigmoid"]), st.booleans(), st.booleans()
)
def test_rms_norm_gated(data, shape, dtype, layout, activation, prenorm, residual_in_fp32):
    residual_dtype = data.draw(st.sampled_from([None, dtype, FP32]))
    arguments = {
        "x": randn(*shape, dtype=dtype),
        "g": (3 * randn(*shape)).to(dtype),
        "weight": parameter(data.draw, shape, dtype),
        "bias": parameter(data.draw, shape, dtype),
        "residual": residual_dtype and randn(*shape, dtype=residual_dtype),
        "activation": activation,
        "prenorm": prenorm,
        "residual_in_fp32": residual_in_fp32,
    }
    outputs = check(ops.rms_norm_gated, gated_oracle, arguments, layout)
    sum_dtype = FP32 if residual_in_fp32 else residual_dtype or dtype
    assert [output.dtype for output in outputs] == [dtype, sum_dtype][: 1 + prenorm]


@given(shapes(), dtypes, st.one_of(st.none(), dtypes), layouts)
def test_l2norm(shape, dtype, output_dtype, layout):
    arguments = {"x": randn(*shape, dtype=dtype), "output_dtype": output_dtype}
    y, rstd = check(ops.l2norm_fwd, l2norm_oracle, arguments, layout)
    assert (y.dtype, rstd.dtype) == (output_dtype or dtype, FP32)
    assert_same([ops.l2norm(lay_out(arguments["x"]), output_dtype=output_dtype)], [y])


@given(shapes(), dtypes, dtypes, layouts)
def test_l2norm_bwd(shape, dtype, dy_dtype, layout):
    y, rstd = ops.l2norm_fwd(lay_out(randn(*shape, dtype=dtype)))
    y, rstd, dy = y.cpu(), rstd.cpu(), randn(*shape, dtype=dy_dtype)
    dx = ops.l2norm_bwd(lay_out(y, layout), lay_out(rstd, layout), lay_out(dy, layout))
    projected = dy.double() - y.double() * torch.einsum("...d,...d", y.double(), dy.double())[..., None]
    assert dx.dtype == dtype
    assert_accurate(dx, projected * rstd[..., None])


def test_l2norm_bwd_is_the_gradient_of_l2norm():
    x, dy = randn(50, 128).double().requires_grad_(), randn(50, 128)
    (expected,) = torch.autograd.grad(l2norm_oracle(x)[0], x, dy.double())
    assert_accurate(ops.l2norm_bwd(*ops.l2norm_fwd(lay_out(x.detach().float())), lay_out(dy)), expected)


@pytest.mark.parametrize("shape", [(1000, 2048), (200, 7168), (100, 4096), (40000, 128), (4096, 512), (100, 20001)])
def test_model_shapes_with_several_tiles_on_each_core(shape):
    x1, x2, gamma = randn(*shape, dtype=BF16), randn(*shape, dtype=BF16), randn(shape[-1], dtype=BF16)
    check(ops.npu_add_rms_norm_bias, add_norm_oracle(BF16), {"x1": x1, "x2": x2, "gamma": gamma})
    check(ops.rms_norm_gated, gated_oracle, {"x": x1, "g": x2, "weight": gamma.float(), "bias": gamma.float()})


@pytest.mark.parametrize("width", [1, 2])
def test_rows_of_one_or_two(width):
    check(ops.rms_norm, rms_norm_oracle, {"x": randn(20000, width), "weight": randn(width), "eps": 0.5})


@pytest.mark.parametrize(("first", "second"), [(BF16, FP32), (FP32, FP16), (BF16, FP16)])
def test_mixed_types_promote_as_the_unfused_code_does(first, second):
    a, b, weight = randn(9, 200, dtype=first), randn(9, 200, dtype=second), randn(200, dtype=BF16)
    y, _, x = check(ops.npu_add_rms_norm_bias, add_norm_oracle(FP32), {"x1": a, "x2": b, "gamma": weight})
    assert y.dtype == x.dtype == FP32
    arguments = {"x": a, "g": b, "weight": weight, "residual": a.flip(0), "prenorm": True}
    assert [output.dtype for output in check(ops.rms_norm_gated, gated_oracle, arguments)] == [first, first]


@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 5000), (0, 20000)])
def test_no_rows_give_zero_weight_gradients(shape):
    arguments = {"x1": randn(*shape), "x2": randn(*shape), "gamma": randn(shape[-1]), "beta": randn(shape[-1])}
    check(ops.npu_add_rms_norm_bias, add_norm_oracle(FP32), arguments)


def test_no_columns_still_give_rstd():
    check(ops.l2norm_fwd, l2norm_oracle, {"x": randn(5, 0), "eps": 0.25})


def test_the_expanded_gradient_of_a_sum():
    x, weight = lay_out(randn(30, 70), "transposed").requires_grad_(), lay_out(randn(70)).requires_grad_()
    expanded = torch.autograd.grad(ops.rms_norm(x, weight).sum(), [x, weight])
    assert_same(
        expanded, torch.autograd.grad(ops.rms_norm(x.contiguous(), weight), [x, weight], lay_out(torch.ones(30, 70)))
    )


def test_a_gradient_on_the_sum_alone_passes_through():
    x1, x2, gamma = (lay_out(randn(*shape)).requires_grad_() for shape in [(4, 70), (4, 70), (70,)])
    upstream = lay_out(randn(4, 70))
    gradients = torch.autograd.grad(ops.npu_add_rms_norm_bias(x1, x2, gamma)[2], [x1, x2, gamma], upstream)
    assert_same(gradients, [upstream, upstream, torch.zeros(70)])


@pytest.mark.parametrize(("activation", "expected"), [("sigmoid", 0.5), ("silu", 0.0)])
def test_a_gate_of_zero(activation, expected):
    ones = lay_out(torch.ones(3, 8))
    y = ops.rms_norm_gated(ones, lay_out(torch.zeros(3, 8)), ones[0], activation=activation, eps=0)
    assert_same([y], [torch.full((3, 8), expected)])


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_saturated_gates_stay_finite(activation):
    g = torch.tensor([-500.0, -90.0, -20.0, 0.0, 1.0, 20.0, 90.0, 500.0]).repeat(4, 1)
    check(ops.rms_norm_gated, gated_oracle, {"x": randn(4, 8), "g": g, "weight": randn(8), "activation": activation})


def test_fp16_squares_do_not_overflow():
    check(ops.rms_norm, rms_norm_oracle, {"x": (10000 * randn(4, 300)).half()})


@pytest.mark.parametrize("width", [20, 700, 20000])
def test_a_nan_stays_in_its_row(width):
    x = randn(5, width)
    x[2, -1] = float("nan")
    assert ops.rms_norm(lay_out(x)).cpu().isnan().all(-1).tolist() == [False, False, True, False, False]


def test_the_torch_ops_name_is_differentiable():
    arguments = {"x1": randn(6, 96, dtype=BF16), "x2": randn(6, 96, dtype=BF16), "gamma": randn(96), "epsilon": 1e-5}
    check(torch.ops.mindspeed_ops.npu_add_rms_norm_bias, add_norm_oracle(BF16), arguments)


@pytest.mark.builtins
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_references_match_the_oracles(dtype):
    a, b, weight = randn(9, 200, dtype=dtype), randn(9, 200, dtype=dtype), randn(200)
    check(reference.rms_norm, rms_norm_oracle, {"x": a, "weight": weight})
    check(reference.l2norm_fwd, l2norm_oracle, {"x": a})
    check(reference.npu_add_rms_norm_bias, add_norm_oracle(dtype), {"x1": a, "x2": b, "gamma": weight, "beta": -weight})
    for activation in ("silu", "sigmoid"):
        arguments = {"x": a, "g": b, "weight": weight, "bias": -weight, "residual": b.flip(0), "prenorm": True}
        check(reference.rms_norm_gated, gated_oracle, {**arguments, "activation": activation})


def t(*shape, dtype=FP32):
    return torch.zeros(shape, dtype=dtype).to(DEVICE)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.rms_norm(t(2, 8), t(7)), ValueError, r"rms_norm: weight must have shape \[8\], got \[7\]"),
        (lambda: ops.rms_norm(t()), ValueError, r"rms_norm: x must have shape \[\.\.\.,D\], got \[\]"),
        (lambda: ops.rms_norm(t(2, dtype=torch.int32)), TypeError, "rms_norm: x must be bfloat16 or .*, got int32"),
        (lambda: ops.rms_norm([1.0]), TypeError, "rms_norm: x must be a tensor, got list"),
        (lambda: ops.rms_norm(t(8), t(8).to("meta")), ValueError, f"weight must be on {DEVICE}.*, got meta"),
        (lambda: ops.rms_norm(t(8), eps=-1.0), ValueError, "rms_norm: eps must be zero or more, got -1.0"),
        (lambda: ops.rms_norm(t(8), eps=None), TypeError, "rms_norm: eps must be a number, got NoneType"),
        (lambda: ops.npu_add_rms_norm_bias(t(2, 8), t(1, 8), t(8)), ValueError, r"x2 must have shape \[2, 8\], got"),
        (lambda: ops.npu_add_rms_norm_bias(t(8), t(8), None), TypeError, "gamma must be a tensor, got NoneType"),
        (lambda: ops.rms_norm_gated(t(8), t(8), t(8), activation="gelu"), ValueError, "'sigmoid', got 'gelu'"),
        (lambda: ops.l2norm(t(8), output_dtype=torch.int8), ValueError, "l2norm: output_dtype must .* got torch.int8"),
        (lambda: ops.l2norm_bwd(t(2, 8), t(2, 1), t(2, 8)), ValueError, r"rstd must have shape \[2\], got \[2, 1\]"),
        (lambda: torch.ops.mindspeed_ops.norm_forward(t(2, 8), t(2, 7)), ValueError, "residual must have shape"),
        (lambda: torch.ops.mindspeed_ops.norm_backward(t(2, 8), t(2, 8), t(3)), ValueError, "rstd must have shape"),
        (
            lambda: torch.ops.mindspeed_ops.norm_forward(t(8), t(8, dtype=BF16)),
            TypeError,
            "no kernel takes these types together: x=float32 residual=bfloat16",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
