"""The memory that training keeps between calls: gradients, and the state of optimizers."""

import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from outsize.runtime.meter import carried_bytes

_optimizers: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()


@cache
def track_optimizers() -> None:
    """Nothing leads from a weight to its optimizer."""
    register_optimizer_step_post_hook(_note_step)


def training_bytes(weights: Sequence[torch.Tensor]) -> dict[torch.device, int]:
    trained = [weight for weight in weights if weight.requires_grad and weight.is_leaf]
    optimizers = [optimizer for reference in _optimizers.valuerefs() if (optimizer := reference())]
    states = [optimizer.state.get(weight) for optimizer in optimizers for weight in trained]
    return carried_bytes([*states, *(weight.grad for weight in trained)])


def _note_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _optimizers[id(optimizer)] = optimizer
