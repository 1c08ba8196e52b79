"""Lets a model's own loading code rename and convert a checkpoint, as it would in `load_state_dict`."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from outsize.checkpoint.folder import Checkpoint
from outsize.checkpoint.stored import StoredTensor, snapshot_of
from outsize.errors import CheckpointError

_PLAIN = nn.Module._load_from_state_dict


class _WithoutOperators(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(op)


def converted(model: nn.Module, checkpoint: Checkpoint, metadata: Mapping[str, Any]) -> tuple[Checkpoint, list[str]]:
    """The checkpoint as the modules would copy it, and the names of the loading code that cannot be honoured."""
    result: Checkpoint = {}
    skipped = []

    def descend(module: nn.Module, prefix: str, views: Checkpoint) -> None:
        if module._load_state_dict_post_hooks:
            skipped.append(f"a load_state_dict post hook of {type(module).__name__}")
        if _converts(module):
            state = {key: StoredTensor.of(view) for key, view in views.items()}
            versions = metadata.get(prefix[:-1])
            if not _prepare(module, state, prefix, dict(versions) if isinstance(versions, dict) else {}):
                skipped.append(f"the copying in {type(module).__name__}._load_from_state_dict")
            views = {key: snapshot_of(value) for key, value in state.items() if isinstance(value, torch.Tensor)}
        children = {f"{prefix}{name}.": child for name, child in module._modules.items() if child is not None}
        shares: dict[str, Checkpoint] = {name: {} for name in children}
        for key, view in views.items():
            shares.get(key[: key.find(".", len(prefix)) + 1], result)[key] = view
        for name, child in children.items():
            descend(child, name, shares[name])

    if not any(_converts(module) or module._load_state_dict_post_hooks for module in model.modules()):
        return checkpoint, []
    descend(model, "", checkpoint)
    return result, skipped


def _converts(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks) or type(module)._load_from_state_dict is not _PLAIN


def _prepare(module: nn.Module, state: dict[str, Any], prefix: str, versions: dict[str, Any]) -> bool:
    """Runs a module's loading, but for torch's copying. Returns whether that is all that it does with tensors."""
    errors: list[str] = []
    to_copy: list[dict[str, Any]] = []

    def intercept(final: dict[str, Any], *rest: Any) -> None:
        to_copy.append(dict(final))  # an override may have passed on another dictionary
        final.clear()
        afterwards.enter_context(_WithoutOperators())

    try:
        with module._register_load_state_dict_pre_hook(intercept), ExitStack() as afterwards:
            module._load_from_state_dict(state, prefix, versions, True, [], [], errors)
        is_honoured = bool(to_copy)
    except Exception:
        if not to_copy:
            raise
        is_honoured = False  # what follows the copying needs the weights, which are not there yet
    if errors:
        raise CheckpointError(f"{type(module).__name__} {prefix[:-1]!r} refuses the checkpoint: {errors[0]}")
    if to_copy:
        state.clear()
        state.update(to_copy[0])
    return is_honoured
