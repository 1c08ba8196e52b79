"""Has resident weights give way before transformers resizes embeddings, which it does in whole copies."""

import sys
from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

from outsize.accelerator import device_key
from outsize.runtime.hooks import runtime_watching


def watch_resizing() -> None:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is not None and not hasattr(base.resize_token_embeddings, "_outsize"):
        base.resize_token_embeddings = _watched(base.resize_token_embeddings)


def _watched(resize: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(resize)
    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        if runtime := runtime_watching(self):
            arguments = signature(resize).bind(self, *args, **kwargs).arguments
            table = self.get_input_embeddings().weight
            rows = arguments.get("new_num_tokens") or 0
            # A new table and a new head, and for the mean of the old rows two copies in float32.
            takes_mean = rows > len(table) and arguments.get("mean_resizing", True)
            runtime.set_aside(device_key(table.device), 2 * rows * table[0].nbytes + 8 * table.numel() * takes_mean)
        return resize(self, *args, **kwargs)

    vars(resize_token_embeddings)["_outsize"] = True
    return resize_token_embeddings
