"""Carries any amount of weights through a few small buffers: to a file, or past code that works on each piece."""

import errno
import fcntl
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import torch

from outsize.checkpoint.source import BUFFERED, Source
from outsize.transfer.memory import HostBuffer, view_bytes
from outsize.transfer.reader import BLOCK, Read, Reader

_BUFFERS = 4
_O_DIRECT = getattr(os, "O_DIRECT", 0)


class Conveyor:
    """Takes about `nbytes` of memory."""

    def __init__(self, nbytes: int) -> None:
        self.chunk_bytes = max(nbytes // (_BUFFERS + 1) // BLOCK, 1) * BLOCK
        self._reader = Reader(self.chunk_bytes)

    def close(self) -> None:
        self._reader.close()

    def chunks(self, sources: Iterable[Source], size: int) -> Iterator[torch.Tensor]:
        """The bytes of the sources end to end, `size` at a time. Each chunk is valid until the next is asked for."""
        buffers = cycle(HostBuffer(size).tensor() for _ in range(_BUFFERS))
        pending: deque[tuple[torch.Tensor, list[Read]]] = deque()
        for pieces in _cut(sources, size):
            pending.append(self._start(pieces, next(buffers)))
            if len(pending) == _BUFFERS:
                yield _arrived(*pending.popleft())
        while pending:
            yield _arrived(*pending.popleft())

    def write(self, path: Path, sources: Iterable[Source], advance: Callable[[int], None]) -> None:
        """Goes past the page cache, which would cost a copy and push out the weights that are streamed."""
        with path.open("xb", buffering=0) as file:
            with suppress(OSError):  # some file systems refuse the flag
                fcntl.fcntl(file, fcntl.F_SETFL, _O_DIRECT)
            for chunk in self.chunks(sources, self.chunk_bytes):
                _write_all(file.fileno(), view_bytes(chunk.data_ptr(), len(chunk)))
                advance(len(chunk))

    def _start(self, pieces: list[Source], buffer: torch.Tensor) -> tuple[torch.Tensor, list[Read]]:
        reads, end = [], 0
        for piece in pieces:
            out = buffer[end : end + piece.nbytes].view(piece.dtype)
            end += piece.nbytes
            if piece.is_on_disk:
                reads.append(self._reader.start(piece, out))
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


def _write_all(descriptor: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except OSError as error:
            # Direct writes take whole blocks only, so a file's end comes this way.
            if error.errno != errno.EINVAL or not fcntl.fcntl(descriptor, fcntl.F_GETFL) & _O_DIRECT:
                raise
            fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
