"""Checkpoints that are already quantized. Their own libraries decode them, on tensors that stay recipes."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from outsize.checkpoint.casting import is_fp8
from outsize.checkpoint.folder import Checkpoint
from outsize.checkpoint.source import FileRange, View
from outsize.checkpoint.storageless import Call, Kind, aten, kind_of
from outsize.checkpoint.stored import StoredTensor
from outsize.errors import CheckpointError
from outsize.integrations.encoding import Encoding, linears_in
from outsize.integrations.saving import take_over_save_pretrained
from outsize.planning.inventory import NEEDS_POINTERS, owner_of

_PACKED = "pack-quantized"
_COMPRESSED_FORMATS = ("float-quantized", "int-quantized", "naive-quantized", _PACKED)


def format_of(config: Any, requested: Any) -> str | None:
    """The name of the checkpoint's quantized format, if it has one. Raises for one that cannot stream."""
    stored = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(decoder=True), "quantization_config", None
    )
    if not stored:
        if requested:
            raise CheckpointError(
                "Outsize cannot quantize while it loads. Leave quantization_config out, or load a quantized checkpoint."
            )
        return None
    settings = stored if isinstance(stored, dict) else stored.to_dict()
    method = _text(settings.get("quant_method"))
    if method == "fp8":
        return method
    if method != "compressed-tensors":
        raise _refusal(method)
    groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]
    formats = {_text(group.get("format") or settings.get("format")) for group in groups}
    if others := formats.difference(_COMPRESSED_FORMATS):
        raise _refusal(f"{method} ({min(others)})")
    if (status := _text(settings.get("quantization_status"))) != "compressed":  # it would requantize in every call
        raise _refusal(f"{method} ({status})")
    return f"{method} ({', '.join(sorted(formats))})"


def require_shapes(name: str, checkpoint: Checkpoint) -> None:
    if _PACKED in name and not all(view.source.is_on_disk for view in checkpoint.values()):
        raise CheckpointError(f"{name!r} keeps the shapes of its weights among them. Download the model to plan it.")


@contextmanager
def decoding_lazily(name: str) -> Iterator[None]:
    """Stops at the first weight that is decoded in memory, since all the others would follow it there."""
    try:
        with _Decoding():
            yield
    except _DecodedInMemory as stop:
        raise _refusal(name, f" Decoding this one runs {stop} on whole weights.") from None


def prepare(model: Any) -> None:
    """Does now, before the plan is made, what would otherwise surprise it in the first call."""
    if hasattr(model, "ct_decompress_hook"):
        _decompress(model)
    for module in model.modules():
        # Weights that are still FP8 go to a GPU's own kernels.
        has_fp8 = any(is_fp8(weight.dtype) for weight in module.parameters(recurse=False))
        if has_fp8 and not isinstance(module, nn.Embedding) and not hasattr(module, "quantization_scheme"):
            setattr(module, NEEDS_POINTERS, True)


def remember_encoding(model: Any, checkpoint: Checkpoint) -> None:
    """Notes the entries that weights were decoded from, so that a save writes those again."""
    quantizer = getattr(model, "hf_quantizer", None)
    decoded = {
        name: weight.recipe
        for name, weight in model.named_parameters()
        if weight.is_floating_point() and weight.itemsize > 1 and _is_encoded(weight)
    }
    if quantizer is None or (decoded and not getattr(quantizer, "use_fp8_kernel", False)):
        model._weight_conversions = None  # they decode too, which a save must not reverse; the architecture's own apply
    if quantizer is None or not decoded:  # transformers has made a dense model of it, or decoded nothing
        return
    layers = set(map(owner_of, _entries_behind(decoded, checkpoint)))
    stored = {
        key: view
        for key, view in checkpoint.items()
        if owner_of(key) in layers and ".weight" in key[len(owner_of(key)) :]
    }
    Encoding(decoded, stored, linears_in(model)).attach(model)
    take_over_save_pretrained()


def _entries_behind(weights: Checkpoint, checkpoint: Checkpoint) -> Iterator[str]:
    """Those that begin in what the weights read. Entries that were joined may have become one range of their file."""
    starts = sorted((id(part.file), part.offset, key) for key, view in checkpoint.items() for part in _ranges(view))
    for part in (part for view in weights.values() for part in _ranges(view)):
        first, last = (bisect_left(starts, (id(part.file), at)) for at in (part.offset, part.offset + part.nbytes))
        yield from (key for _, _, key in starts[first:last])


def _ranges(view: View) -> list[FileRange]:
    return [leaf for leaf in view.source.leaves() if isinstance(leaf, FileRange)]


def _decompress(model: Any) -> None:
    """Module by module: the library's function for a whole model also puts its own offloading in place."""
    from compressed_tensors.compressors import decompress_module  # type: ignore[import-untyped]

    for module in model.modules():
        if _text(getattr(module, "quantization_status", None)) == "compressed":
            decompress_module(module)
    model.hf_quantizer.compressor.remove_decompression_hook(model)


class _DecodedInMemory(BaseException):
    """transformers would note an `Exception`, and go on to the next weight."""


class _Decoding(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(op, args, kwargs or {})
        if op is aten.empty.memory_format and len(args[0]) == 3 and call.kwargs.get("device") == torch.device("cpu"):
            # Experts are copied into it one by one.
            return StoredTensor.of(View.zeros(tuple(args[0]), call.kwargs.get("dtype")))
        decodes = kind_of(op) is not Kind.LIKE and any(map(_is_encoded, call.tensors()))
        result = op(*args, **call.kwargs)
        if decodes and isinstance(result, torch.Tensor) and not (isinstance(result, StoredTensor) and result.recipe):
            raise _DecodedInMemory(op)
        return result


def _is_encoded(tensor: torch.Tensor) -> bool:
    if not isinstance(tensor, StoredTensor) or tensor.ndim < 2 or not (recipe := tensor.recipe):
        return False
    return any(leaf.dtypes[0].itemsize == 1 or leaf.dtypes[0] == torch.int32 for leaf in recipe.source.leaves())


def _text(setting: Any) -> str:
    return str(getattr(setting, "value", setting))


def _refusal(name: str, reason: str = "") -> CheckpointError:
    return CheckpointError(
        f"Outsize cannot stream a model quantized as {name!r}.{reason} Load an unquantized checkpoint, or one in "
        "block-scaled FP8 or compressed-tensors (FP8, INT8 or packed INT4)."
    )
