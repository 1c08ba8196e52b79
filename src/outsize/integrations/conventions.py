"""What a checkpoint holds, by the conventions of torch, transformers and diffusers. Nothing here reads a weight."""

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from outsize.checkpoint.file import WeightFile
from outsize.checkpoint.folder import Checkpoint
from outsize.checkpoint.header import parse_object
from outsize.checkpoint.layout import Layout
from outsize.checkpoint.shards import Naming
from outsize.checkpoint.storageless import Storageless
from outsize.checkpoint.stored import StoredTensor
from outsize.errors import CheckpointError
from outsize.integrations.encoding import split_encoded
from outsize.runtime.contents import view_of

State = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Contents:
    naming: Naming
    tensors: Checkpoint
    write_config: Callable[[Path], object] = lambda folder: None
    metadata: Mapping[str, int] = field(default_factory=dict)


def of_module(model: nn.Module) -> Contents:
    """Tied weights are stored under their first name."""
    state = _checked(model.state_dict())
    first_names: dict[Hashable, str] = {}
    own = {name: tensor for name, tensor in state.items() if first_names.setdefault(identity(tensor), name) == name}
    return Contents(Naming("model"), _views(own))


def of_diffusers(model: Any, arguments: Mapping[str, Any]) -> Contents:
    """Its loader ties nothing, and wants every name."""
    naming = Naming("diffusion_pytorch_model", arguments["variant"])
    return Contents(naming, _views(_checked(model.state_dict())), model.save_config)


def of_transformers(model: Any, arguments: Mapping[str, Any]) -> Contents:
    if getattr(model, "_hf_peft_config_loaded", False):
        return _of_adapter(model, arguments)
    if arguments["variant"]:
        _require_config_can_be_shared(model, Path(arguments["save_directory"]).expanduser())
    given, ignored = arguments["state_dict"], model._keys_to_ignore_on_save or ()
    state = _checked(model.state_dict() if given is None else given)
    state = _without_ties(model, {name: tensor for name, tensor in state.items() if name not in ignored})
    tensors, encoded = split_encoded(model, _views(state))
    if arguments["save_original_format"] or encoded:
        tensors = as_originally_stored(model, tensors)
    naming, metadata = Naming("model", arguments["variant"]), {"total_parameters": model.num_parameters()}
    return Contents(naming, tensors | encoded, partial(_write_config, model), metadata)


def as_originally_stored(model: Any, tensors: Checkpoint) -> Checkpoint:
    """Undoes the renaming and fusing of transformers' loader, on recipes."""
    from transformers.core_model_loading import revert_weight_conversion

    return _views(revert_weight_conversion(model, {name: StoredTensor.of(view) for name, view in tensors.items()}))


def _require_config_can_be_shared(model: Any, folder: Path) -> None:
    """A variant replaces the main checkpoint's config. Under the wrong one, loaders mix up codes and values."""
    try:
        file = WeightFile(folder / "config.json")
        stored = parse_object(file, 0, file.size)
    except CheckpointError:  # there is no checkpoint to spoil
        return
    earlier, new = ((config.get("quantization_config") or {}) for config in (stored, model.config.to_dict()))
    if any(earlier.get(key) != new.get(key) for key in ("quant_method", "format")) and _has_main_weights(folder):
        raise CheckpointError(
            f"Variants share one config, and the checkpoint in {str(folder)!r} is not quantized as this model is. "
            "Save to another folder."
        )


def _has_main_weights(folder: Path) -> bool:
    return bool(Naming("model").found_in(folder)) or any(folder.glob("pytorch_model.bin*"))


def _of_adapter(model: Any, arguments: Mapping[str, Any]) -> Contents:
    """As in transformers, a model that has loaded an adapter saves only that."""
    active, *others = model.active_adapters()
    if others:
        raise CheckpointError("Several adapters are active. Choose one with set_adapter, and save each in turn.")
    prefix = "base_model.model." if arguments["save_peft_format"] else ""
    state = _checked(model.get_adapter_state_dict(state_dict=arguments["state_dict"]))
    tensors = {prefix + name: view for name, view in _views(state).items()}
    return Contents(Naming("adapter_model"), tensors, partial(_write_settings, model, model.peft_config[active]))


def _write_config(model: Any, folder: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    _write_settings(model, config, folder)


def _write_settings(model: Any, config: Any, folder: Path) -> None:
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _without_ties(model: Any, state: State) -> State:
    """Drops only what the config has the loader tie again. Any other name would come back random."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    state = dict(state)
    for target, source in ties.items():
        if target != source and {target, source} <= state.keys() and identity(state[target]) == identity(state[source]):
            del state[target]
    return state


def identity(tensor: torch.Tensor) -> Hashable:
    """Equal for the names of one weight, though `state_dict` gives each a tensor of its own."""
    if isinstance(tensor, Storageless):
        return id(tensor._backing), Layout.of(tensor), tensor.dtype
    if not tensor.numel():
        return id(tensor)
    return tensor.untyped_storage()._cdata, Layout.of(tensor), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def _checked(state: Mapping[str, Any]) -> State:
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or not _is_dense(value):
            raise CheckpointError(f"{name!r} is not a dense tensor, so safetensors cannot hold it.")
        if value.is_meta:
            raise CheckpointError(f"{name!r} has no value to save. Fill the model with outsize.load.")
    return dict(state)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_foreign = is_traceable_wrapper_subclass(tensor) and not isinstance(tensor, Storageless)  # such as a DTensor
    return tensor.layout == torch.strided and not tensor.is_quantized and not is_foreign


def _views(state: State) -> Checkpoint:
    return {name: view_of(tensor) for name, tensor in state.items()}
