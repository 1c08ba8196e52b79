"""Puts streamed weights in the page cache, in huge pages, where RAM has room.

Direct reads leave nothing there, so spare RAM would otherwise never help. And mapping small pages for every call costs
as much as the arithmetic on them.
"""

import logging
import mmap
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from outsize.checkpoint.source import FileRange
from outsize.errors import CheckpointError
from outsize.planning.host_memory import available_host_memory
from outsize.transfer.memory import HUGE_PAGE, MADV_HUGEPAGE, MADV_POPULATE_READ
from outsize.transfer.page_cache import PageCache
from outsize.transfer.threads import is_exiting, start_thread

_MADV_COLLAPSE = 25
_STEP = 2 * HUGE_PAGE
_LONGEST_STEP_SECONDS = 5
SHARE_OF_FREE_RAM = 0.8
_logger = logging.getLogger(__name__)


def fill_in_background(ranges: Sequence[FileRange], *, for_mapping: bool) -> Callable[[], None]:
    """Returns the function that ends the work, after which nothing here refers to the files."""
    if is_exiting():
        return lambda: None
    stop = threading.Event()
    thread = start_thread(partial(_fill, ranges, stop, for_mapping), stop.set, "outsize-cache")

    def end() -> None:
        stop.set()
        if thread is not threading.current_thread():  # the garbage collector may run on it
            thread.join(_LONGEST_STEP_SECONDS)

    return end


def _fill(ranges: Sequence[FileRange], stop: threading.Event, for_mapping: bool) -> None:
    # With room for only a part, take an even spread, so that the disk keeps working while cached weights are used.
    share = SHARE_OF_FREE_RAM * available_host_memory() / max(sum(part.nbytes for part in ranges), 1)
    cache, credit = PageCache(), 0.0
    cached: list[FileRange] = []
    with suppress(CheckpointError):  # the next real read reports it, in the caller's thread
        for part in ranges:
            credit += part.nbytes * share
            if credit < part.nbytes:
                continue
            credit -= part.nbytes
            if cached and not _holds(cache, cached[0]):
                _logger.debug("The kernel is taking cached weights back, so the page cache is left alone.")
                return
            if not _holds(cache, part) and not _advise(cache, part, MADV_POPULATE_READ, stop):
                return
            cached.append(part)
        # What a download or another program left there is in small pages. Not every kernel can join them.
        for part in cached if for_mapping else ():
            if _holds(cache, part):
                _advise(cache, part, _MADV_COLLAPSE, stop)


def _holds(cache: PageCache, part: FileRange) -> bool:
    return cache.holds(part.file, part.offset, part.nbytes)


def _advise(cache: PageCache, part: FileRange, advice: int, stop: threading.Event) -> bool:
    """A step at a time, since mapped pages count against the budget. Returns whether any step worked."""
    mapping = None if stop.is_set() else cache.mapping(part.file)
    if mapping is None:
        return False
    mapping.advise(0, part.file.size, MADV_HUGEPAGE)
    mapping.advise(0, part.file.size, mmap.MADV_RANDOM)
    end, worked = part.offset + part.nbytes, False
    for offset in range(part.offset & -HUGE_PAGE, end, _STEP):
        worked |= not stop.is_set() and mapping.advise(offset, min(_STEP, end - offset), advice)
        mapping.release(offset, min(_STEP, end - offset))
    return worked
