"""Builds models without allocating their weights."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary


class _ThreadState(threading.local):
    # Inside the context: the empty twin of each real parameter, so that one registered twice stays tied.
    twins: WeakIdKeyDictionary | None = None


_state = _ThreadState()


@contextmanager
def init_empty_weights() -> Iterator[None]:
    """Parameters that the calling thread registers in this context have a shape and a type, but no memory.

    Buffers and other tensors are real, so constructors can compute with them. Fill the model with `outsize.load`.
    """
    outer = _state.twins
    _state.twins = WeakIdKeyDictionary() if outer is None else outer
    try:
        yield
    finally:
        _state.twins = outer


def _empty_twin(module: Module, name: str, parameter: Parameter) -> Parameter | None:
    twins = _state.twins
    if twins is None or parameter.is_meta or torch.nn.parameter.is_lazy(parameter):
        return None
    if parameter not in twins:
        plain_class = type(parameter) if issubclass(type(parameter), Parameter) else Parameter
        empty = torch.empty_like(parameter, device="meta")
        twins[parameter] = twin = torch.Tensor._make_subclass(plain_class, empty, parameter.requires_grad)
        if plain_class is type(parameter):
            twin.__dict__ = copy.copy(parameter.__dict__)
    return twins[parameter]


# Registered once: adding or removing a hook would disturb another thread that is building a model.
torch.nn.modules.module.register_module_parameter_registration_hook(_empty_twin)
