"""The disk's direct-read speed: the limit on streaming cold weights."""

import ctypes
import itertools
import mmap
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

HUGE_PAGE = 2 << 20
SETTINGS = ((4, 8 << 20), (4, 16 << 20), (8, 4 << 20), (16, 8 << 20))  # Threads, and bytes per read.
SECONDS_PER_SETTING = 0.6

Read = tuple[int, int]  # Descriptor and offset.


def direct_read_rate(files: list[Path]) -> float:
    """Bytes per second at the best setting. Raises OSError where the file system refuses direct I/O."""
    with ExitStack() as stack:
        sizes = {}
        for path in files:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
            stack.callback(os.close, descriptor)
            sizes[descriptor] = path.stat().st_size
        rates = []
        for turn, (threads, chunk) in enumerate(SETTINGS):
            reads = [(descriptor, offset) for descriptor, size in sizes.items() for offset in range(0, size, chunk)]
            # Each setting starts elsewhere, so that none is served from a cache in the disk that the last one filled.
            start = len(reads) * turn // len(SETTINGS)
            rates.append(_rate(itertools.cycle(reads[start:] + reads[:start]), threads, chunk))
        return max(rates)


def _rate(reads: Iterator[Read], threads: int, chunk: int) -> float:
    buffers = [huge_page_buffer(chunk) for _ in range(threads)]
    start = time.perf_counter()

    def read_into(buffer: memoryview) -> int:
        total = 0
        while time.perf_counter() < start + SECONDS_PER_SETTING:
            descriptor, offset = next(reads)
            total += os.preadv(descriptor, [buffer], offset)
        return total

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(read_into, buffers)) / (time.perf_counter() - start)


def huge_page_buffer(size: int) -> memoryview:
    """Small pages would split each read into many short requests."""
    memory = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    skip = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % HUGE_PAGE
    buffer = memoryview(memory)[skip : skip + size]
    buffer[:] = bytes(size)  # Page faults stay out of the timing.
    return buffer
