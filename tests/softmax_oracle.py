"""Log-probabilities and divergences in float64, from whole logits, and what their tests share."""

import pytest
import torch
from harness import lay_out, randn, rms

from mindspeed_ops import reference


def with_reference(function):
    forced = pytest.param(getattr(reference, function.__name__), id="reference", marks=pytest.mark.builtins)
    return pytest.mark.parametrize("function", [pytest.param(function, id="kernel"), forced])


def head_of(leading, width, classes, dtype=torch.bfloat16):
    """Its logits have a deviation of 2."""
    return randn(*leading, width, dtype=dtype), (2 * randn(classes, width) / width**0.5).to(dtype)


def labels_of(shape, classes):
    return torch.randint(classes, shape).masked_fill(torch.rand(shape) < 0.2, -100)


def logits_of(hidden, weight, bias=None, logit_scale=1.0, softcap=0.0):
    u = logit_scale * (torch.einsum("...h,vh->...v", hidden, weight) + (0 if bias is None else bias))
    return softcap * torch.tanh(u / softcap) if softcap else u


def entropy_of(log_p):
    return -(log_p.exp() * log_p.masked_fill(log_p == -torch.inf, 0)).sum(-1)


def log_probs(logits, labels, temperature=1.0):
    """With all three statistics."""
    z = logits / temperature
    log_p, picks = z.log_softmax(-1), labels.long().view(*z.shape[:-1], -1)
    counts = (picks >= 0).any(-1)
    picked = log_p.gather(-1, picks.clamp(min=0)).masked_fill(picks < 0, 0).view(labels.shape)
    statistics = z.mean(-1), (2 * log_p).logsumexp(-1), z.argmax(-1)
    return picked, *(each.masked_fill(~counts, 0) for each in (entropy_of(log_p), *(s.detach() for s in statistics)))


def divergence(logits, teacher_logits, beta, temperature=1.0):
    log_p, log_q = ((each / temperature).log_softmax(-1) for each in (logits, teacher_logits))

    def kl(log_a, log_b):
        return (log_a.exp() * (log_a - log_b).masked_fill(log_a == -torch.inf, 0)).sum(-1)

    log_m = ((1 - beta) * log_p.exp() + beta * log_q.exp() + 1e-300).log()
    mixed = beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)
    return {0: kl(log_q, log_p), 1: kl(log_p, log_q)}.get(beta, mixed), entropy_of(log_p).detach()


def assert_gradient(got, exact, dtype):
    """The logits' gradient is rounded to `dtype` for the cube, so an element errs by a part of its terms' size."""
    error = (got.cpu().double() - exact).abs()
    assert rms(error) <= 2 * rms(exact.to(dtype).double() - exact)
    assert (error <= 2 * torch.finfo(dtype).eps * exact.abs().amax(-1, keepdim=True) + 1e-4 * rms(exact)).all()


def assert_within(got, exact, tolerance):
    assert got.shape == exact.shape
    assert rms(got.detach().cpu().double() - exact) <= tolerance * rms(exact)


def step(function, leaves, upstream, layout="contiguous"):
    """The results, and then each leaf's gradient. An upstream of None leaves its result unused."""
    leaves = [(leaf.clone() if leaf.dtype == torch.float64 else lay_out(leaf, layout)) for leaf in leaves]
    results = function(*(leaf.requires_grad_() for leaf in leaves))
    used = [(result, g) for result, g in zip(results, upstream, strict=False) if g is not None]
    seeds = [g.double() if result.dtype == torch.float64 else lay_out(g, layout) for result, g in used]
    gradients = torch.autograd.grad([result for result, _ in used], leaves, seeds)
    return [result.detach().cpu() for result in results], [gradient.cpu() for gradient in gradients]
