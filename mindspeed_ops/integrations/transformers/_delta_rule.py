"""The convolution and the delta rules, called as transformers' layers call their own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..._core.context import CPContext
from ..._core.packing import Offsets
from ...ops.linear_attention.convolution import causal_conv1d
from ...ops.linear_attention.decode import causal_conv1d_update, fused_recurrent_gated_delta_rule
from ...ops.linear_attention.delta_rule import chunk_gated_delta_rule
from ._choice import needs_gradient, type_for


def _in_one_row(x: Tensor, cu_seqlens: Offsets | None) -> Tensor:
    return x if cu_seqlens is None else x.flatten(0, 1)[None]


def _keyword(offsets: Offsets | None) -> dict[str, Any]:
    return {"cp_context" if isinstance(offsets, CPContext) else "cu_seqlens": offsets}


def convolve(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cu_seq_lens_q: Offsets | None = None,
    **_: Any,
) -> Tensor:
    """hidden_states is `[B, D, T]`, and weight `[D, W]`."""
    x, offsets = hidden_states.transpose(1, 2), cu_seq_lens_q
    y = causal_conv1d(_in_one_row(x, offsets), weight.t(), bias, activation=activation, **_keyword(offsets))[0]
    return y.view(x.shape).transpose(1, 2)


def convolve_step(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """Moves the state on in place."""
    if state.dtype == x.dtype and not needs_gradient(x, state, weight, bias):
        return causal_conv1d_update(x.mT, state, weight.t(), bias, activation).mT
    inputs = torch.cat([state, x], dim=2)
    state.copy_(inputs[..., -state.shape[2] :])
    return convolve(inputs, weight, bias, activation)[..., -x.shape[2] :].to(x.dtype)


def convolve_with_cache(
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    cu_seq_lens_q: Offsets | None = None,
    **_: Any,
) -> Tensor:
    """hidden_states is `[B, D, T]`."""
    tokens, weight, bias = hidden_states.shape[2], conv1d.weight.squeeze(1), conv1d.bias
    if cache is not None:
        state = cache.get_conv_state(layer_idx, state_idx=state_idx)
        is_step = tokens == 1 and state is not None and state.dtype == hidden_states.dtype
        if (
            is_step
            and not cache.is_recording_past(layer_idx)
            and not needs_gradient(hidden_states, state, weight, bias)
        ):
            y = causal_conv1d_update(hidden_states[..., 0], state, weight.t(), bias, activation)
            cache.increase_count(layer_idx, state_idx)
            return y[..., None]
        # This puts the earlier tokens in front.
        hidden_states = cache.update_conv_state(
            hidden_states, layer_idx, state_idx=state_idx, conv_kernel_size=weight.shape[1]
        )
    y = convolve(hidden_states, weight, bias, activation, cu_seq_lens_q)
    return y if cache is None else y[..., -tokens:]


@dataclass(frozen=True)
class GatedDeltaRule:
    cube_dtype: torch.dtype | None
    skip_recompute: bool

    # transformers' names for the two forms, and our operators.
    theirs: ClassVar[tuple[str, str]] = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
    by_chunk: ClassVar[Any] = staticmethod(chunk_gated_delta_rule)
    by_token: ClassVar[Any] = staticmethod(fused_recurrent_gated_delta_rule)

    def chunked(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        chunk_size: int = 64,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        cu_seqlens: Offsets | None = None,
        cu_seq_lens_q: Offsets | None = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if initial_state is not None and needs_gradient(query, key, value, g, beta, initial_state):
            # The cache overwrites its state before the backward reads it.
            initial_state = initial_state.clone()
        offsets = cu_seq_lens_q if cu_seqlens is None else cu_seqlens
        dtype = type_for(self.by_chunk.__name__, query, self.cube_dtype)
        o, final_state = self.by_chunk(
            *(_in_one_row(x, offsets) for x in (query.to(dtype), key.to(dtype), value.to(dtype), g, beta)),
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
            **_keyword(offsets),
            chunk_size=chunk_size,
            skip_recompute=self.skip_recompute,
        )
        return o.view(value.shape).to(query.dtype), final_state

    def recurrent(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None = None,
        output_final_state: bool = False,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> Any:
        """Only a layer with a cache comes here, so the batch is not packed."""
        rule = self.chunked if needs_gradient(query, key, value, g, beta, initial_state) else self.by_token
        return rule(
            query,
            key,
            value,
            g,
            beta,
            initial_state=initial_state,
            output_final_state=output_final_state,
            use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        )
