"""The parts of flash-linear-attention that DeltaNet and KDA layers use, with the signatures of fla-core 0.6.2."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import checks as check
from ..._core.device import get_available_device
from ..._core.precision import wide
from ..._core.tensors import Tensors, floats
from ...ops.linear_attention import convolution, decode, delta_rule, gates
from ...ops.norm import norms
from . import _patcher, _transformers, fla_cp, kda, short_convolution
from ._group import Group, Hook, Names, alias, is_ours

Results = tuple[Tensor, Tensor | None]
CONVOLUTION = Tensors({"x": floats("B,T,D"), "weight": floats("D,W")})
CACHED_CALLS = 4
# A module with one of these globals has chosen its function for good.
_CHOICES = (
    "fused_recurrent_gated_delta_rule",
    "torch_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "recurrent_kimi_delta_attention",
)


def fused_gdn_gate(
    g: Tensor, A_log: Tensor, dt_bias: Tensor | None = None, output_dtype: torch.dtype = torch.float32
) -> Tensor:
    decay = gates.gdn_beta_decay(g, g, A_log, torch.zeros_like(A_log) if dt_bias is None else dt_bias)[1]
    return decay.to(output_dtype)


def _gates(
    op: str,
    g: Tensor,
    beta: Tensor,
    use_gate: bool,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    use_sigmoid: bool,
    allow_neg_eigval: bool,
) -> tuple[Tensor, Tensor]:
    gates.check_beta_flags(op, use_sigmoid, allow_neg_eigval)
    gates.check_gate_flag(op, use_gate, A_log=A_log, dt_bias=dt_bias)
    if use_gate:
        if A_log is None:
            raise ValueError(f"{op}: use_gate_in_kernel needs A_log, got None")
        g = fused_gdn_gate(g, A_log, dt_bias, torch.promote_types(g.dtype, torch.float32))
    return g, wide(beta).sigmoid() * gates.sigmoid_top(allow_neg_eigval) if use_sigmoid else beta


def _with_state(rule: Callable[[Tensor | None], Results], initial_state: Tensor | None, v_first: bool) -> Results:
    """Our states have their keys first."""
    if not v_first:
        return rule(initial_state)
    o, final_state = rule(None if initial_state is None else initial_state.mT)
    return o, None if final_state is None else final_state.mT.contiguous()


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Results:
    op = "chunk_gated_delta_rule"
    refused = {
        "return_intermediate_states": False,
        "use_graph": False,
        "head_first": False,
        "gk": None,
        "gv": None,
    }
    given = {"return_intermediate_states": return_intermediate_states, "use_graph": use_graph}
    check.keywords(
        op, kwargs | given, refused, ("chunk_size", "use_gate_in_kernel", "A_log", "dt_bias", "transpose_state_layout")
    )
    gate = kwargs.get("use_gate_in_kernel", False), kwargs.get("A_log"), kwargs.get("dt_bias")
    g, beta = _gates(op, g, beta, *gate, use_beta_sigmoid_in_kernel, allow_neg_eigval)

    def rule(state: Tensor | None) -> Results:
        return delta_rule.chunk_gated_delta_rule(
            q,
            k,
            v,
            g,
            beta,
            scale,
            state,
            output_final_state,
            use_qk_l2norm_in_kernel,
            cu_seqlens,
            skip_recompute=disable_recompute,
            cp_context=cp_context,
        )

    return _with_state(rule, initial_state, state_v_first or kwargs.get("transpose_state_layout", False))


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    op = "fused_recurrent_gated_delta_rule"
    check.keywords(
        op, kwargs | {"gk": gk, "gv": gv}, {"gk": None, "gv": None, "head_first": False}, ["transpose_state_layout"]
    )
    check.rank(op, "v", v, ["B,T,Hv,V"])
    if use_gate_in_kernel and g is None:
        raise ValueError(f"{op}: use_gate_in_kernel needs g, got None")
    g, beta = v.new_zeros(v.shape[:3]) if g is None else g, v.new_ones(v.shape[:3]) if beta is None else beta
    g, beta = _gates(op, g, beta, use_gate_in_kernel, A_log, dt_bias, use_beta_sigmoid_in_kernel, allow_neg_eigval)

    def rule(state: Tensor | None) -> Results:
        return decode.fused_recurrent_gated_delta_rule(
            q, k, v, g, beta, scale, state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
        )

    return _with_state(rule, initial_state, state_v_first or kwargs.get("transpose_state_layout", False))


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    **kwargs: Any,
) -> Results:
    """x is `[B, T, D]` as for ours, and weight `[D, W]`."""
    CONVOLUTION.check("causal_conv1d", {"x": x, "weight": weight}, ())
    assert weight is not None
    return convolution.causal_conv1d(
        x,
        weight.t(),
        bias,
        residual,
        initial_state,
        activation,
        cu_seqlens,
        bool(output_final_state),
        cp_context=cp_context,
        **kwargs,
    )


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    return norms.l2norm(x, eps, output_dtype)


class FusedRMSNormGated(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check.one_of("FusedRMSNormGated", "activation", activation, norms.GATES)
        self.hidden_size, self.elementwise_affine, self.eps, self.activation = (
            hidden_size,
            elementwise_affine,
            eps,
            activation,
        )
        # transformers passes what it takes for a CUDA device's index.
        place = torch.device(get_available_device(), device) if isinstance(device, int) else device
        weight = nn.Parameter(torch.ones(hidden_size, device=place, dtype=dtype)) if elementwise_affine else None
        self.weight: nn.Parameter | None
        self.bias: nn.Parameter | None
        self.register_parameter("weight", weight)
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}, activation={self.activation}"

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, Tensor]:
        return norms.rms_norm_gated(
            x, g, self.weight, self.bias, self.activation, residual, prenorm, residual_in_fp32, self.eps
        )


def tensor_cache(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Remembers the last few results, each for the very same arguments while no tensor among them has changed."""
    calls: deque[tuple[object, Any, object]] = deque(maxlen=CACHED_CALLS)

    @functools.wraps(fn)
    def cached(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(enumerate(args)) | kwargs
        # An inference tensor does not count its changes.
        if any(isinstance(value, Tensor) and value.is_inference() for value in arguments.values()):
            return fn(*args, **kwargs)
        key = {name: (id(value), getattr(value, "_version", None)) for name, value in arguments.items()}
        for earlier, result, _ in calls:
            if earlier == key:
                return result
        result = fn(*args, **kwargs)
        # Holding the arguments keeps their ids from being used again.
        calls.append((key, result, arguments))
        return result

    return cached


def _keep_their_norm(module: ModuleType) -> None:
    """A 5.2 layer makes fla's norm on `torch.cuda.current_device()`, which raises unless CUDA has a stand-in."""
    names = vars(module)
    has_its_own = any(name.endswith("RMSNormGated") and name != "FusedRMSNormGated" for name in names)
    if names.get("FusedRMSNormGated") is FusedRMSNormGated and has_its_own and not torch.cuda.is_available():
        names["FusedRMSNormGated"] = None


def _is_model_file(name: str) -> bool:
    """MindSpeed-LLM and -MM keep copies of transformers' files."""
    return name.rpartition(".")[2].startswith("modeling_")


def _hook_for(name: str) -> Hook | None:
    if name == _patcher.MODULE:
        return functools.partial(_patcher.take_back, _MODULES)
    if _is_model_file(name):
        return lambda module, _: _keep_their_norm(module)
    return _transformers.hook_for("fla", name)


def _has_chosen(name: str, names: Names) -> bool:
    chosen = [names[key] for key in _CHOICES if key in names]
    # MindSpeed-LLM's Megatron layer has a fallback of such a name, and never looks for fla.
    asks = _is_model_file(name) or _CHOICES[0] in names
    return asks and bool(chosen) and not any(map(is_ours, chosen))


_MODULES: dict[str, Names] = {
    "fla": {"__version__": "0.6.2"},
    "fla.ops": {},
    "fla.ops.gated_delta_rule": {
        "chunk_gated_delta_rule": chunk_gated_delta_rule,
        "fused_recurrent_gated_delta_rule": fused_recurrent_gated_delta_rule,
    },
    "fla.ops.gated_delta_rule.gate": {"fused_gdn_gate": fused_gdn_gate},
    "fla.ops.kda": {"chunk_kda": kda.chunk_kda, "fused_recurrent_kda": kda.fused_recurrent_kda},
    "fla.ops.kda.gate": {"fused_kda_gate": alias(gates.fused_kda_gate)},
    "fla.modules": {"FusedRMSNormGated": FusedRMSNormGated, "ShortConvolution": short_convolution.ShortConvolution},
    "fla.modules.conv": {},
    "fla.modules.conv.triton": {},
    "fla.modules.conv.triton.ops": {"causal_conv1d_update": short_convolution.causal_conv1d_update},
    "fla.modules.convolution": {"causal_conv1d": causal_conv1d},
    "fla.modules.causal_conv1d": {"causal_conv1d": causal_conv1d},
    "fla.modules.l2norm": {"l2norm": l2norm},
    "fla.modules.norm": {},
    "fla.modules.norm.l2norm": {"l2norm": l2norm},
    "fla.utils": {"tensor_cache": tensor_cache},
    **fla_cp.MODULES,
}
GROUP = Group(
    supplies=_MODULES,
    amends={
        _patcher.MODULE: {"Patch.apply_patch": functools.partial(_patcher.sparing, _MODULES)},
        # This layer asks for fla's convolution only where fla_npu is installed.
        "mindspeed.core.ssm.gated_delta_net": {"causal_conv1d": lambda _: causal_conv1d},
    },
    hook_for=_hook_for,
    hooked_packages=("transformers",),
    has_chosen=_has_chosen,
)
