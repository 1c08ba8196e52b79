"""Views of weights that a model keeps in its attributes. They would go on showing the memory that a weight has left."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from outsize.checkpoint.layout import Layout
from outsize.checkpoint.storageless import Storageless

_TORCHS_OWN = frozenset(vars(nn.Module()))


class KeptView(NamedTuple):
    holder: Any  # a module's attributes, or a list or dictionary among them
    key: Any
    weight: torch.Tensor
    layout: Layout  # from the weight's first element
    requires_grad: bool

    def renew(self) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            self.holder[self.key] = self.layout.over(self.weight if self.requires_grad else self.weight.detach())


def find_kept_views(model: nn.Module, weights: Sequence[torch.Tensor]) -> list[KeptView]:
    kept = [
        found for module in model.modules() for found in _tensors_in(vars(module), vars(module).keys() - _TORCHS_OWN)
    ]
    sharing: dict[int, list[torch.Tensor]] = {}
    for weight in weights if kept else ():
        if weight.layout == torch.strided:
            sharing.setdefault(_storage_of(weight), []).append(weight)
    views = []
    for holder, key, tensor in kept:
        candidates, layout = sharing.get(_storage_of(tensor), ()), Layout.of(tensor)
        for weight in () if any(tensor is weight for weight in candidates) else candidates:
            whole = Layout.of(weight)
            start = layout.offset - whole.offset
            if tensor.dtype == weight.dtype and whole.is_dense and 0 <= start <= whole.extent - layout.extent:
                views.append(KeptView(holder, key, weight, layout.at(start), tensor.requires_grad))
                break
    return views


def _tensors_in(holder: Any, keys: Any) -> Iterator[tuple[Any, Any, torch.Tensor]]:
    for key in keys:
        value = holder[key]
        if isinstance(value, torch.Tensor):
            if value.layout == torch.strided and not value.is_nested:
                yield holder, key, value
        elif type(value) in (list, dict):
            items = enumerate(value) if type(value) is list else value.items()
            yield from _tensors_in(value, [index for index, item in items if isinstance(item, torch.Tensor)])


def _storage_of(tensor: torch.Tensor) -> int:
    return id(tensor._backing) if isinstance(tensor, Storageless) else tensor.untyped_storage()._cdata
