"""Validates a safetensors header once, so that every later read can trust it.

The safetensors package cannot serve here: it does not tell where a tensor lies, and it maps the whole file, which fails
for a file larger than memory.
"""

import json
from functools import cache
from math import prod
from typing import Any

import torch

from outsize.checkpoint.file import WeightFile
from outsize.checkpoint.layout import Layout
from outsize.checkpoint.source import Source, View
from outsize.errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit, which holds for indexes and pickles too
MAX_TENSORS = 1_000_000
MAX_NESTING = 32
MAX_DIMENSIONS = 64
_LENGTH_BYTES = 8
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}


def read_header(file: WeightFile) -> dict[str, View]:
    """Maps each name in a safetensors file to its bytes."""
    data_start = _LENGTH_BYTES + _header_length(file)
    entries = parse_object(file, _LENGTH_BYTES, data_start - _LENGTH_BYTES)
    entries.pop("__metadata__", None)
    require_few_enough(file, len(entries))
    views, ranges = {}, []
    layout_of = cache(Layout.contiguous)  # a large model has many tensors and few shapes
    for name, entry in entries.items():
        dtype, shape, start, stop = _parse_entry(file, name, entry)
        views[name] = View(Source.in_file(file, data_start + start, prod(shape), dtype), layout_of(shape))
        ranges.append((start, stop, name))
    end = 0
    for start, stop, name in sorted(ranges):
        if start != end:
            raise refusal(file, f"is damaged: {name!r} overlaps the tensor before it or leaves a gap")
        end = stop
    if data_start + end != file.size:
        fault = "truncated" if data_start + end > file.size else "damaged"
        raise refusal(file, f"is {fault}: it has {file.size} bytes, and its header describes {data_start + end}")
    return views


def parse_object(file: WeightFile, offset: int, nbytes: int) -> dict[str, Any]:
    if nbytes > MAX_HEADER_BYTES:
        raise refusal(file, f"holds {nbytes} bytes of JSON, and the limit is {MAX_HEADER_BYTES}")
    text = file.read(offset, nbytes)
    require_few_enough(file, text.count(b'"data_offsets"'))  # before the parser spends seconds and gigabytes
    if not _is_shallow(text):
        raise refusal(file, f"is damaged: its JSON is not valid, or is nested more than {MAX_NESTING} deep")
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise refusal(file, f"is damaged: its JSON is not valid ({error})") from error
    if not isinstance(parsed, dict):
        raise refusal(file, "is damaged: its JSON is not an object")
    return parsed


def require_few_enough(file: WeightFile, count: int) -> None:
    if count > MAX_TENSORS:
        raise CheckpointError(f"{str(file.path)!r} lists {count} tensors or more, and the limit is {MAX_TENSORS}.")


def is_shape(sizes: Any) -> bool:
    """Whether torch can count the elements and the strides of a tensor of these sizes."""
    if type(sizes) not in (list, tuple) or len(sizes) > MAX_DIMENSIONS:
        return False
    room = 2**63 - 1
    for size in sizes:
        if type(size) is not int or not 0 <= size <= room:
            return False
        room //= size or 1
    return True


def _is_shallow(text: bytearray) -> bool:
    """The parser recurses, and overflows the stack in a program that has raised Python's recursion limit."""
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_ONE_KIND_OF_BRACKET, _NOT_STRUCTURE)
    brackets = b"".join(bytes(structure).replace(b'""', b"").split(b'"')[::2])
    for _ in range(MAX_NESTING):
        if b"[]" not in brackets:
            break
        brackets = brackets.replace(b"[]", b"")
    return not brackets


def _header_length(file: WeightFile) -> int:
    if file.size == 0:
        raise refusal(file, "is empty")
    opening = bytes(file.read(0, min(file.size, 64)))
    if opening.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{str(file.path)!r} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        if opening[_LENGTH_BYTES:].startswith(b"{"):
            raise refusal(file, f"has a header of {length} bytes, and the limit is {MAX_HEADER_BYTES}")
        raise CheckpointError(f"{str(file.path)!r} is neither a safetensors file nor one that torch.save wrote.")
    if _LENGTH_BYTES + length > file.size:
        raise refusal(file, "is truncated: it ends inside its header")
    return length


def _parse_entry(file: WeightFile, name: str, entry: Any) -> tuple[torch.dtype, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(kind), "shape": shape, "data_offsets": [int(start), int(stop)]} if is_shape(shape):
            if kind not in DTYPES:
                raise CheckpointError(f"{name!r} in {str(file.path)!r} has the unsupported type {kind!r}.")
            if stop - start == prod(shape) * DTYPES[kind].itemsize:
                return DTYPES[kind], tuple(shape), start, stop
    raise refusal(file, f"is damaged: the entry for {name!r} is not valid")


def refusal(file: WeightFile, fault: str) -> CheckpointError:
    return CheckpointError(f"{str(file.path)!r} {fault}. Download or save it again.")
