"""Float64 oracles of a gated DeltaNet layer's parts, and what the decoding tests share."""

import itertools

import torch
from harness import DTYPES, as_tuple, assert_accurate, lay_out, randn
from hypothesis import strategies as st

BF16, FP16, FP32 = DTYPES
index_types = st.sampled_from([torch.int32, torch.int64])


def beside(dtype):
    return st.sampled_from([dtype, FP32])


def unit(x):
    return x / torch.sqrt(torch.einsum("...k,...k->...", x, x) + 1e-6)[..., None]


def gates(b, a, A_log, dt_bias):
    return 1 / (1 + torch.exp(-b)), -torch.exp(A_log) * torch.logaddexp(a + dt_bias, torch.zeros_like(a))


def kda_gate(g, A_log=None, dt_bias=None, lower_bound=None, output_dtype=None):
    x = g if dt_bias is None else g + dt_bias.view(g.shape[-2:])
    rate = 1 if A_log is None else A_log.flatten().exp()[:, None]
    if lower_bound is None:
        return -rate * torch.logaddexp(x, torch.zeros_like(x))
    return lower_bound * (1 + torch.tanh(rate * x / 2)) / 2


def delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
):
    """One token of one sequence at a time. For KDA, g has a value for each channel."""
    batch, length, heads, value_dim = v.shape
    key_dim = q.shape[3]
    if use_qk_l2norm_in_kernel:
        q, k = unit(q), unit(k)
    key_head = torch.arange(heads) // max(1, heads // q.shape[2])
    if cu_seqlens is None:
        spans = [(row, 0, length) for row in range(batch)]
    else:
        spans = [(0, *span) for span in itertools.pairwise(cu_seqlens.tolist())]
    o = torch.zeros_like(v)
    states = v.new_zeros(len(spans), heads, key_dim, value_dim) if initial_state is None else initial_state.clone()
    for state, (row, begin, end) in zip(states, spans, strict=True):
        for t in range(begin, end):
            key = k[row, t, key_head, None]
            state *= g[row, t].exp().reshape(heads, key_dim if g.dim() == 4 else 1, 1)
            state += key.mT @ (beta[row, t].view(-1, 1, 1) * (v[row, t, :, None] - key @ state))
            o[row, t] = (q[row, t, key_head, None] @ state)[:, 0]
    return o * (key_dim**-0.5 if scale is None else scale), states if output_final_state else None


def live_rows(pool, rows, state_indices):
    slots = range(rows) if state_indices is None else state_indices.tolist()
    return [(row, slot) for row, slot in enumerate(slots) if 0 <= slot < len(pool)]


def conv_update(x, conv_state, weight, bias=None, activation=None, state_indices=None):
    y = torch.zeros_like(x)
    if x.dim() == 3:
        for t in range(x.shape[1]):
            y[:, t] = conv_update(x[:, t], conv_state, weight, bias, activation, state_indices)
        return y
    for row, slot in live_rows(conv_state, len(x), state_indices):
        inputs = torch.cat([conv_state[slot], x[row, :, None]], dim=1)
        conv_state[slot] = inputs[:, 1:]
        z = torch.einsum("dw,wd->d", inputs[:, -len(weight) :], weight) + (0 if bias is None else bias)
        y[row] = z / (1 + torch.exp(-z)) if activation else z
    return y


def split_heads(packed, heads, key_dim, value_dim):
    """`[..., 2 * Hk * K + Hv * V]` as q, k and v."""
    keys = (packed.shape[-1] - heads * value_dim) // 2
    q, k = (packed[..., start : start + keys].unflatten(-1, (-1, key_dim)) for start in (0, keys))
    return q, k, packed[..., 2 * keys :].unflatten(-1, (heads, value_dim))


def packed_decode(state, packed_qkv, b, a, A_log, dt_bias, state_indices=None):
    beta, g = gates(b, a, A_log, dt_bias)
    tokens = [*split_heads(packed_qkv, *state.shape[1:]), g, beta]
    o = torch.zeros_like(tokens[2])
    for row, slot in live_rows(state, len(b), state_indices):
        output, final = delta_rule(*(x[None, None, row] for x in tokens), None, state[None, slot], True, True)
        o[row], state[slot] = output[0, 0], final[0]
    return o


def on_device(arguments, layout="contiguous"):
    return {name: lay_out(value, layout) if torch.is_tensor(value) else value for name, value in arguments.items()}


def in_float64(arguments):
    floats = [name for name, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()]
    return arguments | {name: arguments[name].double() for name in floats}


def check_values(function, oracle, arguments, layout="contiguous", pool=None):
    """Compares the outputs and the argument named `pool`, in which idle slots keep their bits. Nothing else changes."""
    ours, exact = on_device(arguments, layout), in_float64(arguments)
    outputs = as_tuple(function(**ours))
    for index, (got, wanted) in enumerate(zip(outputs, as_tuple(oracle(**exact)), strict=True)):
        assert (got is None) == (wanted is None)
        if got is not None:
            assert_accurate(got, wanted, f"output {index}")
    for name, value in arguments.items():
        if name == pool:
            assert_accurate(ours[name], exact[name], name)
            idle = (exact[name] == value).flatten(1).all(1)
            assert torch.equal(ours[name].cpu()[idle], value[idle]), f"an idle slot of {name} was changed"
        elif torch.is_tensor(value):
            assert torch.equal(ours[name].cpu(), value), f"{name} was changed"
    return outputs


@st.composite
def pools(draw, most_rows):
    """The rows, the slots, and state_indices with padding rows or None."""
    rows = draw(st.integers(1, most_rows))
    if draw(st.integers(0, 3)) == 0:
        return rows, rows, None
    slots = rows + draw(st.integers(0, 2))
    indices = torch.randperm(slots)[:rows].masked_fill(torch.rand(rows) < 0.25, -1)
    return rows, slots, indices.to(draw(index_types))


def conv_call(rows, slots, channels, taps=4, indices=None, dtype=BF16):
    return {
        "x": randn(rows, channels, dtype=dtype),
        "conv_state": randn(slots, channels, taps, dtype=dtype),
        "weight": randn(taps, channels, dtype=dtype),
        "bias": randn(channels, dtype=dtype),
        "activation": "silu",
        "state_indices": indices,
    }


def packed_call(rows, slots, key_heads, heads, key_dim, value_dim, indices=None, dtype=BF16):
    return {
        "state": randn(slots, heads, key_dim, value_dim),
        "packed_qkv": randn(rows, 2 * key_heads * key_dim + heads * value_dim, dtype=dtype),
        "b": randn(rows, heads, dtype=dtype),
        "a": randn(rows, heads, dtype=dtype),
        "A_log": randn(heads) - 1,
        "dt_bias": randn(heads, dtype=dtype),
        "state_indices": indices,
    }


def recurrent_call(batch, length, key_heads, heads, key_dim, value_dim, offsets=None, dtype=BF16):
    return {
        "q": randn(batch, length, key_heads, key_dim, dtype=dtype),
        "k": unit(randn(batch, length, key_heads, key_dim)).to(dtype),
        "v": randn(batch, length, heads, value_dim, dtype=dtype),
        "g": -torch.rand(batch, length, heads).square(),
        "beta": torch.rand(batch, length, heads).to(dtype),
        "initial_state": randn(batch if offsets is None else len(offsets) - 1, heads, key_dim, value_dim),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "cu_seqlens": offsets and torch.tensor(offsets),
    }


BAD_OFFSETS = [[0, 60, 40, 100], [3, 50, 100], [0, 50, 99], [0, 2**40, 100], [0, -(2**40), 100], [0, 50, 101]]


def clamped(offsets):
    """What a kernel makes of cu_seqlens for 100 tokens."""
    return torch.tensor([0, *itertools.accumulate((min(max(end, 0), 100) for end in offsets[1:-1]), max), 100])
