"""The float64 oracle of the delta rule and of KDA, and how their tests draw inputs and compare with it."""

import itertools

import torch
from harness import lay_out, randn, rms
from hypothesis import strategies as st

from mindspeed_ops.api.triton.chunk_gated_delta_rule import chunk_gated_delta_rule

BF16 = torch.bfloat16
cube_types = st.sampled_from([BF16, torch.float16])
lengths = st.lists(st.sampled_from([0, 1, 3, 17, 63, 64, 65, 130]), min_size=1, max_size=3)
# The gate's parameters get sums of dg.
LIMITS = dict.fromkeys(["g", "beta", "A_log", "dt_bias"], 2e-2)


def offsets_of(sizes, dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(sizes)], dtype=dtype)


def token_loop(
    q, k, v, g, beta, scale=None, initial_state=None, use_qk_l2norm_in_kernel=False, cu_seqlens=None, **hints
):
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    batch, tokens, heads, _ = v.shape
    key_of = torch.arange(heads) // (heads // q.shape[2])
    q, k = q[:, :, key_of] * (q.shape[3] ** -0.5 if scale is None else scale), k[:, :, key_of]
    steps = list(zip(*(x.flatten(0, 1).unbind() for x in (q, k, v, g, beta)), strict=True))
    bounds = [row * tokens for row in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    outputs, finals = [], []
    for index, (begin, end) in enumerate(itertools.pairwise(bounds)):
        state = v.new_zeros(heads, q.shape[3], v.shape[3]) if initial_state is None else initial_state[index]
        for query, key, value, gate, rate in steps[begin:end]:
            state = gate.exp().reshape(heads, -1, 1) * state
            state = state + key[:, :, None] * (rate[:, None, None] * (value[:, None] - key[:, None] @ state))
            outputs.append(query[:, None] @ state)
        finals.append(state)
    return torch.stack(outputs).view(v.shape) if outputs else v * 1, torch.stack(finals)


def draw(tokens, heads=(1, 2), dims=(32, 32), dtype=BF16, batch=1, states=0, decay=0.1):
    q, k = (torch.nn.functional.normalize(randn(batch, tokens, heads[0], dims[0]) + 0.3, dim=-1) for _ in range(2))
    arguments = {
        "q": q.to(dtype),
        "k": k.to(dtype),
        "v": randn(batch, tokens, heads[1], dims[1], dtype=dtype),
        "g": -decay * torch.rand(batch, tokens, heads[1]),
        "beta": torch.rand(batch, tokens, heads[1]).to(dtype),
    }
    return arguments | ({"initial_state": randn(states, heads[1], *dims)} if states else {})


def assert_close(got, oracle, name, limit=1e-2):
    assert got.shape == oracle.shape, name
    if oracle.numel() > 0:
        error = got.detach().cpu().double() - oracle
        assert rms(error) <= limit * rms(oracle), f"{name}: RMS error {rms(error)} of {rms(oracle)}"
        assert error.abs().max() <= 2 * limit * oracle.abs().max(), f"{name}: one is off by {error.abs().max()}"


def compare(
    arguments,
    function=chunk_gated_delta_rule,
    layout="contiguous",
    final=True,
    limit=None,
    oracle=token_loop,
    upstream_size=1,
):
    """Values and every gradient, against the token loop. Returns ours."""
    floats = [name for name, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()]
    ours = {name: lay_out(value, layout) if torch.is_tensor(value) else value for name, value in arguments.items()}
    exact = arguments | {name: arguments[name].double() for name in floats}
    leaves, exact_leaves = ([side[name].requires_grad_() for name in floats] for side in (ours, exact))
    o, state = function(**ours, output_final_state=final)
    assert o.dtype == arguments["v"].dtype and (state.dtype == torch.float32 if final else state is None)
    outputs, expected = [o, state][: 1 + final], oracle(**exact)[: 1 + final]
    upstream = [upstream_size * randn(*output.shape, dtype=output.dtype) for output in outputs]
    results = [*outputs, *torch.autograd.grad(outputs, leaves, [lay_out(value, layout) for value in upstream])]
    loss = sum((value * weight).sum() for value, weight in zip(expected, upstream, strict=True))
    wanted = [*expected, *torch.autograd.grad(loss, exact_leaves, materialize_grads=True)]
    for name, got, value in zip(["o", "state"][: 1 + final] + floats, results, wanted, strict=True):
        assert_close(got, value.detach(), name, limit or LIMITS.get(name, 1e-2))
    for name in floats:
        assert torch.equal(ours[name].detach().cpu(), arguments[name]), f"{name} was changed"
    return results
