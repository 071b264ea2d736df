"""FP8 operands for the tests, and their exact values by PyTorch's own float8 type."""

import torch
from harness import DEVICE, lay_out

FP8 = torch.float8_e4m3fn


def random_bytes(*shape):
    return (torch.randn(shape) * 64).clamp(-448, 448).to(FP8).view(torch.uint8)


def exact(values):
    return values.view(FP8).double()


def place(values, layout="contiguous"):
    """As `lay_out`, whose filler for integers does not fit a byte."""
    if values.dtype == torch.uint8:
        return lay_out(values.view(torch.int8), layout).view(torch.uint8)
    return lay_out(values, layout)


def as_given(values, typed):
    """The device may lack the type, and then callers keep to bytes."""
    return values.view(FP8) if typed and DEVICE == "cpu" else values


def operand(*shape, rows_per_scale=1, kind="powers"):
    """Bytes `[..., rows, k]`, their scales, and what they stand for. The scales are "powers", "packed" or "any"."""
    *groups, rows, k = shape
    values, blocks = random_bytes(*shape), -(-k // 128)
    exponents = torch.randint(117, 123, (*groups, -(-rows // rows_per_scale), -(-blocks // 4) * 4))
    scales = (2.0 ** (exponents[..., :blocks] - 127)).float()
    if kind == "any":
        scales = scales * (1 + torch.rand(scales.shape))
    spread = scales.double().repeat_interleave(rows_per_scale, -2).repeat_interleave(128, -1)[..., :rows, :k]
    if kind == "packed":
        scales = sum(exponents[..., byte::4] << 8 * byte for byte in range(4)).int()
    return values, scales, exact(values) * spread
