"""Finds the classes that a repository names. It is not trusted: it has no library imported and runs no code."""

from typing import Any

import diffusers
from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj
from diffusers.utils.deprecation_utils import _maybe_remap_relocated_pipeline_class
from diffusers.utils.dynamic_modules_utils import get_class_from_dynamic_module

from outsize.errors import CheckpointError
from outsize.integrations.hub import Repository

_LIBRARIES = ("diffusers", "transformers")


def named_class(repository: Repository, reference: Any, bases: tuple[type, ...], *, trusted: bool) -> Any:
    """`reference` is a class of diffusers, or a library or file of code with a class in it."""
    reference = ["diffusers", reference] if isinstance(reference, str) else reference
    is_pair = isinstance(reference, list) and len(reference) == 2
    if not is_pair or not all(isinstance(part, str) and part.isidentifier() for part in reference):
        raise CheckpointError(f"{reference!r}, in {repository}, does not name a class.")
    module, name = reference
    if _is_library(module, name):
        try:
            found = simple_get_class_obj(module, name)
        except (AttributeError, ValueError):
            raise CheckpointError(f"{repository} needs {name!r}, which the installed {module} lacks.") from None
    elif not repository.holds(f"{module}.py"):
        raise CheckpointError(f"{repository} needs {module}.{name}. Outsize imports only diffusers and transformers.")
    elif not trusted:
        raise CheckpointError(f"{repository} needs the code in {module}.py. Pass trust_remote_code=True to run it.")
    else:
        found = get_class_from_dynamic_module(
            repository.name, f"{module}.py", class_name=name, trust_remote_code=True, **repository.arguments
        )
    if not isinstance(found, type) or not issubclass(found, bases):
        kinds = " or ".join(base.__name__ for base in bases)
        raise CheckpointError(f"{repository} names {module}.{name}, which is not a {kinds}, or lacks a package.")
    return found


def _is_library(module: str, name: str) -> bool:
    """A class that belongs to one of diffusers' pipelines goes under that pipeline's name."""
    has_moved = _maybe_remap_relocated_pipeline_class(module, name) is not None
    return module in _LIBRARIES or has_moved or hasattr(diffusers.pipelines, module)
