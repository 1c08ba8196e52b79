"""Holds the weights that must leave memory and exist in no checkpoint."""

import atexit
import ctypes
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch

from outsize.checkpoint.file import WeightFile
from outsize.checkpoint.source import BUFFERED, Source
from outsize.errors import CheckpointError

_folders: dict[Path, int] = {}  # each with the process that made it


class _PrivateFolder:
    def __init__(self, parent: Path) -> None:
        parent.mkdir(parents=True, exist_ok=True)
        self.path = Path(tempfile.mkdtemp(prefix="outsize-", dir=parent))
        self.numbers = itertools.count()
        _folders[self.path] = os.getpid()
        weakref.finalize(self, _remove_folder, self.path).atexit = False


class _SpillFile(WeightFile):
    """Lasts as long as a weight refers to it, and keeps its folder as long."""

    def __init__(self, path: Path, folder: _PrivateFolder) -> None:
        super().__init__(path)
        self._folder = folder
        weakref.finalize(self, _remove, Path.unlink, path, os.getpid()).atexit = False


def _remove(remove: Callable[[Path], None], path: Path, creator: int | None) -> None:
    if os.getpid() == creator:  # a forked child must not take its parent's files with it
        with suppress(FileNotFoundError):
            remove(path)


def _remove_folder(path: Path) -> None:
    _remove(shutil.rmtree, path, _folders.pop(path, None))  # the finalizer may follow the sweeper


class _Sweeper:
    """Any exit handler may still use a model. `atexit` lets go of their arguments only when the last has run."""

    def __del__(self) -> None:
        for path in list(_folders):
            _remove_folder(path)


atexit.register(id, _Sweeper())


class Spill:
    """Writes into a private folder under `parent`, made on first use."""

    def __init__(self, parent: Path | None) -> None:
        # The temporary folder is often in RAM, so the default is the user's cache.
        self._parent = parent or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "outsize"
        self._folder: _PrivateFolder | None = None

    def write(self, name: str, elements: torch.Tensor) -> Source:
        """Stores a flat tensor from any device, a piece at a time."""
        return self.write_pieces(name, [elements])

    def write_pieces(self, name: str, pieces: Iterable[torch.Tensor]) -> Source:
        """Stores one or more flat tensors of one type, end to end. Each is let go before the next is asked for."""
        return self.write_with(name, partial(_write_pieces, pieces))

    def write_with(self, name: str, write: Callable[[Path], torch.dtype]) -> Source:
        """`write` makes the file, and returns the type of what it holds."""
        path = None
        try:
            self._folder = self._folder or _PrivateFolder(self._parent)
            path = self._folder.path / f"{os.getpid()}-{next(self._folder.numbers)}.bin"  # a fork shares the folder
            dtype = write(path)
            stored = _SpillFile(path, self._folder)
        except BaseException as error:
            if path:
                path.unlink(missing_ok=True)
            if not isinstance(error, OSError):
                raise
            raise CheckpointError(
                f"Cannot offload {name!r} to {str(self._parent)!r}: {error.strerror}. Pass another offload_dir."
            ) from error
        return Source.in_file(stored, 0, stored.size // dtype.itemsize, dtype)


def _write_pieces(pieces: Iterable[torch.Tensor], path: Path) -> torch.dtype:
    with path.open("wb") as file:
        (dtype,) = set(map(partial(_append, file), pieces))
    return dtype


def _append(file: BinaryIO, elements: torch.Tensor) -> torch.dtype:
    for part in elements.view(torch.uint8).split(BUFFERED.nbytes):
        if type(part) is torch.Tensor and part.is_cpu and part.is_contiguous():  # a subclass may have no memory
            file.write((ctypes.c_char * len(part)).from_address(part.data_ptr()))
        else:  # a copy, since `numpy` leaves a storage unable to resize
            file.write(part.to("cpu", copy=True).numpy().data)
    return elements.dtype
