"""Stops Accelerate and diffusers from offloading a model that Outsize streams: they would read it whole to do so."""

import sys
import traceback
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from typing import Any

from torch import nn

from outsize.errors import PlanError
from outsize.planning.components import as_module
from outsize.runtime.lazy import LazyWeight

_ACCELERATES = ("cpu_offload", "disk_offload", "dispatch_model", "load_checkpoint_in_model")


def guard(model: nn.Module) -> None:
    model.register_state_dict_pre_hook(_refuse_accelerate)
    if "diffusers" in sys.modules:
        _guard_diffusers()


def unguard(module: nn.Module) -> None:
    for key in [key for key, hook in module._state_dict_pre_hooks.items() if hook is _refuse_accelerate]:
        del module._state_dict_pre_hooks[key]


def _refuse_accelerate(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    """Each of its functions asks for the state dict before it changes anything.

    They cannot be wrapped instead: callers hold them by name, and may import Accelerate at any time.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_code.co_name
        if name in _ACCELERATES and frame.f_globals.get("__name__", "").startswith("accelerate."):
            raise _refusal(module, f"Accelerate's {name}", f"Use outsize.compat.{name}")


@cache
def _guard_diffusers() -> None:
    pipeline, groups = import_module("diffusers").DiffusionPipeline, import_module("diffusers.hooks.group_offloading")
    for name in ("enable_model_cpu_offload", "enable_sequential_cpu_offload", "enable_group_offload"):
        setattr(pipeline, name, _unless_streamed(getattr(pipeline, name), name))
    groups._apply_group_offloading = _unless_streamed(groups._apply_group_offloading, "group offloading")  # type: ignore[attr-defined]


def _unless_streamed(function: Callable[..., Any], label: str) -> Callable[..., Any]:
    @wraps(function)
    def guarded(model: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(_streams, as_module(model).modules())):
            raise _refusal(model, label, "Leave that call out, and set the budget with max_memory")
        return function(model, *args, **kwargs)

    return guarded


def _streams(module: nn.Module) -> bool:
    """A pipeline's component may be wholly resident for now, and a part of a model has no guard of its own."""
    is_guarded = _refuse_accelerate in module._state_dict_pre_hooks.values()
    return is_guarded or any(isinstance(weight, LazyWeight) for weight in module._parameters.values())


def _refusal(model: Any, other: str, advice: str) -> PlanError:
    return PlanError(f"Outsize has placed this {type(model).__name__}, so {other} cannot offload it again. {advice}.")
