"""Asks what the kernel's page cache holds, and maps that without a copy."""

import ctypes
import mmap
import os
import random
import weakref
from collections.abc import Sequence

import torch

from outsize.checkpoint.file import WeightFile
from outsize.transfer.memory import HUGE_PAGE, libc

_MAP_NORESERVE = 0x4000  # without it, Linux refuses a private mapping larger than RAM
_MAP_FAILED = ctypes.c_void_p(-1).value
_MOST_MAPPINGS = 4096
_random = random.Random()  # not the global generator, which belongs to the user

libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
libc.mmap.restype = ctypes.c_void_p
libc.munmap.argtypes = ctypes.c_void_p, ctypes.c_size_t
# This one keeps the interpreter lock, which takes far longer to get back from the readers than the call does.
_mincore = ctypes.PyDLL(None).mincore
_mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p


class Mapping:
    """A whole file in the address space. Only the pages that are touched take memory, until they are released."""

    def __init__(self, address: int, size: int) -> None:
        self._address, self._size = address, size
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, libc.munmap, address, size).atexit = False
        with torch.inference_mode(False):
            self.bytes = torch.frombuffer(memory, dtype=torch.uint8)

    @staticmethod
    def of(file: WeightFile) -> "Mapping | None":
        """None if the file system has no mappings. Python's own `mmap` would keep a descriptor for each file."""
        flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
        with file.opened() as stream:
            address = libc.mmap(None, file.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, stream.fileno(), 0)
        return None if address == _MAP_FAILED else Mapping(address, file.size)

    def has_page(self, offset: int) -> bool:
        state = ctypes.create_string_buffer(1)
        return _mincore((self._address + offset) & -mmap.PAGESIZE, 1, state) == 0 and bool(state.raw[0] & 1)

    def advise(self, offset: int, nbytes: int, advice: int) -> bool:
        """Covers whole huge pages, as the kernel does when it maps them."""
        start = max((self._address + offset) & -HUGE_PAGE, self._address)
        stop = min((self._address + offset + nbytes + HUGE_PAGE - 1) & -HUGE_PAGE, self._address + self._size)
        return libc.madvise(start, stop - start, advice) == 0

    def release(self, offset: int, nbytes: int) -> None:
        self.advise(offset, nbytes, mmap.MADV_DONTNEED)


class PageCache:
    """May be used from several threads."""

    def __init__(self) -> None:
        self._mappings: dict[WeightFile, Mapping | None] = {}

    def mapping(self, file: WeightFile) -> Mapping | None:
        try:
            return self._mappings[file]
        except KeyError:
            if len(self._mappings) >= _MOST_MAPPINGS:
                self._mappings.clear()
            return self._mappings.setdefault(file, Mapping.of(file))

    def forget_files(self) -> None:
        self._mappings.clear()

    def holds(self, file: WeightFile, offset: int, nbytes: int, samples: int = 4) -> bool:
        """Judges by a few pages. The ends are left out, since reading a neighbour brings them in."""
        pages = [offset + int(nbytes * (index + 0.5 + _random.random()) / (samples + 1)) for index in range(samples)]
        if os.geteuid() not in (0, file.owner) and hasattr(os, "RWF_NOWAIT"):
            # Linux's mincore calls every page of another user's file resident.
            return _reads_without_waiting(file, pages)
        mapping = self.mapping(file)
        return mapping is not None and all(map(mapping.has_page, pages))


def _reads_without_waiting(file: WeightFile, offsets: Sequence[int]) -> bool:
    try:
        with file.opened() as stream:
            forgo_readahead(stream.fileno())
            return all(os.preadv(stream.fileno(), [bytearray(1)], offset, os.RWF_NOWAIT) for offset in offsets)
    except OSError:
        return False


def forgo_readahead(descriptor: int) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
