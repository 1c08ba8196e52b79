"""Pairs a model's tensors with a checkpoint's."""

import difflib
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from outsize.checkpoint.conversion import converted
from outsize.checkpoint.folder import Checkpoint
from outsize.checkpoint.layout import Layout
from outsize.checkpoint.scales import require_scales
from outsize.checkpoint.source import View, join
from outsize.errors import CheckpointError

_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_MOST_NAMES_SHOWN = 8


def match(model: nn.Module, checkpoint: Checkpoint, *, strict: bool) -> dict[int, View]:
    """The stored value of each of the model's tensors, by `id`. Tied weights may be stored under any of their names.

    A module's extra state is under the module's `id`.
    """
    expected, stateful = _expected(model)
    checkpoint, skipped = converted(model, *unwrapped(checkpoint, expected))
    present = _present(model, expected, checkpoint)
    _require_shapes(present, checkpoint)
    require_scales(checkpoint, present.__contains__, "Build the model for FP8, with its scales under these names.")
    found = {id(tensor): _laid_out_like(tensor, checkpoint[name]) for name, tensor in present.items()}

    missing = [name for name, tensor in expected.items() if id(tensor) not in found]
    if strict:
        _require_names(missing, [name for name in checkpoint if name not in present and name not in stateful])
    skipped += [f"{name!r}, which is not stored as a tensor" for name in stateful if name not in checkpoint]
    if skipped:
        message = f"Outsize cannot load all that load_state_dict would: {_some(skipped)}."
        if strict:
            raise CheckpointError(f"{message} Pass strict=False to load the rest.")
        warnings.warn(message, stacklevel=3)
    if empty := [repr(name) for name in missing if expected[name].is_meta]:
        warnings.warn(f"Not in the checkpoint, and still empty: {_some(empty)}.", stacklevel=3)
    return found | {id(module): checkpoint[name] for name, module in stateful.items() if name in checkpoint}


def set_extra_states(model: nn.Module, stored: Mapping[int, View]) -> dict[int, View] | None:
    """Returns the rest of what `match` found, or None if no module has extra state in it."""
    rest = dict(stored)
    states = [(module, rest.pop(id(module)).read()) for module in model.modules() if id(module) in rest]
    for module, state in states:
        module.set_extra_state(state)
    return rest if states else None


def with_nearest(name: str, candidates: Collection[str]) -> str:
    # difflib is slow, and the nearest name nearly always shares an end with this one.
    likely = [other for other in candidates if other.endswith(name[-12:]) or other.startswith(name[:-8])]
    nearest = difflib.get_close_matches(name, (likely or list(candidates))[:2000], n=1)
    return f"{name!r} (nearest: {nearest[0]!r})" if nearest else repr(name)


def _expected(model: nn.Module) -> tuple[dict[str, torch.Tensor], dict[str, nn.Module]]:
    """The tensors that `load_state_dict` would fill, and the modules that take extra state, by key."""
    tensors, stateful = {}, {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = path and f"{path}."
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                tensors[prefix + name] = tensor
        if type(module).set_extra_state is not nn.Module.set_extra_state:
            stateful[f"{prefix}_extra_state"] = module
    return tensors, stateful


def _present(model: nn.Module, expected: dict[str, torch.Tensor], checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    if not checkpoint.keys() <= expected.keys():  # the model's `state_dict` may give its tensors other names
        own = set(map(id, expected.values()))
        expected = {name: item for name, item in model.state_dict(keep_vars=True).items() if id(item) in own} | expected
    return {name: tensor for name, tensor in expected.items() if name in checkpoint}


def _require_shapes(tensors: dict[str, torch.Tensor], checkpoint: Checkpoint) -> None:
    wrong = [
        f"{name!r} is {list(checkpoint[name].layout.shape)} in the checkpoint and {list(tensor.shape)} in the model"
        for name, tensor in tensors.items()
        if checkpoint[name].layout.shape != tensor.shape
    ]
    if wrong:
        raise CheckpointError(f"The checkpoint has the wrong shapes for this model: {_some(wrong)}.")


def _require_names(missing: list[str], unexpected: list[str]) -> None:
    faults = [
        f"{label}: {_some([with_nearest(name, others) for name in names[:_MOST_NAMES_SHOWN]], len(names))}."
        for label, names, others in (("Missing", missing, unexpected), ("Unexpected", unexpected, missing))
        if names
    ]
    if faults:
        raise CheckpointError(
            f"The checkpoint does not match the model. {' '.join(faults)} Pass strict=False to load what matches."
        )


def _laid_out_like(tensor: torch.Tensor, view: View) -> View:
    """`load_state_dict` keeps the model's strides, and kernels round differently with others."""
    if (
        tensor.layout != torch.strided
        or view.layout.stride == tensor.stride()
        or not (wanted := Layout.of(tensor)).is_dense
    ):
        return view
    return View(join([View(view.source, view.layout.in_order_of(wanted))], 0), wanted.at(0))


def unwrapped(checkpoint: Checkpoint, expected: Collection[str]) -> tuple[Checkpoint, dict[str, Any]]:
    """Drops the prefixes that DistributedDataParallel and torch.compile add, from keys and module versions."""
    metadata = getattr(checkpoint, "_metadata", None)
    metadata = metadata if isinstance(metadata, dict) else {}
    for prefix in _WRAPPER_PREFIXES * 4:
        if checkpoint and all(name.startswith(prefix) and name not in expected for name in checkpoint):
            checkpoint = {name.removeprefix(prefix): view for name, view in checkpoint.items()}
            metadata = {f"{name}.".removeprefix(prefix)[:-1]: versions for name, versions in metadata.items()}
    return checkpoint, metadata


def _some(items: Sequence[str], total: int = 0) -> str:
    hidden = max(total, len(items)) - _MOST_NAMES_SHOWN
    return ", ".join(items[:_MOST_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
