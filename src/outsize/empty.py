"""Builds models without allocating their weights."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Parameter

_lock = threading.Lock()
_inside: dict[int, list[torch.device]] = {}  # for each thread, the device of each context that it is in
_make_parameter = Parameter.__new__
_data: Any = torch.Tensor.data


@contextmanager
def init_empty_weights() -> Iterator[None]:
    """Parameters that the calling thread creates in this context have a shape and a type, but no memory.

    Buffers and other tensors are real, so constructors can compute with them. Fill the model with `outsize.load`.
    """
    with parameters_on(torch.device("meta")):
        yield


@contextmanager
def parameters_on(device: torch.device) -> Iterator[None]:
    """Puts the parameters that the calling thread creates on `device`."""
    thread = threading.get_ident()
    # A parameter is moved as it is made. Replacing it when a module registers it would leave the first, random one in
    # any list or attribute that the constructor also put it in.
    with _lock:
        _inside.setdefault(thread, []).append(device)
        Parameter.__new__ = staticmethod(_make_parameter_on_device)  # type: ignore[assignment]
        Parameter.data = property(_data.__get__, _set_data)  # type: ignore[assignment]
    try:
        yield
    finally:
        with _lock:
            _inside[thread].pop()
            if not _inside[thread]:
                del _inside[thread]
            if not _inside:
                Parameter.__new__ = staticmethod(_make_parameter)  # type: ignore[method-assign]
                del Parameter.data


def _make_parameter_on_device(cls: type[Parameter], data: Any = None, requires_grad: bool = True) -> Parameter:
    if (devices := _inside.get(threading.get_ident())) and type(data) in (torch.Tensor, Parameter):
        data = data.detach().to(devices[-1])
    return _make_parameter(cls, data, requires_grad)


def _set_data(parameter: Parameter, value: torch.Tensor) -> None:
    """Constructors often initialise a weight this way, from values on another device."""
    if parameter.is_meta:
        value = torch.empty_like(value, device="meta")
    elif parameter.device in _inside.get(threading.get_ident(), ()):
        value = value.to(parameter.device)
    _data.__set__(parameter, value)
