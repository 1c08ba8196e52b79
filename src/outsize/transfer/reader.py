"""Reads files on a few threads: straight from the disk where the data is cold, from the page cache where it is not."""

import ctypes
import errno
import fcntl
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from outsize.checkpoint.file import WeightFile
from outsize.checkpoint.source import FileRange, Scratch, Segment, Source
from outsize.errors import CheckpointError
from outsize.transfer.memory import HostBuffer, view_bytes
from outsize.transfer.page_cache import PageCache, forgo_readahead

BLOCK = 4096  # direct reads start, end and land on multiples of this
# With much more than this asked at once, a disk finishes everything together and the oldest read comes no sooner.
_THREADS = 6
_CHUNK = 8 * 1024 * 1024
_SMALL_READ = 32 * 1024  # goes through the page cache, where it will be found next time
_MOST_SEGMENTS_IN_A_TASK = 16
_LEAST_SCRATCH = 64 * 1024
_O_DIRECT = getattr(os, "O_DIRECT", 0)


class Read:
    """Reading that is under way."""

    def __init__(self, futures: list[Future[None]]) -> None:
        self._futures = futures

    def done(self) -> bool:
        return all(future.done() for future in self._futures)

    def wait(self) -> None:
        for future in self._futures:
            future.result()

    def cancel(self) -> None:
        """Returns once nothing writes to the destination any more."""
        for future in [future for future in self._futures if not future.cancel()]:
            future.exception()


class Reader:
    """`after` arguments are GPU events: the destination is not written before they have happened."""

    def __init__(self, scratch_bytes: int) -> None:
        threads = max(min(_THREADS, scratch_bytes // _LEAST_SCRATCH), 1)
        self.cache = PageCache()
        self._scratch_bytes = max(scratch_bytes // threads, _LEAST_SCRATCH) // BLOCK * BLOCK
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="outsize-read")
        self._local = threading.local()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def start_in_place(self, part: FileRange, slot: torch.Tensor, *, cached: bool, after: Sequence[Any]) -> Read:
        """Reads the whole blocks around `part` into an aligned slot, with no copy in between."""
        first = part.offset - part.offset % BLOCK
        end = part.offset + part.nbytes
        nbytes = end + -end % BLOCK - first
        step = -(-nbytes // max(round(nbytes / _CHUNK), 1))
        step += -step % BLOCK
        address = slot.data_ptr()
        tasks = [
            partial(_read, part.file, first + start, address + start, min(step, nbytes - start), not cached)
            for start in range(0, nbytes, step)
        ]
        return self._submit(tasks, slot, after)

    def start(self, source: Source, out: torch.Tensor, after: Sequence[Any] = ()) -> Read:
        """Produces any source into a flat tensor of its type."""
        return self._submit([partial(self._fill, batch, out) for batch in _batches(source)], out, after)

    def read(self, source: Source, out: torch.Tensor) -> None:
        """Like `start` and a wait, except that a few small reads do not queue behind the prefetched ones."""
        if source.nbytes <= _SMALL_READ * len(source.segments) and len(source.segments) <= _MOST_SEGMENTS_IN_A_TASK:
            self._fill(list(source.placed_segments()), out)
            return
        read = self.start(source, out)
        try:
            read.wait()
        finally:
            read.cancel()

    def _submit(self, tasks: Sequence[Callable[[], None]], destination: torch.Tensor, after: Sequence[Any]) -> Read:
        return Read([self._pool.submit(_run, task, destination, after) for task in tasks])

    def _fill(self, batch: list[tuple[int, Segment]], out: torch.Tensor) -> None:
        scratch = Scratch(self._read_to_scratch, self._scratch_bytes - 2 * BLOCK)
        for start, segment in batch:
            if isinstance(segment, FileRange) and len(segment.dtypes) == 1:
                self._copy_range(segment, out.data_ptr() + start * out.element_size(), scratch)
            else:
                with torch.inference_mode(out.is_inference()), torch.no_grad():
                    segment.fill(out[start : start + segment.numel], scratch)

    def _copy_range(self, part: FileRange, address: int, scratch: Scratch) -> None:
        if not self._is_cold(part.file, part.offset, part.nbytes):
            _read(part.file, part.offset, address, part.nbytes, direct=False)
            return
        for start in range(0, part.nbytes, scratch.nbytes):
            nbytes = min(scratch.nbytes, part.nbytes - start)
            stored = self._read_blocks(part.file, part.offset + start, nbytes)
            ctypes.memmove(address + start, stored.data_ptr(), nbytes)  # torch's copy would wake its thread pool

    def _read_to_scratch(self, file: WeightFile, offset: int, nbytes: int) -> torch.Tensor:
        if offset % 8 == 0 and self._is_cold(file, offset, nbytes):
            return self._read_blocks(file, offset, nbytes)
        buffer = self._scratch()[:nbytes]
        _read(file, offset, buffer.data_ptr(), nbytes, direct=False)
        return buffer

    def _read_blocks(self, file: WeightFile, offset: int, nbytes: int) -> torch.Tensor:
        buffer, lead = self._scratch(), offset % BLOCK
        _read(file, offset - lead, buffer.data_ptr(), lead + nbytes + -(lead + nbytes) % BLOCK, direct=True)
        return buffer[lead : lead + nbytes]

    def _is_cold(self, file: WeightFile, offset: int, nbytes: int) -> bool:
        return nbytes > _SMALL_READ and not self.cache.holds(file, offset, nbytes)

    def _scratch(self) -> torch.Tensor:
        if not hasattr(self._local, "buffer"):
            self._local.buffer = HostBuffer(self._scratch_bytes).tensor()
        return self._local.buffer


def _run(task: Callable[[], None], destination: torch.Tensor, after: Sequence[Any]) -> None:
    """Holds `destination`, so that its memory outlives the task whatever happens to the caller."""
    for event in after:
        event.synchronize()
    task()


def _batches(source: Source) -> Iterator[list[tuple[int, Segment]]]:
    batch: list[tuple[int, Segment]] = []
    room = limit = _CHUNK // source.dtype.itemsize
    for first, whole in source.placed_segments():
        # Cutting a gathered segment could make every piece read all that the whole does.
        step = limit if isinstance(whole, FileRange) else whole.numel
        for start in range(0, whole.numel, step):
            (segment,) = whole.slice(start, min(start + step, whole.numel))
            batch.append((first + start, segment))
            room -= segment.numel
            if room <= 0 or len(batch) == _MOST_SEGMENTS_IN_A_TASK:
                yield batch
                batch, room = [], limit
    if batch:
        yield batch


def _read(file: WeightFile, offset: int, address: int, nbytes: int, direct: bool) -> None:
    descriptor = file.open()
    try:
        if direct:
            with suppress(OSError):  # some file systems refuse the flag
                fcntl.fcntl(descriptor, fcntl.F_SETFL, _O_DIRECT)
        elif nbytes <= _SMALL_READ:
            forgo_readahead(descriptor)
        file.read_into(descriptor, view_bytes(address, nbytes), offset)
    except CheckpointError as error:
        if not direct or getattr(error.__cause__, "errno", None) != errno.EINVAL:  # and others refuse the read
            raise
        _read(file, offset, address, nbytes, direct=False)
    finally:
        os.close(descriptor)
