import itertools

import pytest
import torch
from harness import DEVICE, assert_accurate, assert_same, check, lay_out, layouts, randn
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_ops import npu_gmm, npu_gmm_v2, npu_groupmatmul_add_fp32, reference

HALF = torch.bfloat16
cube_types = st.sampled_from([torch.bfloat16, torch.float16])
group_counts = st.lists(st.sampled_from([0, 1, 5, 17, 140]), min_size=1, max_size=4)
REFERENCES = [
    pytest.param(f, id=f"reference {f.__name__}", marks=pytest.mark.builtins)
    for f in (reference.npu_gmm, reference.npu_gmm_v2)
]
every_form = pytest.mark.parametrize("function", [npu_gmm, npu_gmm_v2, *REFERENCES])


def groups_for(function, counts):
    return list(counts if function.__name__.endswith("v2") else itertools.accumulate(counts))


def membership(counts, rows):
    """[rows, groups], 1 where a row is in a group."""
    owners = [group for group, count in enumerate(counts) for _ in range(count)]
    owners += [-1] * (rows - len(owners))
    return (torch.tensor(owners, dtype=torch.long)[:, None] == torch.arange(len(counts))).double()


def check_product(function, counts, spare, k, n, dtype, bias_type=None, index_type=torch.int64, layout="contiguous"):
    rows = sum(counts) + spare
    member = membership(counts, rows)

    def oracle(x, weight, bias, group_list):
        y = torch.einsum("mg,mk,gkn->mn", member, x, weight)
        return y if bias is None else y + member @ bias

    arguments = {
        "x": randn(rows, k, dtype=dtype),
        "weight": randn(len(counts), k, n, dtype=dtype),
        "bias": None if bias_type is None else (k**0.5 * randn(len(counts), n)).to(bias_type),
        "group_list": torch.tensor(groups_for(function, counts), dtype=index_type),
    }
    check(function, oracle, arguments, layout)


@every_form
@settings(max_examples=12)
@given(
    counts=group_counts,
    spare=st.sampled_from([0, 3]),
    k=st.sampled_from([0, 1, 33, 64]),
    n=st.sampled_from([0, 1, 48, 270]),
    dtype=cube_types,
    index_type=st.sampled_from([torch.int32, torch.int64]),
    layout=layouts,
)
def test_against_the_oracle(function, counts, spare, k, n, dtype, index_type, layout):
    check_product(function, counts, spare, k, n, dtype, None, index_type, layout)


@pytest.mark.builtins
@every_form
@pytest.mark.parametrize("bias_type", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("counts", "spare", "n"), [([130, 0, 1, 20], 9, 50), ([2, 3], 1, 4112), ([0], 0, 8), ([], 2, 8)]
)
def test_a_bias_is_added_before_the_rounding_and_has_a_gradient(function, counts, spare, n, bias_type):
    check_product(function, counts, spare, 24, n, HALF, bias_type)


def test_a_backward_whose_first_product_is_ragged_and_whose_second_is_fetched_ahead():
    check_product(npu_gmm_v2, [140], 0, 1, 48, HALF)


@every_form
def test_the_groups_may_be_a_list_or_left_out_for_one(function):
    x, weight = lay_out(randn(9, 8, dtype=HALF)), lay_out(randn(3, 8, 16, dtype=HALF))
    for counts, given_groups in (([2, 0, 6], groups_for(function, [2, 0, 6])), ([9], None)):
        groups, matrices = lay_out(torch.tensor(groups_for(function, counts))), weight[: len(counts)]
        assert_same([function(x, matrices, group_list=given_groups)], [function(x, matrices, group_list=groups)])


def products(x, dy, counts):
    return torch.einsum("mg,mk,mn->gkn", membership(counts, len(x)), x.double(), dy.double())


@pytest.mark.parametrize(
    "function",
    [npu_groupmatmul_add_fp32, pytest.param(reference.npu_groupmatmul_add_fp32, marks=pytest.mark.builtins)],
    ids=["kernel", "reference"],
)
@settings(max_examples=12)
@given(
    counts=st.one_of(group_counts, st.just([700, 0, 900])),
    k=st.sampled_from([1, 33, 130]),
    n=st.sampled_from([1, 48, 70]),
    dtype=cube_types,
    layout=layouts,
)
def test_adding_the_products_in_place(function, counts, k, n, dtype, layout):
    x, dy, start = (
        randn(sum(counts) + 2, k, dtype=dtype),
        randn(sum(counts) + 2, n, dtype=dtype),
        randn(len(counts), k, n),
    )
    grad = lay_out(start, layout)
    assert function(lay_out(x, layout), lay_out(dy, layout), lay_out(torch.tensor(counts).cumsum(0)), grad) is None
    assert_accurate(grad, start + products(x, dy, counts))


@pytest.mark.builtins
@every_form
@pytest.mark.parametrize("has_flag", [False, True])
@pytest.mark.parametrize("x_learns", [False, True])
def test_gemm_fusion_adds_to_main_grad(function, has_flag, x_learns):
    counts, x, dy = [5, 0, 20], randn(27, 24, dtype=HALF), randn(27, 40, dtype=HALF)
    # As in Megatron, the parameter has the experts side by side, and the call takes a view of it.
    parameter = torch.nn.Parameter(lay_out(randn(24, 3 * 40, dtype=HALF)))
    parameter.main_grad = lay_out(torch.ones(24, 3 * 40))
    if has_flag:
        parameter.grad_added_to_main_grad = False
    ours, plain = (lay_out(x).requires_grad_(x_learns) for _ in range(2))
    groups = groups_for(function, counts)
    for _ in range(2):
        y = function(ours, parameter.view(3, 24, 40), group_list=groups, gemm_fusion=True, original_weight=parameter)
        y.mul_(2).backward(lay_out(dy))
    assert_accurate(parameter.main_grad.view(3, 24, 40), 1 + 4 * products(x, dy, counts))
    assert getattr(parameter, "grad_added_to_main_grad", None) is (has_flag or None)
    assert not parameter.grad.any() if has_flag else parameter.grad is None

    expected = 2 * function(plain, parameter.detach().view(3, 24, 40), group_list=groups)
    assert_same([y.detach()], [expected.detach()])
    if x_learns:
        assert_same([ours.grad], torch.autograd.grad(expected, plain, lay_out(2 * dy)))


def test_gemm_fusion_without_a_main_grad_raises():
    x, weight = lay_out(randn(4, 8, dtype=HALF)), lay_out(randn(1, 8, 8, dtype=HALF)).requires_grad_()
    with pytest.raises(ValueError, match="original_weight must have a main_grad"):
        npu_gmm(x, weight, gemm_fusion=True, original_weight=weight).backward(x)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"group_type": 2}, ValueError, "group_type is not supported, and must be 0, got 2"),
        ({"group_list": None}, TypeError, "group_list must be a tensor or a list, got NoneType"),
        ({"group_list": [1.0, 2]}, TypeError, "each of group_list must be an integer, got float"),
        ({"group_list": [4]}, ValueError, r"group_list must have shape \[2\], got \[1\]"),
        ({"gemm_fusion": True}, TypeError, "with gemm_fusion, original_weight must be a tensor, got NoneType"),
    ],
)
def test_bad_arguments(options, error, message):
    x, weight = lay_out(randn(4, 8, dtype=HALF)), lay_out(randn(2, 8, 3, dtype=HALF))
    with pytest.raises(error, match=f"npu_gmm: {message}"):
        npu_gmm(x, weight, **{"group_list": [1, 4]} | options)


@pytest.mark.skipif(DEVICE != "cpu", reason="only CPU tensors have their contents checked")
@every_form
@pytest.mark.parametrize("counts", [[3, -1], [3, 2]])
def test_groups_that_do_not_fit_raise(function, counts):
    groups = groups_for(function, counts)
    with pytest.raises(
        ValueError, match=f"{function.__name__}: group_list must .* 4 rows of x, got {groups[1]} after 3"
    ):
        function(randn(4, 8, dtype=HALF), randn(2, 8, 3, dtype=HALF), group_list=groups)


@pytest.mark.parametrize(
    ("view", "error", "message"),
    [
        (lambda grad: grad.to(HALF), TypeError, "grad must be float32, got bfloat16"),
        (lambda grad: grad[1:], ValueError, r"grad must have shape \[2, 8, 3\], or .* got \[7, 6\]"),
        (lambda grad: grad.view(2, 3, 8), ValueError, r"grad must have shape \[2, 8, 3\], or .* got \[2, 3, 8\]"),
        (lambda grad: grad.t(), ValueError, r"grad must .* got \[6, 8\] with strides \[1, 6\]"),
    ],
)
def test_a_bad_grad_stays_as_it_was(view, error, message):
    x, dy, grad = lay_out(randn(4, 8, dtype=HALF)), lay_out(randn(4, 3, dtype=HALF)), lay_out(torch.ones(8, 6))
    with pytest.raises(error, match=f"npu_groupmatmul_add_fp32: {message}"):
        npu_groupmatmul_add_fp32(x, dy, lay_out(torch.tensor([1, 4])), view(grad))
    assert grad.cpu().eq(1).all()
