"""Keeps 8-bit floats together with their scales, without which they are not the weights."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import nn

from outsize.checkpoint.casting import is_fp8
from outsize.checkpoint.folder import Checkpoint
from outsize.errors import CheckpointError


def kept_in_type(model: nn.Module) -> set[int]:
    """The `id` of every 8-bit float, and of every scale beside one. A cast would drop the scaling, or round it."""
    kept = set()
    for module in model.modules():
        tensors = {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}
        if any(is_fp8(tensor.dtype) for tensor in tensors.values()):
            kept |= {id(tensor) for name, tensor in tensors.items() if is_fp8(tensor.dtype) or "scale" in name}
    return kept


def require_scales(checkpoint: Checkpoint, is_loaded: Callable[[str], bool], way_out: str) -> None:
    """Refuses to load an 8-bit float and leave all its scales behind."""
    for name, scales in _scaled({name: view.source.dtype for name, view in checkpoint.items()}):
        if is_loaded(name) and not any(map(is_loaded, scales)):
            raise CheckpointError(
                f"{name!r} is stored in FP8 and means nothing without {scales[0]!r}, for which the model has no "
                f"place. {way_out}"
            )


def require_scales_in(model: nn.Module, checkpoint: Checkpoint) -> None:
    """After a library has loaded a model. It may have renamed the modules, so only the last part of a name counts."""
    attributes = {name for module in model.modules() for name in (*module._parameters, *module._buffers)}
    way_out = "Its config needs the quantization_config that says how scales are applied."
    require_scales(checkpoint, lambda name: name.rpartition(".")[2] in attributes, way_out)


def _scaled(dtypes: Mapping[str, torch.dtype]) -> Iterator[tuple[str, list[str]]]:
    """Scales are named after their weight, or lie beside it: `weight_scale_inv`, `weight.scale`, `scale`."""
    by_stem: dict[str, list[str]] = {}
    for name in dtypes:
        stem, found, rest = name.rpartition("scale")
        if found and "." not in rest:
            by_stem.setdefault(stem.removesuffix("_").removesuffix("."), []).append(name)
    for name, dtype in dtypes.items():
        if is_fp8(dtype) and (scales := by_stem.get(name, []) + by_stem.get(name.rpartition(".")[0], [])):
            yield name, scales
