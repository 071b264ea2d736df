"""Swaps our norms and convolution into a transformers Qwen3-Next or Qwen3.5 model."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ..ops.convolution import causal_conv1d
from ..ops.norms import rms_norm, rms_norm_gated

FAMILIES = ("Qwen3Next", "Qwen3_5", "Qwen3_5Moe")
# transformers keeps its convolution in a module global that all models share, and passes a layer's keywords on to it.
# A patched layer adds this one, so the other models in the process run as before.
MARK = "mindspeed_ops_tokens"

_router_users: Counter[ModuleType] = Counter()


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    # These models store the weight less one.
    return rms_norm(x, 1.0 + module.weight.float(), module.eps)


def _rms_norm_gated(module: Any, hidden_states: Tensor, gate: Tensor) -> Any:
    activation = getattr(module, "activation", "silu")
    return rms_norm_gated(hidden_states, gate, module.weight, activation=activation, eps=module.variance_epsilon)


def _offsets_of(seq_idx: Tensor) -> Tensor:
    """cu_seqlens over the flattened batch, padded with empty sequences so that nothing waits for the device."""
    tokens = seq_idx.numel()
    starts = torch.ones_like(seq_idx, dtype=torch.bool)
    starts[:, 1:] = seq_idx[:, 1:] != seq_idx[:, :-1]
    sequence = starts.flatten().cumsum(0) - 1
    return torch.searchsorted(sequence, torch.arange(tokens + 1, device=seq_idx.device))


def _packing(keywords: dict[str, Any]) -> Tensor | None:
    for name in ("cu_seqlens", "cu_seq_lens_q"):
        if keywords.get(name) is not None:
            offsets: Tensor = keywords[name]
            return offsets
    return None if keywords.get("seq_idx") is None else _offsets_of(keywords["seq_idx"])


def _route_convolution(
    original: Callable[..., Tensor],
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    tokens = kwargs.pop(MARK, None)
    if tokens is None or args or kwargs.get("dilation", 1) != 1:
        return original(hidden_states, weight, bias, *args, **kwargs)
    x = hidden_states.transpose(1, 2)
    # Once a cache has put earlier tokens in front, the offsets no longer describe x.
    cu_seqlens = _packing(kwargs) if x.shape[1] == tokens else None
    flat = x if cu_seqlens is None else x.reshape(1, -1, x.shape[2])
    y, _ = causal_conv1d(flat, weight.t(), bias, activation=kwargs.get("activation"), cu_seqlens=cu_seqlens)
    return y.view(x.shape).transpose(1, 2)


def _mark_call(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return args, {**kwargs, MARK: (args[0] if args else kwargs["hidden_states"]).shape[1]}


@contextlib.contextmanager
def _routed(modelling: Any) -> Iterator[None]:
    if _router_users[modelling] == 0:
        modelling.causal_conv1d_fn = functools.partial(_route_convolution, modelling.causal_conv1d_fn)
    _router_users[modelling] += 1
    yield
    _router_users[modelling] -= 1
    router = modelling.causal_conv1d_fn
    if _router_users[modelling] == 0 and getattr(router, "func", None) is _route_convolution:
        modelling.causal_conv1d_fn = router.args[0]


def _forward_name(module: nn.Module) -> str:
    """accelerate's device hooks take over `forward`, and call the real one by another name."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _replace_forward(module: nn.Module, forward: Callable[..., Any], undo: contextlib.ExitStack) -> None:
    name = _forward_name(module)
    if name in vars(module):
        undo.callback(setattr, module, name, vars(module)[name])
    else:
        undo.callback(delattr, module, name)
    setattr(module, name, functools.partial(forward, module))


def _is(module: nn.Module, role: str) -> bool:
    return type(module).__name__ in [family + role for family in FAMILIES]


class Patch:
    """What `patch_transformers` changed. It also works as a context manager."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo

    def undo(self) -> None:
        """Restores the model. Calling it again does nothing."""
        self._undo.close()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_transformers(model: nn.Module) -> Patch:
    """Makes this model, and no other, run our operators. Its parameters and its state dict do not change."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch_transformers: model must be a torch.nn.Module, got {type(model).__name__}")
    norms = [(module, _rms_norm) for module in model.modules() if _is(module, "RMSNorm")]
    gated = [(module, _rms_norm_gated) for module in model.modules() if _is(module, "RMSNormGated")]
    layers = [module for module in model.modules() if _is(module, "GatedDeltaNet")]
    forwards: list[tuple[nn.Module, Callable[..., Any]]] = [*norms, *gated]
    if not forwards:
        raise ValueError(f"patch_transformers: model must be a Qwen3-Next or Qwen3.5, got {type(model).__name__}")
    if any(getattr(getattr(module, _forward_name(module)), "func", None) is ours for module, ours in forwards):
        raise ValueError("patch_transformers: model is patched already; call undo() on the earlier patch first")
    modellings = {sys.modules[type(layer).__module__] for layer in layers}
    for modelling in modellings:
        if not hasattr(modelling, "causal_conv1d_forward"):
            version = sys.modules["transformers"].__version__
            raise RuntimeError(f"patch_transformers: needs the model code of transformers 5.27, got {version}")

    undo = contextlib.ExitStack()
    for modelling in modellings:
        undo.enter_context(_routed(modelling))
    for layer in layers:
        undo.callback(layer.register_forward_pre_hook(_mark_call, with_kwargs=True).remove)
    for module, forward in forwards:
        _replace_forward(module, forward, undo)
    return Patch(undo)
