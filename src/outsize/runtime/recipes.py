"""Turns any tensor into a value that a model can be filled with."""

import torch

from outsize.checkpoint.source import Source, View
from outsize.checkpoint.storageless import flatten
from outsize.runtime.residency import recipe_of


def view_of(tensor: torch.Tensor) -> View:
    """A tensor that has not been read stays unread."""
    if recipe := recipe_of(tensor):
        return recipe
    elements, layout = flatten(tensor.cpu())
    return View(Source.in_memory(elements), layout)
