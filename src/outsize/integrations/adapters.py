"""Applies a peft adapter that `from_pretrained` is pointed at, by transformers' rules."""

from importlib.util import find_spec
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from safetensors import SafetensorError

from outsize.errors import CheckpointError
from outsize.integrations.hub import Repository

ADAPTER_ARGUMENTS = ("adapter_name", "adapter_kwargs")
_CONFIG = "adapter_config.json"
_OF_ONE_REPOSITORY = ("revision", "subfolder")


def base_and_adapter(repository: Repository) -> tuple[Repository, Repository | None]:
    """A folder that has both a model and an adapter is its own base."""
    if not repository.holds(_CONFIG):
        return repository, None
    is_whole = repository.is_local and repository.holds("config.json")
    if not find_spec("peft"):
        if repository.holds("config.json"):
            return repository, None
        raise CheckpointError(f"{repository} holds an adapter, and loading one needs peft: install it.")
    if is_whole:
        return repository, repository
    name = repository.settings(_CONFIG).get("base_model_name_or_path")
    if not isinstance(name, str) or not name:
        raise _needs_peft_model(f"The adapter in {repository} names no base model")
    arguments = {key: value for key, value in repository.as_arguments.items() if key not in _OF_ONE_REPOSITORY}
    if not repository.is_local and (name.startswith("~") or Path(name).exists()):
        raise _needs_peft_model(f"The adapter in {repository} is from the Hub but names a local path, {name!r}")
    return Repository.named(name, arguments), repository


def apply_adapter(model: Any, adapter: Repository, arguments: dict[str, Any]) -> None:
    """Comes before the model is placed, so that the plan counts the adapter's weights."""
    access = adapter.arguments | (arguments.get("adapter_kwargs") or {})
    try:
        model.load_adapter(
            adapter.name,
            adapter_name=arguments.get("adapter_name"),
            adapter_kwargs=access,
            use_safetensors=adapter.use_safetensors,
        )
    except (OSError, ValueError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise CheckpointError(f"Cannot apply the adapter in {adapter}: {error}") from error


def _needs_peft_model(reason: str) -> CheckpointError:
    return CheckpointError(f"{reason}. Load the base model, then the adapter with PeftModel.from_pretrained.")
