"""Host memory that disks and GPUs can write and read directly."""

import ctypes
import mmap
import os

import torch

from outsize import accelerator
from outsize.errors import BudgetError
from outsize.planning.sizes import format_size

HUGE_PAGE = 2 * 1024 * 1024
MADV_HUGEPAGE = getattr(mmap, "MADV_HUGEPAGE", mmap.MADV_NORMAL)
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
            raise BudgetError(
                f'Cannot pin another {format_size(len(self))} of RAM (CUDA error {status}). Lower max_memory["cpu"].'
            )
        self._backend = backend
        self._pinned = address, gpu, os.getpid()

    def __del__(self, getpid: object = os.getpid) -> None:
        if self._pinned and self._pinned[2] == getpid():  # type: ignore[operator]
            address, gpu, _ = self._pinned
            with self._backend.device(gpu):
                self._backend.synchronize()  # a copy may still be reading
                self._backend.cudart().cudaHostUnregister(address)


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
