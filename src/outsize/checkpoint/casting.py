"""Casts elements on their way from a file. torch casts 8-bit floats one at a time, so those are looked up instead."""

from functools import cache

import numpy as np
import torch

_PAIRS_AT_ONCE = 128 * 1024  # numpy first widens each to an index of 8 bytes


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def convert(stored: torch.Tensor, dtypes: tuple[torch.dtype, ...], out: torch.Tensor) -> None:
    """Casts `stored`, which is of the first type, to each later one in turn."""
    is_flat = all(tensor.is_cpu and tensor.stride() == (1,) for tensor in (stored, out))
    if len(dtypes) > 1 and is_fp8(stored.dtype) and is_flat:
        _look_up(stored, dtypes, out)
    else:
        out.copy_(_cast(stored, dtypes[1:-1]))


def _cast(tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
    for dtype in dtypes:
        tensor = tensor.to(dtype)
    return tensor


def _look_up(codes: torch.Tensor, dtypes: tuple[torch.dtype, ...], out: torch.Tensor) -> None:
    if len(codes) % 2:
        out[-1:] = _cast(codes[-1:], dtypes)
        codes, out = codes[:-1], out[:-1]
    table, pairs = _table_of_pairs(dtypes), _bytes_of(codes).view(np.uint16)
    rows = _bytes_of(out).reshape(-1, table.shape[1])
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        piece = slice(start, start + _PAIRS_AT_ONCE)
        table.take(pairs[piece], axis=0, out=rows[piece], mode="wrap")  # the default mode would buffer the result


@cache
def _table_of_pairs(dtypes: tuple[torch.dtype, ...]) -> np.ndarray:
    """What torch makes of every two codes."""
    codes = torch.from_numpy(np.arange(2**16, dtype=np.uint16)).view(dtypes[0])
    return _bytes_of(_cast(codes, dtypes)).reshape(2**16, -1)


def _bytes_of(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(torch.uint8).numpy()
