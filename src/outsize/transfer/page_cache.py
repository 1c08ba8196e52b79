"""Uses the kernel's page cache: asks what it holds, maps that without a copy, and fills it where RAM has room."""

import ctypes
import logging
import mmap
import os
import random
import threading
from collections.abc import Sequence
from contextlib import suppress

import torch

from outsize.checkpoint.file import WeightFile
from outsize.checkpoint.source import FileRange
from outsize.errors import CheckpointError
from outsize.planning.host_memory import available_host_memory
from outsize.transfer.memory import HUGE_PAGE, MADV_HUGEPAGE, libc

_SAMPLES = 4
_MADV_POPULATE_READ = 22
_FILL_STEP = 2 * HUGE_PAGE
_random = random.Random()  # not the global generator, which belongs to the user
_logger = logging.getLogger(__name__)

libc.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p


def map_range(file: WeightFile, offset: int, nbytes: int) -> torch.Tensor | None:
    """The bytes where they lie, until the tensor is dropped. None if the file system has no mappings."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    descriptor = file.open()
    try:
        mapping = mmap.mmap(descriptor, lead + nbytes, access=mmap.ACCESS_COPY, offset=offset - lead)
    except OSError:
        return None
    finally:
        os.close(descriptor)
    return torch.frombuffer(mapping, dtype=torch.uint8, offset=lead)


def is_cached(file: WeightFile, offset: int, nbytes: int, mapped: torch.Tensor | None = None) -> bool:
    """Judges by a few pages. The ends are left out, since reading a neighbour brings them in."""
    samples = [int(nbytes * (index + 0.5 + _random.random()) / (_SAMPLES + 1)) for index in range(_SAMPLES)]
    if os.geteuid() not in (0, file.owner) and hasattr(os, "RWF_NOWAIT"):
        # Linux's mincore calls every page of another user's file resident.
        return _reads_without_waiting(file, [offset + sample for sample in samples])
    mapped = map_range(file, offset, nbytes) if mapped is None else mapped
    if mapped is None:
        return False
    start, state = mapped.data_ptr(), ctypes.create_string_buffer(1)
    return all(
        libc.mincore((start + sample) & -mmap.PAGESIZE, 1, state) == 0 and state.raw[0] & 1 for sample in samples
    )


def _reads_without_waiting(file: WeightFile, offsets: Sequence[int]) -> bool:
    descriptor = file.open()
    try:
        forgo_readahead(descriptor)
        return all(os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) for offset in offsets)
    except OSError:
        return False
    finally:
        os.close(descriptor)


def forgo_readahead(descriptor: int) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)


def fill_in_background(ranges: Sequence[FileRange], stop: threading.Event) -> None:
    """Direct reads leave nothing in the cache, so spare RAM would otherwise never help."""
    threading.Thread(target=_fill, args=(ranges, stop), name="outsize-cache", daemon=True).start()


def _fill(ranges: Sequence[FileRange], stop: threading.Event) -> None:
    # With room for only a part, take an even spread, so that the disk keeps working while cached weights are used.
    share = 0.8 * available_host_memory() / max(sum(part.nbytes for part in ranges), 1)
    credit = 0.0
    filled: list[FileRange] = []
    with suppress(CheckpointError):  # the next real read reports it, in the caller's thread
        for part in ranges:
            credit += part.nbytes * share
            if credit < part.nbytes:
                continue
            credit -= part.nbytes
            if filled and not is_cached(filled[0].file, filled[0].offset, filled[0].nbytes):
                _logger.debug("The kernel is taking cached weights back, so the page cache is left alone.")
                return
            if not is_cached(part.file, part.offset, part.nbytes) and not _populate(part, stop):
                return
            filled.append(part)


def _populate(part: FileRange, stop: threading.Event) -> bool:
    # Through a mapping, because that way the cache takes huge pages, which later map almost for free.
    end = part.offset + part.nbytes
    for offset in range(part.offset - part.offset % HUGE_PAGE, end, _FILL_STEP):
        nbytes = min(_FILL_STEP, end + -end % HUGE_PAGE - offset, part.file.size - offset)
        mapped = None if stop.is_set() else map_range(part.file, offset, nbytes)
        if mapped is None:
            return False
        libc.madvise(mapped.data_ptr(), nbytes, MADV_HUGEPAGE)
        libc.madvise(mapped.data_ptr(), nbytes, mmap.MADV_RANDOM)
        if libc.madvise(mapped.data_ptr(), nbytes, _MADV_POPULATE_READ):
            return False
    return True
