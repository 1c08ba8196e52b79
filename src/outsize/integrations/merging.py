"""Keeps a head that peft has trained apart from its embedding from being tied to it again.

After a merge, peft compares the raw pointers of the two to correct the config, and skips that where there is none.
"""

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


@cache
def expect_peft() -> None:
    """It may be imported after a model is placed, but cannot adapt one without adding modules."""
    _adapt_peft()
    nn.modules.module.register_module_module_registration_hook(_adapt_peft)


def _adapt_peft(*registration: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    tuner = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTuner", None)
    if tuner is not None and not hasattr(tuner.merge_and_unload, "_outsize"):
        tuner.merge_and_unload = _noting_the_tie(tuner.merge_and_unload)


def _noting_the_tie(merge: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(merge)
    def merge_and_unload(*args: Any, **kwargs: Any) -> Any:
        model = merge(*args, **kwargs)
        with suppress(AttributeError, NotImplementedError):  # not every model has a config, an embedding and a head
            if model.config.tie_word_embeddings and _has_offloaded_apart(model):
                model.config.tie_word_embeddings = False
                warnings.warn("The merge has untied the head, so tie_word_embeddings is now False.", stacklevel=2)
        return model

    vars(merge_and_unload)["_outsize"] = True
    return merge_and_unload


def _has_offloaded_apart(model: Any) -> bool:
    table, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return (isinstance(table, Storageless) or isinstance(head, Storageless)) and identity(table) != identity(head)
