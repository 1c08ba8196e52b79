"""Builds models without allocating their weights."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Parameter

_lock = threading.Lock()
_inside: list[int] = []  # a thread's id for each context that it is in
_make_parameter = Parameter.__new__
_data: Any = torch.Tensor.data


@contextmanager
def init_empty_weights() -> Iterator[None]:
    """Parameters that the calling thread creates in this context have a shape and a type, but no memory.

    Buffers and other tensors are real, so constructors can compute with them. Fill the model with `outsize.load`.
    """
    thread = threading.get_ident()
    # A parameter is emptied as it is made. Replacing it when a module registers it would leave the real, random one in
    # any list or attribute that the constructor also put it in.
    with _lock:
        _inside.append(thread)
        Parameter.__new__ = staticmethod(_make_empty_parameter)  # type: ignore[assignment]
        Parameter.data = property(_data.__get__, _set_data)  # type: ignore[assignment]
    try:
        yield
    finally:
        with _lock:
            _inside.remove(thread)
            if not _inside:
                Parameter.__new__ = staticmethod(_make_parameter)  # type: ignore[method-assign]
                del Parameter.data


def _make_empty_parameter(cls: type[Parameter], data: Any = None, requires_grad: bool = True) -> Parameter:
    if threading.get_ident() in _inside and type(data) in (torch.Tensor, Parameter):
        data = torch.empty_like(data, device="meta")
    return _make_parameter(cls, data, requires_grad)


def _set_data(parameter: Parameter, value: torch.Tensor) -> None:
    """Constructors often initialise a weight this way, and torch refuses to give an empty one real values."""
    _data.__set__(parameter, torch.empty_like(value, device="meta") if parameter.is_meta else value)
