"""Moves chosen files in and out of the page cache, leaving every other file alone."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def weight_files(*folders: Path) -> list[Path]:
    """A checkpoint's shards, and the files that Accelerate writes to an offload folder."""
    return sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in (".safetensors", ".dat"))


def evict(files: Iterable[Path]) -> None:
    """Pages that a process has mapped stay, so a contender keeps the weights that it holds."""
    for path in files:
        with path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def flush(files: Iterable[Path]) -> None:
    """Dirty pages cannot be evicted until they are written."""
    for path in files:
        with path.open("rb", buffering=0) as file:
            os.fsync(file.fileno())


def fill(files: Iterable[Path]) -> None:
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(_read_through, files))


def _read_through(path: Path) -> None:
    buffer = bytearray(8 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
