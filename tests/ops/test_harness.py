"""The accuracy check must be able to fail."""

import pytest
import torch
from harness import DTYPES, assert_accurate


def one_element_off(values):
    values = values.clone()
    values[values.abs().argmax()] *= 1.02
    return values


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "spoil",
    [
        torch.zeros_like,
        one_element_off,
        lambda values: values * (1 + 2 * torch.finfo(values.dtype).eps + 2e-5),
        lambda values: values.index_fill(0, torch.tensor(5), float("nan")),
    ],
)
def test_a_spoilt_result_fails(dtype, spoil):
    oracle = torch.randn(100_000, dtype=torch.float64)
    assert_accurate(oracle.to(dtype), oracle)
    with pytest.raises(AssertionError):
        assert_accurate(spoil(oracle.to(dtype)), oracle)


def test_fresh_memory_holds_nan():
    assert torch.empty(1000).isnan().all()
