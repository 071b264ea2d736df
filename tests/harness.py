"""Runs an operator beside its float64 oracle, on the device that the installed wheel serves."""

import torch
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import mindspeed_ops
from mindspeed_ops._core.samples import disagreement

DEVICE = "cpu" if mindspeed_ops.status().target in ("host", "none") else "npu"
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
LAYOUTS = ["contiguous", "offset", "padded", "strided", "transposed"]

dtypes = st.sampled_from(DTYPES)
layouts = st.sampled_from(LAYOUTS)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def lay_out(values, layout="contiguous"):
    """The same values on the device, in storage that holds NaN wherever the view does not reach."""
    if layout == "contiguous" or values.dim() == 0:
        return values.clone().to(DEVICE)
    if layout == "transposed":
        reverse = list(reversed(range(values.dim())))
        return values.permute(reverse).clone(memory_format=torch.contiguous_format).to(DEVICE).permute(reverse)
    *leading, last = values.shape
    shape, view = {
        "offset": ([values.numel() + 3], lambda whole: whole[3:].view(values.shape)),
        "padded": ([*leading, last + 5], lambda whole: whole[..., 2 : 2 + last]),
        "strided": ([*leading, 2 * last], lambda whole: whole[..., ::2]),
    }[layout]
    storage = torch.full(shape, float("nan") if values.is_floating_point() else -7, dtype=values.dtype)
    view(storage).copy_(values)
    return view(storage.to(DEVICE))


def rms(values):
    return values.square().mean().sqrt()


def assert_accurate(got, oracle, name="result"):
    """Within twice the error of rounding the oracle, or 1e-5 in float32, and no element far out."""
    assert got.shape == oracle.shape, f"{name}: shape {got.shape}, expected {oracle.shape}"
    if oracle.numel() == 0:
        return
    limits = torch.finfo(got.dtype)
    rounding = rms(oracle.to(got.dtype).double() - oracle)
    error = (got.detach().cpu().double() - oracle).abs()
    assert rms(error) <= max(2 * rounding, 1e-5 * rms(oracle)), f"{name}: RMS error {rms(error)} of {rms(oracle)}"
    worst = limits.eps * (oracle.abs() + limits.smallest_normal) + 1e-4 * rms(oracle)
    assert (error <= worst).all(), f"{name}: an element is off by {(error - worst).max()} more than allowed"


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def check(function, oracle, arguments, layout="contiguous"):
    """Compares every output and every gradient, and that no input changed. Returns the outputs."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    floats = [name for name, value in tensors.items() if value.is_floating_point()]
    ours = {**arguments, **{name: lay_out(value, layout) for name, value in tensors.items()}}
    exact = {**arguments, **{name: tensors[name].double() for name in floats}}
    for name in floats:
        ours[name].requires_grad_()
        exact[name].requires_grad_()

    outputs, expected = as_tuple(function(**ours)), as_tuple(oracle(**exact))
    tracked = []
    for index, (got, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert (got is None) == (wanted is None)
        if got is not None:
            assert_accurate(got, wanted.detach(), f"output {index}")
            assert got.requires_grad == wanted.requires_grad
            if got.requires_grad:
                tracked.append((got, wanted, randn(*got.shape, dtype=got.dtype)))

    got, wanted, upstream = zip(*tracked, strict=True)
    gradients = torch.autograd.grad(got, [ours[name] for name in floats], [lay_out(g, layout) for g in upstream])
    exact_gradients = torch.autograd.grad(
        wanted, [exact[name] for name in floats], [g.double() for g in upstream], materialize_grads=True
    )
    for name, gradient, exact_gradient in zip(floats, gradients, exact_gradients, strict=True):
        assert gradient.dtype == tensors[name].dtype
        assert_accurate(gradient, exact_gradient, f"gradient of {name}")
    for name, value in tensors.items():
        assert torch.equal(ours[name].detach().cpu(), value), f"{name} was changed"
    return outputs


def assert_agree(results, expected, tolerance=0):
    """For a kernel beside its reference."""
    assert (problem := disagreement(results, expected, tolerance)) is None, problem


def assert_same(got, expected):
    """Bit for bit, for two lists of tensors."""
    for first, second in zip(got, expected, strict=True):
        torch.testing.assert_close(first.cpu(), second.cpu(), rtol=0, atol=0)


class KernelCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "mindspeed_ops":
            self.calls.append((func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))
