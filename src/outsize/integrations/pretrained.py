"""Tells which library a named model belongs to, and has that library build it."""

import os
from typing import Any

import torch

from outsize.integrations.hub import HUB_ARGUMENTS, Repository, take


def build(
    name_or_dir: str | os.PathLike[str],
    model_class: Any,
    dtype: torch.dtype | None,
    kwargs: dict[str, Any],
    *,
    download: bool,
) -> Any:
    """A model or a pipeline whose weights have not been read yet. Without `download`, only its modules."""
    settings = dict(kwargs)
    settings.pop("low_cpu_mem_usage", None)  # it always is
    repository = Repository.named(name_or_dir, take(settings, HUB_ARGUMENTS))
    config = repository.settings("config.json")
    is_diffusers_model = "_class_name" in config and "architectures" not in config
    wants_model = isinstance(model_class, type) and issubclass(model_class, torch.nn.Module)
    if (is_diffusers_model or not config) and not wants_model and (index := repository.settings("model_index.json")):
        from outsize.integrations.diffusers.pipelines import build_pipeline

        return build_pipeline(repository, index, model_class, dtype, settings, download=download)
    if is_diffusers_model:
        from outsize.integrations.diffusers.models import build_model

        return build_model(repository, model_class, dtype, settings, download=download)
    from outsize.integrations import transformers

    return transformers.build(repository, model_class, dtype, settings, download=download)
