"""Host memory that disks and GPUs can write and read directly."""

import ctypes
import mmap
import os
import warnings
from collections.abc import Callable
from contextlib import suppress

import torch

from outsize import accelerator

HUGE_PAGE = 2 * 1024 * 1024
MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)
_MADV_DONTFORK = getattr(mmap, "MADV_DONTFORK", mmap.MADV_NORMAL)
_WRITABLE = 0x200
_PORTABLE = 1  # pinned for every GPU, not only the current one

libc = ctypes.CDLL(None)
libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_view_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class HostBuffer(mmap.mmap):
    """Page-aligned memory of an exact size. It lasts as long as any tensor over it."""

    _pinned: tuple[int, int, int] | None = None

    def __new__(cls, nbytes: int) -> "HostBuffer":
        return super().__new__(cls, -1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def __init__(self, nbytes: int) -> None:
        # The kernel pins each page for a direct read, so small pages cost processor time.
        prefer_huge_pages(self.tensor())

    def tensor(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.frombuffer(self, dtype=torch.uint8)

    def pin(self, gpu: int) -> None:
        """Locks the pages for asynchronous copies. torch's own `pin_memory` would round up to a power of two."""
        backend = accelerator.backend()
        if not hasattr(backend, "cudart"):
            return
        address = self.tensor().data_ptr()
        with backend.device(gpu):
            status = int(backend.cudart().cudaHostRegister(address, len(self), _PORTABLE))
        if status:
            with suppress(RuntimeError):  # CUDA reports the error once more, to whichever kernel comes next
                torch.ones(1, device=accelerator.torch_device(gpu))
            warnings.warn(f"RAM cannot be pinned (CUDA error {status}), so copies to the GPU are slower.", stacklevel=1)
            return
        self.madvise(_MADV_DONTFORK)  # a fork would copy every pinned page, or move it away from under the GPU
        self._backend = backend
        self._pinned = address, gpu, os.getpid()

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if self._pinned is None:
            return
        address, gpu, process = self._pinned
        if process != getpid():
            _inherited.append(self)
            return
        with self._backend.device(gpu):
            self._backend.synchronize()  # a copy may still be reading
            self._backend.cudart().cudaHostUnregister(address)


# A forked child does not have these pages, and must not unmap whatever it has since put at their address.
_inherited: list[HostBuffer] = []


def view_bytes(address: int, nbytes: int) -> memoryview:
    """Unlike `Tensor.numpy`, this leaves the tensor's storage resizable. The caller keeps the memory alive."""
    return _view_memory(address, nbytes, _WRITABLE)


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    start = tensor.data_ptr() + -tensor.data_ptr() % HUGE_PAGE
    nbytes = (tensor.data_ptr() + tensor.nbytes - start) // HUGE_PAGE * HUGE_PAGE
    if nbytes > 0:
        libc.madvise(start, nbytes, MADV_HUGEPAGE)


def return_free_pages() -> None:
    """Has the C library give freed memory back to the kernel."""
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)
