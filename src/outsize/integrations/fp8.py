"""Quantizes with the compressed-tensors library, which sees a few rows at a time."""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from outsize.checkpoint.layout import Layout
from outsize.checkpoint.source import View, join
from outsize.checkpoint.spill import Spill
from outsize.checkpoint.stored import StoredTensor
from outsize.errors import OutsizeError
from outsize.transfer.conveyor import Conveyor

try:
    from compressed_tensors import quantization as library  # type: ignore[import-untyped]
    from compressed_tensors.quantization.utils import calculate_qparams  # type: ignore[import-untyped]
    from compressed_tensors.utils.match import is_match as is_match  # type: ignore[import-untyped]
    from transformers import CompressedTensorsConfig, PreTrainedModel
except ImportError as error:
    raise OutsizeError("Quantizing needs compressed-tensors: install outsize[quantize].") from error

# Each row of a weight has its own scale in these, and no data is needed to find it.
_PRESETS = {"fp8-dynamic": "FP8_DYNAMIC"}
_FORMAT = "float-quantized"
_MOST_BYTES_AT_ONCE = 1024 * 1024  # the library makes several passes, so a piece should stay in the CPU's cache


class Scheme:
    def __init__(self, name: str) -> None:
        preset = _PRESETS.get(str(name).lower().replace("_", "-"))
        if preset is None:
            raise OutsizeError(f"{name!r} is not a quantization scheme. Choose from {', '.join(map(repr, _PRESETS))}.")
        self._scheme = library.preset_name_to_scheme(preset, ["Linear"])
        self._scheme.format = _FORMAT

    def encode(
        self, name: str, weight: View, conveyor: Conveyor, spill: Spill, advance: Callable[[int], None]
    ) -> tuple[View, View]:
        """The codes and the scales, on disk."""
        shape, dtype, settings = weight.layout.shape, weight.source.dtype, self._scheme.weights
        row_bytes = shape[-1] * dtype.itemsize
        size = max(min(conveyor.chunk_bytes // 2, _MOST_BYTES_AT_ONCE) // row_bytes, 1) * row_bytes
        scales = torch.empty(weight.layout.numel // shape[-1], dtype=dtype, device="cpu")

        def codes() -> Iterator[torch.Tensor]:
            for chunk, out in zip(
                conveyor.chunks([join([weight], 0)], size), scales.split(size // row_bytes), strict=True
            ):
                rows = chunk.view(dtype).view(-1, shape[-1])
                scale, zero = calculate_qparams(rows.amin(1, keepdim=True), rows.amax(1, keepdim=True), settings)
                out.copy_(scale.flatten())
                yield library.quantize(rows, scale, zero, settings, settings.pytorch_dtype()).flatten()
                advance(len(chunk))

        return (
            View(spill.write_pieces(name, codes()), Layout.contiguous(shape)),
            View(spill.write(name, scales), Layout.contiguous((*shape[:-1], 1))),
        )

    def decode(self, codes: View, scales: View) -> View:
        """A recipe, so the codes are what is streamed."""
        return library.dequantize(StoredTensor.of(codes), StoredTensor.of(scales), args=self._scheme.weights).recipe

    def attach(self, module: nn.Linear, scales: View) -> None:
        """Leaves the module as loading the checkpoint would. It quantizes its inputs from now on."""
        library.initialize_module_for_quantization(module, self._scheme, force_zero_point=False)
        module.get_parameter("weight_scale").detach().copy_(scales.read())
        vars(module)["quantization_status"] = library.QuantizationStatus.DECOMPRESSED

    def config_for(self, model: nn.Module, ignored: Collection[str]) -> Any:
        """The library lists what is left out by a checkpoint's names, and transformers looks for the model's."""
        config = library.QuantizationConfig.from_pretrained(model, format=_FORMAT)
        config.quantization_status = library.QuantizationStatus.COMPRESSED
        config.ignore = list(dict.fromkeys([*config.ignore, *ignored]))
        return CompressedTensorsConfig.from_dict(config.model_dump())


def mark_quantized(model: Any, config: Any) -> None:
    model.config.quantization_config = config
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._is_quantized = True  # some models then call a layer whose weight they would use directly


def forget_quantization(model: Any) -> None:
    """What was decoded stays, as ordinary weights."""
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.remove_quantization_config(model)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            library.QuantizationMetadata.clear_quantization(module)
            vars(module).pop("quantization_status", None)
