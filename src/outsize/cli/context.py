"""How many tokens a model takes. Past that, one with learned positions would crash."""

import sys
from typing import Any

from outsize.errors import OutsizeError


def context_of(model: Any) -> int:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return context if context and context > 0 else sys.maxsize


def require_context(model: Any, tokens: int, subject: str) -> None:
    if tokens > (context := context_of(model)):
        raise OutsizeError(f"{subject} has {tokens} tokens, but this model takes at most {context}. Shorten it.")
