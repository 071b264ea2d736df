"""Attention in float64 with an explicit mask, and the bounds that the kernels keep against it."""

import itertools

import torch
from harness import lay_out, randn, rms

OUTPUT_ERROR, GRADIENT_ERROR = 5e-3, 1e-2


def one_sequence(
    q,
    k,
    v,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
    s_aux=None,
    alibi_slopes=None,
    allowed=None,
):
    """For `[L, H, D]`. Returns out, and lse as `[Hq, Lq]`. `allowed` is a further mask for each key head."""
    group = q.shape[1] // k.shape[1]
    q, k, v = (x.double().transpose(0, 1) for x in (q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)))
    scores = q @ k.mT * (q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    own, key = torch.arange(q.shape[1])[:, None] + k.shape[1] - q.shape[1], torch.arange(k.shape[1])
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * (own - key).abs()
    left, right = window_size[0], 0 if causal else window_size[1]
    mask = torch.ones_like(scores, dtype=torch.bool) if allowed is None else allowed.repeat_interleave(group, 0)
    mask = mask & (key >= own - left) if left >= 0 else mask
    mask = mask & (key <= own + right) if right >= 0 else mask
    terms = scores.exp() * mask
    total = terms.sum(2) + (0 if s_aux is None else s_aux.double().exp()[:, None])
    out = (terms / torch.where(total > 0, total, 1)[..., None]) @ v
    return out.transpose(0, 1), torch.where(total > 0, total, 1).log().masked_fill(total == 0, -torch.inf)


def batched(q, k, v, **options):
    outs, lses = zip(*(one_sequence(*tensors, **options) for tensors in zip(q, k, v, strict=True)), strict=True)
    return torch.stack(outs), torch.stack(lses)


def spans(offsets):
    return [slice(*pair) for pair in itertools.pairwise(offsets.tolist())]


def blocks_allowed(chosen, keys):
    return (chosen[..., None] == torch.arange(keys) // 64).any(-2)


def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q=0, max_seqlen_k=0, topk_idx=None, **options):
    results = []
    for rows, keys in [
        *zip(spans(cu_seqlens_q), spans(cu_seqlens_k), strict=True),
        (slice(int(cu_seqlens_q[-1]), None), slice(0, 0)),
    ]:
        allowed = None if topk_idx is None else blocks_allowed(topk_idx[:, rows], keys.stop - keys.start)
        results.append(one_sequence(q[rows], k[keys], v[keys], allowed=allowed, **options))
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results], 1)


def offsets_of(lengths, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=dtype)


def packed_inputs(queries, keys, heads=(4, 2), dims=(32, 32), dtype=torch.bfloat16, spare=0):
    return {
        "q": randn(sum(queries) + spare, heads[0], dims[0], dtype=dtype),
        "k": randn(sum(keys) + spare, heads[1], dims[0], dtype=dtype),
        "v": randn(sum(keys) + spare, heads[1], dims[1], dtype=dtype),
        "cu_seqlens_q": offsets_of(queries),
        "cu_seqlens_k": offsets_of(keys),
        "max_seqlen_q": max(queries, default=0),
        "max_seqlen_k": max(keys, default=0),
    }


def assert_near(got, oracle, bound=OUTPUT_ERROR, name="out"):
    """The floor is for a result that is zero but for float32's rounding, as dq is with one key."""
    assert got.shape == oracle.shape, f"{name}: shape {got.shape}, expected {oracle.shape}"
    if oracle.numel() == 0:
        return
    error = (got.detach().cpu().double() - oracle.detach()).abs()
    assert rms(error) <= bound * rms(oracle) + 1e-5, f"{name}: RMS error {rms(error)} of {rms(oracle)}"
    assert error.max() <= 4 * bound * oracle.abs().max() + 1e-5, f"{name}: an element is off by {error.max()}"


def assert_lse(got, oracle):
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.detach().cpu().double(), oracle.detach(), rtol=1e-5, atol=1e-4)


def on_device(arguments, layout="contiguous"):
    return {name: lay_out(value, layout) if torch.is_tensor(value) else value for name, value in arguments.items()}


def check(function, oracle, arguments, layout="contiguous"):
    """Compares out, lse and the gradients. Returns out and those."""
    leaves = [name for name in ("q", "k", "v", "s_aux") if name in arguments]
    ours, exact = on_device(arguments, layout), arguments | {name: arguments[name].double() for name in leaves}
    for name in leaves:
        ours[name].requires_grad_()
        exact[name].requires_grad_()
    (out, lse, _), (wanted, wanted_lse) = function(**ours, return_attn_probs=True), oracle(**exact)
    assert out.dtype == arguments["q"].dtype
    assert_near(out, wanted)
    assert_lse(lse, wanted_lse)
    # Under a purely random gradient the terms of a sink's would cancel.
    upstream = (torch.randn(out.shape) + ("s_aux" in leaves) * 8 * wanted.detach()).to(out.dtype)
    gradients = torch.autograd.grad(out, [ours[name] for name in leaves], lay_out(upstream, layout))
    expected = torch.autograd.grad(wanted, [exact[name] for name in leaves], upstream.double(), materialize_grads=True)
    for name, gradient, exact_gradient in zip(leaves, gradients, expected, strict=True):
        assert gradient.dtype == arguments[name].dtype
        assert_near(gradient, exact_gradient, GRADIENT_ERROR, f"d{name}")
    return out.detach().cpu(), *(gradient.cpu() for gradient in gradients)
