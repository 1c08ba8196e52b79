"""The model as its own draft, with a 4-bit copy of each linear layer.

Resident layers are copied too: the draft then reads a quarter of the bytes, and none when residents give way.
"""

import copy
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from outsize.checkpoint.layout import Layout
from outsize.integrations.drafts.drafter import Drafter, Generation, Guess, rewind
from outsize.integrations.drafts.int4 import GROUP, Int4Matrix, packed_bytes
from outsize.planning.inventory import Role, Weight, owner_of
from outsize.planning.plan import Plan
from outsize.runtime.boundaries import Crossing
from outsize.runtime.hooks import PreloadHook
from outsize.runtime.lazy import LazyWeight

# What has no copy is streamed for every guess.
_LEAST_COPIED = 3 / 4


def describe(model: nn.Module, weights: Sequence[Weight]) -> list[Weight]:
    """The copies, each under the names of its original."""
    originals = [weight for weight in weights if _can_copy(model, weight)]
    share = sum(weight.nbytes for weight in originals) / sum(w.nbytes for w in weights if w.role is not Role.TABLE)
    if share < _LEAST_COPIED:
        warnings.warn(
            f'draft="self" would not pay, so the model runs without it: only {share:.0%} of its weights are in plain '
            "linear layers, which fused experts and quantized layers are not. Name a small model as the draft.",
            stacklevel=1,
        )
        return []
    return [replace(weight, nbytes=packed_bytes(weight.shape), role=Role.FIXED) for weight in originals]


def _can_copy(model: nn.Module, weight: Weight) -> bool:
    is_plain = weight.role is Role.MATRIX and weight.itemsize > 1 and weight.preloaded_by is None
    return is_plain and min(weight.shape) >= GROUP and bool(_layers_of(model, weight))


def _layers_of(model: nn.Module, weight: Weight) -> list[nn.Module]:
    owners = (model.get_submodule(owner_of(name)) for name in weight.names if name.endswith(".weight"))
    return [owner for owner in owners if type(owner).forward in (nn.Linear.forward, Conv1D.forward)]


class _Copy(NamedTuple):
    matrix: Int4Matrix
    sample: torch.Tensor  # of the original


class CopiedDraft(Drafter):
    """It guesses on the model's own cache, so it never reads the prompt, and its errors do not add up."""

    def __init__(self, plan: Plan, model: Any) -> None:
        super().__init__(plan, model.config)
        # By module and not by name, since adapters move a layer down the tree.
        self._layers = [weakref.ref(_layers_of(model, weight)[0]) for weight, _, _ in plan.draft]
        self._copies: weakref.WeakKeyDictionary[nn.Module, _Copy] = weakref.WeakKeyDictionary()

    @torch.no_grad()
    def build(self) -> None:
        """A copy that is out of date costs only speed, so a sample is enough to notice an edit by."""
        for reference, (planned, _, _) in zip(self._layers, self.plan.draft, strict=True):
            if (layer := reference()) is None:
                continue
            weight: Any = layer.weight
            if weight.shape != planned.shape:
                self._copies.pop(layer, None)
                continue
            sample = weight[0, :GROUP].to("cpu", copy=True)
            if layer not in self._copies or not torch.equal(sample, self._copies[layer].sample):
                self._copies.pop(layer, None)  # there is no room for both
                self._copies[layer] = _Copy(_quantize(weight.t() if isinstance(layer, Conv1D) else weight), sample)
        super().build()

    def drop(self) -> None:
        super().drop()
        self._copies = weakref.WeakKeyDictionary()

    @contextmanager
    def guessing(self, generation: Generation) -> Iterator[Guess | None]:
        model, cache, cache_argument = generation
        twin, length = self._twin(model), cache.get_seq_length()
        vars(twin).pop("forward", None)  # one that was compiled or wrapped would lead to the model itself
        arguments = {cache_argument: _with_strict_windows(cache), "use_cache": True}
        try:
            yield (
                (lambda tokens: twin(input_ids=tokens[:, -1:], **arguments).logits[:, -1]) if self.is_present else None
            )
        finally:
            rewind(cache, length)

    def _twin(self, module: nn.Module) -> nn.Module:
        """The same tensors and settings, as they are now, without the program's hooks."""
        twin = object.__new__(type(module))
        vars(twin).update(
            vars(module),
            _parameters=dict(module._parameters),
            _buffers=dict(module._buffers),
            _modules={name: child if child is None else self._twin(child) for name, child in module._modules.items()},
            _forward_pre_hooks=_needed(module._forward_pre_hooks),
            _forward_hooks=_needed(module._forward_hooks),
            _compiled_call_impl=None,
        )
        if found := self._copies.get(module):
            vars(twin)["forward"] = partial(found.matrix.linear, bias=module.bias)
        return twin


def _needed(hooks: dict[int, Any]) -> dict[int, Any]:
    return {
        key: hook for key, hook in hooks.items() if isinstance(getattr(hook, "__self__", 0), Crossing | PreloadHook)
    }


def _quantize(weight: torch.Tensor) -> Int4Matrix:
    """A streamed weight is borrowed whole where it can be, so that the next ones are read meanwhile."""
    if isinstance(weight, LazyWeight):
        streamer = weight._backing.streamer
        if (route := streamer.route(weight._backing.weight, Layout.of(weight), weight.dtype)).fits:
            return streamer.lend(route, Int4Matrix)
    return Int4Matrix(weight)


def _with_strict_windows(cache: Any) -> Any:
    """Between two crops, transformers 5.17 lets a sliding layer hand out more keys than its mask has room for."""

    def update(keys: torch.Tensor, values: torch.Tensor, index: int, *args: Any, **kwargs: Any) -> Any:
        states = cache.update(keys, values, index, *args, **kwargs)
        if window := getattr(cache.layers[index], "sliding_window", None):
            return tuple(state[:, :, 1 - window - keys.shape[-2] :] for state in states)
        return states

    view = copy.copy(cache)
    view.update = update
    return view
