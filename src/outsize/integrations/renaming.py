"""Gives a checkpoint the names that a transformers model has in memory, where the model is built already."""

import copy
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from outsize.checkpoint.folder import Checkpoint
from outsize.checkpoint.matching import unwrapped
from outsize.checkpoint.scales import require_scales_in
from outsize.checkpoint.stored import StoredTensor, snapshot_of
from outsize.errors import CheckpointError


def renamed_for(model: Any, checkpoint: Checkpoint) -> Checkpoint:
    """By the rules of transformers' loader, on recipes. The loader itself would allocate every weight that is missing.

    A checkpoint that fits the model stays as it is, and so does a key that the rules find no place for.
    """
    state = model.state_dict(keep_vars=True)
    views, _ = unwrapped(checkpoint, state)
    if all(name in state and view.layout.shape == state[name].shape for name, view in views.items()):
        return checkpoint
    require_scales_in(model, views)  # a weight that is renamed can no longer be paired with a scale that is not
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}

    result: Checkpoint = {}
    pending: dict[str, Any] = {}
    for stored in sorted(views, key=dot_natural_key):  # experts are stacked in the order in which they are added
        name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, state)
        if name not in state:
            result[stored] = views[stored]
        elif pattern is None:
            result[name] = views[stored]
        else:
            if name not in pending:
                pending[name] = copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, stored, pattern, StoredTensor.of(views[stored]))
    for name, converter in pending.items():
        result |= _converted(model, name, converter)
    return result


def _converted(model: Any, name: str, converter: WeightConverter) -> Checkpoint:
    try:
        tensors = converter.convert(name, model=model, config=model.config)
    except (RuntimeError, ValueError, LookupError) as error:
        raise CheckpointError(f"Cannot put {name!r} together from its parts in the checkpoint: {error}") from error
    return {key: snapshot_of(value[0] if isinstance(value, list) else value) for key, value in tensors.items()}
