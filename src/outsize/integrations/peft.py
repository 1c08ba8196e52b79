"""Keeps peft from offloading a model again, and from losing a head that it has trained apart from the embedding."""

import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import torch
from torch import nn

from outsize.checkpoint.storageless import Storageless
from outsize.integrations.conventions import identity
from outsize.integrations.guards import is_guarded


@cache
def expect_peft() -> None:
    """It may be imported after a model is placed, but cannot adapt one without adding modules."""
    _adapt_peft()
    nn.modules.module.register_module_module_registration_hook(_adapt_peft)


def _adapt_peft(*registration: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if hasattr(peft := sys.modules.get("peft"), "PeftModel"):  # not while it is still importing its parts
        _patch(peft)


@cache
def _patch(peft: Any) -> None:
    peft.PeftModel.hf_device_map = _MapWithoutOffloading()
    tuner = peft.tuners.tuners_utils.BaseTuner
    tuner.merge_and_unload = _noting_the_tie(tuner.merge_and_unload)


class _MapWithoutOffloading:
    """peft would hand the model to Accelerate on finding "cpu" or "disk" in the map, as `compat` leaves them."""

    def __get__(self, wrapper: Any, owner: type) -> dict[str, Any]:
        if wrapper is None or not is_guarded(wrapper):
            raise AttributeError("hf_device_map")  # which leaves the answer to peft
        tiers = wrapper.base_model.hf_device_map
        return {name: tier for name, tier in tiers.items() if tier not in ("cpu", "disk")}


def _noting_the_tie(merge: Callable[..., Any]) -> Callable[..., Any]:
    """To correct the config, peft compares the raw pointers of head and embedding, and skips that if there is none."""

    @wraps(merge)
    def merge_and_unload(*args: Any, **kwargs: Any) -> Any:
        model = merge(*args, **kwargs)
        with suppress(AttributeError, NotImplementedError):  # not every model has a config, an embedding and a head
            if model.config.tie_word_embeddings and _has_offloaded_apart(model):
                model.config.tie_word_embeddings = False
                warnings.warn("The merge has untied the head, so tie_word_embeddings is now False.", stacklevel=2)
        return model

    return merge_and_unload


def _has_offloaded_apart(model: Any) -> bool:
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return (isinstance(table, Storageless) or isinstance(head, Storageless)) and identity(table) != identity(head)
