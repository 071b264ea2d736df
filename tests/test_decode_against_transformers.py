"""The decoding operators beside transformers' own fallbacks, which compute in float32."""

import inspect

import pytest
import torch
from decoding import BF16, FP32, conv_call, gates, on_device, packed_call, recurrent_call, split_heads
from harness import assert_accurate, assert_same, randn
from qwen import for_each_value_head
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

import mindspeed_ops

# Unwrapped, so that no installed kernel package stands in for them.
their_update = inspect.unwrap(qwen.causal_conv1d_update or qwen.torch_causal_conv1d_update)
their_recurrent = inspect.unwrap(qwen.torch_recurrent_gated_delta_rule)

pytestmark = pytest.mark.parametrize("dtype", [BF16, FP32])


def test_causal_conv1d_update(dtype):
    call = conv_call(3, 3, 300, dtype=dtype)
    ours, state = on_device(call), call["conv_state"].float()
    for x in randn(6, 3, 300, dtype=dtype):
        y = mindspeed_ops.causal_conv1d_update(**ours | on_device({"x": x}))
        wanted = their_update(x.float()[..., None], state, call["weight"].float().t(), call["bias"].float(), "silu")
        assert_accurate(y, wanted[..., 0].double())
        assert_same([ours["conv_state"].float()], [state])


@pytest.mark.parametrize("normalise", [False, True])
def test_the_recurrent_form(dtype, normalise):
    call = recurrent_call(2, 30, 2, 4, 128, 72, dtype=dtype) | {"use_qk_l2norm_in_kernel": normalise}
    tokens = [call[name].float() for name in ("q", "k", "v", "g", "beta")]
    wanted = their_recurrent(*for_each_value_head(*tokens), call["initial_state"], True, normalise)
    for got, expected in zip(mindspeed_ops.fused_recurrent_gated_delta_rule(**on_device(call)), wanted, strict=True):
        assert_accurate(got, expected.double())


def test_the_packed_step(dtype):
    heads = (4, 128, 72)
    call = packed_call(3, 3, 2, *heads, dtype=dtype)
    ours, state = on_device(call), call["state"]
    for _ in range(6):
        token = {name: torch.randn_like(call[name]) for name in ("packed_qkv", "b", "a")}
        packed, b, a = (value.float()[:, None] for value in token.values())
        beta, g = gates(b, a, call["A_log"], call["dt_bias"])
        wanted, state = their_recurrent(*for_each_value_head(*split_heads(packed, *heads)), g, beta, state, True, True)
        assert_accurate(mindspeed_ops.gdn_packed_decode(**ours | on_device(token)), wanted[:, 0].double())
        assert_accurate(ours["state"], state.double())
