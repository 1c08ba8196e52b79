"""Measures the memory that the process holds on a device."""

from collections.abc import Iterable, Mapping
from typing import Any

import psutil
import torch

from outsize import accelerator
from outsize.accelerator import Device
from outsize.checkpoint.storageless import Storageless
from outsize.transfer.memory import return_free_pages

_DEEPEST_ARGUMENT = 5


def used_bytes(device: Device) -> int:
    if device != "cpu":
        return accelerator.backend().memory_reserved(device)
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)  # mapped files are code, or weights that the plan has counted


def stranded_bytes(device: Device) -> int:
    """Memory that a GPU's allocator holds for no tensor."""
    return 0 if device == "cpu" else used_bytes(device) - accelerator.backend().memory_allocated(device)


def graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def release_cached(device: Device) -> None:
    """Has the allocator give back what is free."""
    if device == "cpu":
        return_free_pages()
    else:
        accelerator.backend().empty_cache()


def carried_bytes(arguments: Iterable[Any]) -> dict[torch.device, int]:
    """The size of the tensors that a call's arguments lead to, a cache of keys and values above all."""
    sizes: dict[torch.device, int] = {}
    seen = set()
    level = list(arguments)
    for _ in range(_DEEPEST_ARGUMENT):
        below: list[Any] = []
        for value in level:
            if value is None or isinstance(value, int | float | str | type | torch.nn.Module) or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, torch.Tensor):
                if value.layout == torch.strided and not value.is_nested and not isinstance(value, Storageless):
                    sizes[value.device] = sizes.get(value.device, 0) + _bytes_touched(value)
            elif isinstance(value, list | tuple):
                below += value
            elif isinstance(value, Mapping):
                below += value.values()
            elif not callable(value):
                below += getattr(value, "__dict__", {}).values()
        level = below
    return sizes


def _bytes_touched(tensor: torch.Tensor) -> int:
    return min(tensor.nbytes, tensor.untyped_storage().nbytes()) if 0 in tensor.stride() else tensor.nbytes
