"""Builds a transformers model whose weights have not been read yet."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from outsize.checkpoint.stored import StoredTensor
from outsize.errors import CheckpointError, OutsizeError
from outsize.integrations.hub import HUB_ARGUMENTS, Repository

try:
    import transformers
except ImportError as error:
    raise OutsizeError("Loading a model by name needs transformers: install outsize[transformers].") from error


def build(
    name_or_dir: str | os.PathLike[str],
    model_class: Any,
    dtype: torch.dtype | None,
    kwargs: dict[str, Any],
    *,
    download: bool,
) -> Any:
    """transformers' own loader does the renaming, fusing, casting and tying, on tensors that stay recipes."""
    kwargs = dict(kwargs)
    repository = Repository.named(name_or_dir, {name: kwargs.pop(name) for name in HUB_ARGUMENTS if name in kwargs})
    variant = kwargs.pop("variant", None)
    config, kwargs = _read_config(repository, kwargs)
    model_class = _concrete_class(repository, config, model_class, kwargs)
    _refuse_quantization(config, kwargs)

    default_name = f"model.{variant}.safetensors" if variant else "model.safetensors"
    filename = getattr(config, "transformers_weights", None) or default_name
    checkpoint = repository.open(filename) if download else repository.describe(filename)
    if download and model_class.can_generate() and kwargs.get("generation_config") is None:
        kwargs["generation_config"] = _read_generation_config(repository, kwargs.pop("overrides"))
    kwargs.pop("overrides", None)

    tolerates_wrong_shapes = kwargs.pop("ignore_mismatched_sizes", False)
    state_dict = {name: StoredTensor.of(view) for name, view in checkpoint.items()}
    with _without_progress_bar():
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state_dict,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **kwargs,
        )
    if report["mismatched_keys"] and not tolerates_wrong_shapes:
        name, stored, expected = min(report["mismatched_keys"])
        raise CheckpointError(
            f"{len(report['mismatched_keys'])} weights in {repository.name!r} do not match its config: {name!r} is "
            f"{list(stored)} in the checkpoint and {list(expected)} in the model."
        )
    model.name_or_path = model.config.name_or_path = repository.name
    return model


def _read_config(repository: Repository, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, and the arguments that it did not take as settings."""
    given = kwargs.pop("config", None)
    for_loader = {
        name: kwargs.pop(name) for name in ("attn_implementation", "experts_implementation") if name in kwargs
    }
    # Stated outright, or transformers would offer to run the checkpoint's code.
    for_loader["trust_remote_code"] = bool(kwargs.pop("trust_remote_code", False))
    for_loader["overrides"] = dict(kwargs)
    if isinstance(given, transformers.PreTrainedConfig):
        return given, kwargs | for_loader
    try:
        config, unused = transformers.AutoConfig.from_pretrained(
            given or repository.name,
            return_unused_kwargs=True,
            trust_remote_code=for_loader["trust_remote_code"],
            **repository.arguments,
            **kwargs,
        )
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read the config of {repository.name!r}: {error}") from error
    return config, {name: value for name, value in unused.items() if name in kwargs} | for_loader


def _concrete_class(repository: Repository, config: Any, model_class: Any, kwargs: dict[str, Any]) -> Any:
    named = [getattr(transformers, name, None) for name in getattr(config, "architectures", None) or ()]
    named = [kind for kind in named if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)]
    if model_class is None and named:
        return named[0]
    if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
        return model_class
    if model_class is None and getattr(config, "architectures", None):
        raise CheckpointError(
            f"{repository.name!r} is a {config.architectures[0]!r}, which transformers {transformers.__version__} "
            "does not have. Pass model_class."
        )
    automatic = model_class or transformers.AutoModel
    if not hasattr(automatic, "from_config"):
        raise OutsizeError(f"model_class must be a transformers model class, not {model_class!r}.")
    with torch.device("meta"):
        return type(automatic.from_config(config, trust_remote_code=kwargs["trust_remote_code"]))


def _refuse_quantization(config: Any, kwargs: dict[str, Any]) -> None:
    settings = kwargs.get("quantization_config") or getattr(config, "quantization_config", None)
    if settings:
        method = settings.get("quant_method") if isinstance(settings, dict) else settings.quant_method
        raise CheckpointError(f"Outsize cannot stream a model quantized with {method!r}. Load an unquantized one.")


def _read_generation_config(repository: Repository, overrides: dict[str, Any]) -> Any:
    read = transformers.GenerationConfig.from_pretrained
    arguments = {**repository.arguments, **overrides}
    try:
        return read(repository.name, **arguments)
    except OSError:  # older models keep these settings in their main config
        try:
            return read(repository.name, config_file_name="config.json", _from_model_config=True, **arguments)
        except OSError:
            return None


@contextmanager
def _without_progress_bar() -> Iterator[None]:
    """transformers' bar would race to the end without a byte read. Ours follows."""
    logging = transformers.utils.logging
    previous = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
