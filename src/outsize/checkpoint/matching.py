"""Pairs a model's tensors with a checkpoint's."""

import difflib
import warnings
from collections.abc import Collection, Sequence

import torch

from outsize.checkpoint.folder import Checkpoint
from outsize.checkpoint.source import View
from outsize.errors import CheckpointError

_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_MOST_NAMES_SHOWN = 8


def match(model: torch.nn.Module, checkpoint: Checkpoint, *, strict: bool) -> dict[int, View]:
    """The stored value of each of the model's tensors, by `id`. Tied weights may be stored under any of their names."""
    expected = model.state_dict(keep_vars=True)
    expected = {name: tensor for name, tensor in expected.items() if isinstance(tensor, torch.Tensor)}
    checkpoint = _unwrapped(checkpoint, expected)
    present = {name: tensor for name, tensor in expected.items() if name in checkpoint}
    found = {id(tensor): checkpoint[name] for name, tensor in present.items()}

    wrong = [
        f"{name!r} is {list(checkpoint[name].layout.shape)} in the checkpoint and {list(tensor.shape)} in the model"
        for name, tensor in present.items()
        if checkpoint[name].layout.shape != tensor.shape
    ]
    if wrong:
        raise CheckpointError(f"The checkpoint has the wrong shapes for this model: {_some(wrong)}.")

    missing = [name for name, tensor in expected.items() if id(tensor) not in found]
    unexpected = [name for name in checkpoint if name not in expected]
    if strict and (missing or unexpected):
        faults = [
            f"{label}: {_some([with_nearest(name, others) for name in names[:_MOST_NAMES_SHOWN]], len(names))}."
            for label, names, others in (("Missing", missing, unexpected), ("Unexpected", unexpected, missing))
            if names
        ]
        raise CheckpointError(
            f"The checkpoint does not match the model. {' '.join(faults)} Pass strict=False to load what matches."
        )
    if empty := [repr(name) for name in missing if expected[name].is_meta]:
        warnings.warn(f"Not in the checkpoint, and still empty: {_some(empty)}.", stacklevel=3)
    return found


def with_nearest(name: str, candidates: Collection[str]) -> str:
    # difflib is slow, and the nearest name nearly always shares an end with this one.
    likely = [other for other in candidates if other.endswith(name[-12:]) or other.startswith(name[:-8])]
    nearest = difflib.get_close_matches(name, (likely or list(candidates))[:2000], n=1)
    return f"{name!r} (nearest: {nearest[0]!r})" if nearest else repr(name)


def _unwrapped(checkpoint: Checkpoint, expected: Collection[str]) -> Checkpoint:
    """Drops the prefixes that DistributedDataParallel and torch.compile add to every key."""
    for prefix in _WRAPPER_PREFIXES:
        if checkpoint and all(name.startswith(prefix) and name not in expected for name in checkpoint):
            return _unwrapped({name.removeprefix(prefix): view for name, view in checkpoint.items()}, expected)
    return checkpoint


def _some(items: Sequence[str], total: int = 0) -> str:
    hidden = max(total, len(items)) - _MOST_NAMES_SHOWN
    return ", ".join(items[:_MOST_NAMES_SHOWN]) + (f" and {hidden} more" if hidden > 0 else "")
