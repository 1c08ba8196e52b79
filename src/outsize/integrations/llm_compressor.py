"""Lets llm-compressor work on an offloaded model.

It puts compressed-tensors' own offloading around every weight, which asks for a raw pointer only to see whether the
weight has moved. And it would collect the compressed weights in memory. Neither step has a hook, so both are wrapped.
It also copies fused experts into linear layers, in memory.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import nn

from outsize.checkpoint.storageless import become, flatten
from outsize.integrations.saving import is_a
from outsize.runtime.lazy import LazyWeight

_PACKAGE = "llmcompressor"
_WEIGHTS = ("weight", "weight_packed")
_SPLIT_EXPERTS = ("llmcompressor.modeling.moe.linear_experts", "LinearExperts2D")


@cache
def expect_llm_compressor() -> None:
    """It may be imported before or after a model is loaded, and importing it here would take seconds."""
    if _PACKAGE in sys.modules:
        adapt_compressed_tensors()
    else:
        sys.meta_path.insert(0, _ImportWatcher())


class _ImportWatcher:
    def find_spec(self, name: str, *details: Any) -> None:
        if name == _PACKAGE:
            with suppress(ImportError):  # the import that is under way will say what is missing
                adapt_compressed_tensors()


@cache
def adapt_compressed_tensors() -> None:
    for module, name, wrapper in (
        ("offload.cache.cpu", "send_tensors", _send),
        ("offload.cache.device", "send_tensors", _send),
        ("compressors.base", "replace_direct_state_dict", _replace),
    ):
        functions = vars(import_module(f"compressed_tensors.{module}"))
        functions[name] = partial(wrapper, functions[name])
    nn.modules.module.register_module_module_registration_hook(_offload_split_experts)


def _offload_split_experts(parent: nn.Module, name: str, module: nn.Module) -> None:
    """As each layer's take the place of its fused ones, so that only one layer's are in memory at a time."""
    if torch.compiler.is_dynamo_compiling() or not is_a(module, *_SPLIT_EXPERTS):
        return
    fused = parent._modules.get(name)
    if offloaded := [
        weight for weight in (() if fused is None else fused.parameters()) if isinstance(weight, LazyWeight)
    ]:
        for weight in module.parameters():
            if weight.ndim == 2:
                become(weight, _beside(offloaded[0], weight))


def _send(original: Callable[..., Any], value: Any, **destination: Any) -> Any:
    if not isinstance(value, LazyWeight):
        return original(value, **destination)
    with torch.no_grad():
        moved = value.to(**destination)
    return value if moved is value else nn.Parameter(moved, value.requires_grad)


def _replace(original: Callable[..., None], module: nn.Module, state: dict[str, Any]) -> None:
    """What takes the place of an offloaded weight is offloaded too."""
    earlier = next((weight for name in _WEIGHTS if isinstance(weight := getattr(module, name, None), LazyWeight)), None)
    if earlier is not None:
        state = state | {name: _beside(earlier, state[name]) for name in _WEIGHTS if name in state}
    original(module, state)


def _beside(earlier: LazyWeight, value: torch.Tensor) -> torch.Tensor:
    elements, layout = flatten(value)
    return earlier._backing.with_source(earlier._backing.store(elements)).view(layout, elements.dtype)
