"""Tells other libraries' patches from the code of transformers and of the frameworks around it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

import torch

from ..._core.dispatch import outside_the_graph

# What these put around a forward goes on to call it.
FRAMEWORKS = frozenset(
    {"transformers", "kernels", "torch", "accelerate", "peft", "mindspeed_ops", "builtins", "functools"}
)
MASK_MAKERS = ("create_causal_mask", "create_sliding_window_causal_mask")
FLASH_FILES = ("transformers.integrations.flash_attention", "transformers.modeling_flash_attention_utils")


def files_of(function: Any) -> Iterator[str]:
    """The module of each link in its chain of wrappers. `functools.wraps` forges `__module__`, but no globals."""
    while function is not None:
        if isinstance(function, MethodType):
            function = function.__func__
        elif isinstance(function, functools.partial):
            function = function.func
        else:
            is_plain = isinstance(function, FunctionType)
            yield function.__globals__.get("__name__", "other code") if is_plain else type(function).__module__
            function = getattr(function, "__wrapped__", None)


def owner_of(function: Any, own: Collection[str] = ()) -> str | None:
    """The package that has replaced this function, if one has. `own` names further modules or packages that may."""
    for file in files_of(function):
        package = file.partition(".")[0]
        if package not in FRAMEWORKS and file not in own and package not in own:
            return package
    return None


def watches_calls(tables: Iterable[Mapping[int, Any]]) -> bool:
    """Whether any of these hooks needs a module's call. Those of sharding only gather and free its parameters."""
    files = (next(files_of(hook)) for hooks in tables for hook in hooks.values())
    return not all(file.startswith(("torch.distributed.fsdp", "deepspeed.")) for file in files)


@outside_the_graph
def foreign_attention(implementation: str | None, model_file: str) -> str | None:
    """Says who has changed the attention that a config names. Sequence parallelism does, and may for one step only."""
    from transformers import masking_utils, modeling_utils

    name = implementation or "eager"
    # PyTorch's own context parallelism does this, so its owner would not tell.
    if name == "sdpa" and not inspect.isbuiltin(torch.nn.functional.scaled_dot_product_attention):
        return "other code has replaced scaled_dot_product_attention"
    functions = {
        f"the attention function {name!r}": modeling_utils.ALL_ATTENTION_FUNCTIONS.get(name),
        f"the mask function {name!r}": masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(name),
    }
    places = [(file, maker) for file in (model_file, masking_utils.__name__) for maker in MASK_MAKERS]
    places += [(model_file, "eager_attention_forward")] * (name == "eager")
    places += [(file, "_flash_attention_forward") for file in FLASH_FILES if "flash" in name]
    functions |= {f"{file}.{function}": getattr(sys.modules.get(file), function, None) for file, function in places}
    for place, function in functions.items():
        if owner := owner_of(function, [model_file]):
            return f"{owner} has replaced {place}"
    return None
