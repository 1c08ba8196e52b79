"""Fills the page cache where RAM has room. Direct reads leave nothing there, so spare RAM would never help."""

import logging
import mmap
import threading
from collections.abc import Sequence
from contextlib import suppress

from outsize.checkpoint.source import FileRange
from outsize.errors import CheckpointError
from outsize.planning.host_memory import available_host_memory
from outsize.transfer.memory import HUGE_PAGE, MADV_HUGEPAGE
from outsize.transfer.page_cache import PageCache

_MADV_POPULATE_READ = 22
_STEP = 2 * HUGE_PAGE
_SHARE_OF_FREE_RAM = 0.8
_logger = logging.getLogger(__name__)


def fill_in_background(ranges: Sequence[FileRange], stop: threading.Event) -> None:
    threading.Thread(target=_fill, args=(ranges, stop), name="outsize-cache", daemon=True).start()


def _fill(ranges: Sequence[FileRange], stop: threading.Event) -> None:
    # With room for only a part, take an even spread, so that the disk keeps working while cached weights are used.
    share = _SHARE_OF_FREE_RAM * available_host_memory() / max(sum(part.nbytes for part in ranges), 1)
    cache, credit = PageCache(), 0.0
    first: FileRange | None = None
    with suppress(CheckpointError):  # the next real read reports it, in the caller's thread
        for part in ranges:
            credit += part.nbytes * share
            if credit < part.nbytes:
                continue
            credit -= part.nbytes
            if first and not cache.holds(first.file, first.offset, first.nbytes):
                _logger.debug("The kernel is taking cached weights back, so the page cache is left alone.")
                return
            if not cache.holds(part.file, part.offset, part.nbytes) and not _populate(cache, part, stop):
                return
            first = first or part


def _populate(cache: PageCache, part: FileRange, stop: threading.Event) -> bool:
    # Through a mapping, because that way the cache takes huge pages, which later map almost for free.
    mapping = cache.mapping(part.file)
    if mapping is None:
        return False
    mapping.advise(0, part.file.size, MADV_HUGEPAGE)
    mapping.advise(0, part.file.size, mmap.MADV_RANDOM)
    end = part.offset + part.nbytes
    for offset in range(part.offset & -HUGE_PAGE, end, _STEP):
        populated = not stop.is_set() and mapping.advise(offset, min(_STEP, end - offset), _MADV_POPULATE_READ)
        mapping.release(offset, min(_STEP, end - offset))
        if not populated:
            return False
    return True
