"""Carries any amount of weights through a few small buffers: to a file, or past code that works on each piece."""

import ctypes
import errno
import fcntl
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import cycle
from pathlib import Path

import torch

from outsize.checkpoint.source import BUFFERED, InMemory, Source
from outsize.transfer.memory import HostBuffer, libc, view_bytes
from outsize.transfer.reader import BLOCK, Pool, Read, Reader, Task

_BUFFERS, _WRITERS = 7, 3
_SCRATCH = 3  # in buffers. Reads queue behind the writes, so they have to be nearly as large.
_O_DIRECT = getattr(os, "O_DIRECT", 0)


class Conveyor:
    """Takes about `nbytes` of memory."""

    def __init__(self, nbytes: int) -> None:
        self.chunk_bytes = max(nbytes // (_BUFFERS + _SCRATCH) // BLOCK, 1) * BLOCK
        self._reader = Reader(_SCRATCH * self.chunk_bytes)

    def close(self) -> None:
        self._reader.close()

    def chunks(self, sources: Iterable[Source], size: int, kept: int = 0) -> Iterator[torch.Tensor]:
        """The sources' bytes end to end, `size` at a time. Asking for a chunk ends all but the last `kept`."""
        buffers = cycle(HostBuffer(size).tensor() for _ in range(_BUFFERS))
        pending: deque[tuple[torch.Tensor, list[Read]]] = deque()
        for pieces in _cut(sources, size):
            pending.append(self._start(pieces, next(buffers)))
            if len(pending) == _BUFFERS - kept:
                yield _arrived(*pending.popleft())
        while pending:
            yield _arrived(*pending.popleft())

    def write(self, path: Path, sources: Sequence[Source], advance: Callable[[int], None]) -> None:
        """Goes past the page cache, which would cost a copy and push out the weights that are streamed."""
        with path.open("xb", buffering=0) as file, closing(Pool(_WRITERS)) as writers:
            _prepare(file.fileno(), sum(source.nbytes for source in sources))
            writes = deque[Task]()
            for number, chunk in enumerate(self.chunks(sources, self.chunk_bytes, kept=_WRITERS)):
                writes.append(writers.submit(partial(_write, file.fileno(), chunk, number * self.chunk_bytes)))
                if len(writes) > _WRITERS:
                    writes.popleft().wait()
                advance(len(chunk))
            for write in writes:
                write.wait()

    def _start(self, pieces: list[Source], buffer: torch.Tensor) -> tuple[torch.Tensor, list[Read]]:
        reads, end = [], 0
        for piece in pieces:
            out = buffer[end : end + piece.nbytes].view(piece.dtype)
            end += piece.nbytes
            if piece.is_on_disk:
                reads.append(self._reader.start(piece, out))
            elif (
                isinstance(place := piece.verbatim, InMemory)
                and place.elements.is_cpu
                and place.elements.is_contiguous()
            ):
                ctypes.memmove(out.data_ptr(), place.elements.data_ptr(), piece.nbytes)  # torch would wake its pool
            else:  # on this thread, whose stream orders a copy from a GPU after the work on it
                piece.fill(out, BUFFERED._replace(nbytes=min(BUFFERED.nbytes, self.chunk_bytes)))
        return buffer[:end], reads


def _cut(sources: Iterable[Source], size: int) -> Iterator[list[Source]]:
    """No element may straddle a multiple of `size`."""
    pieces, room = [], size
    for source in sources:
        start = 0
        while start < source.numel:
            pieces.append(source.slice(start, min(start + room // source.dtype.itemsize, source.numel)))
            start, room = start + pieces[-1].numel, room - pieces[-1].nbytes
            if room == 0:
                yield pieces
                pieces, room = [], size
    if pieces:
        yield pieces


def _arrived(chunk: torch.Tensor, reads: list[Read]) -> torch.Tensor:
    for read in reads:
        read.wait()
    return chunk


def _prepare(descriptor: int, nbytes: int) -> None:
    """Writes run side by side only into space that is allocated. Some file systems refuse either request."""
    if hasattr(libc, "fallocate"):  # `os.posix_fallocate` would write to every block where this is refused
        libc.fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(nbytes))
    with suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, _O_DIRECT)


def _write(descriptor: int, chunk: torch.Tensor, offset: int) -> None:
    data, done = view_bytes(chunk.data_ptr(), len(chunk)), 0
    while done < len(data):
        is_direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & _O_DIRECT
        try:
            done += os.pwrite(descriptor, data[done:], offset + done)
        except OSError as error:
            if error.errno != errno.EINVAL or not is_direct:
                raise
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)  # direct writes take whole blocks only, and a file's end is not
