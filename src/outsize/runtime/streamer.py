"""Lends offloaded weights to operators, one at a time."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch

from outsize.accelerator import Device, torch_device
from outsize.checkpoint.layout import Layout
from outsize.checkpoint.source import FileRange, Source
from outsize.planning.staging import Staging
from outsize.runtime.prefetch import Offloaded, Order, Prefetcher, Span
from outsize.transfer.cache_filler import fill_in_background
from outsize.transfer.transfer import Traffic, Transfer

T = TypeVar("T")

# A stretch starts on a multiple of this, so kernels see the alignment that they would in the whole weight.
_ALIGNMENT = 256
# Slices this small, such as the positions of a prompt, differ from call to call. They bypass the order.
_SMALL_SLICE = 256 * 1024
_MOST_ROUTES = 200_000


class Route(NamedTuple):
    """How one view of a weight is brought in. Worked out once, since the same views come in every call."""

    span: Span
    layout: Layout  # inside the span
    dtype: torch.dtype
    fits: bool
    is_small_slice: bool


class Streamer:
    """Note [Borrowed memory]

    The tensor that `lend` passes on lies in a ring slot or a file mapping, and is valid only during that call. Neither
    it nor a view of it may be kept. Autograd never sees it: it saves the lazy weight, which is fetched again.
    """

    def __init__(self, staging: Mapping[Device, Staging]) -> None:
        self.lock = threading.RLock()
        _streamers.add(self)
        self.traffic = Traffic()
        self.serves_graphs = False
        self._staging = staging
        self._order = Order([])
        self._routes: dict[tuple[Offloaded, Layout, torch.dtype], Route] = {}
        self._to_cache: list[FileRange] = []
        self._bytes_before_caching = 0
        self._stop_caching: Callable[[], object] = lambda: None
        self._open: tuple[Transfer, Prefetcher, Callable[[], object]] | None = None

    @property
    def transfer(self) -> Transfer:
        return self._opened()[0]

    def allocated_bytes(self, device: Device) -> int:
        return self._open[0].allocated_bytes(device) if self._open else 0

    def close(self) -> None:
        """Frees the staging and the threads. They come back if a weight is used again."""
        with self.lock:
            opened, self._open = self._open, None
            if opened:
                opened[2]()

    def retire(self) -> None:
        self._to_cache = []
        self._stop_caching()
        self.expect([])
        self.close()

    def expect(self, weights: Sequence[tuple[Offloaded, Layout]]) -> None:
        """Takes these weights, whole and in this order, as the first guess at what each call uses."""
        with self.lock:
            self._routes.clear()
            self._order = Order([span for weight, layout in weights for span in self._spans(weight, layout)])
            if self._open and self._open[0].is_usable:
                transfer, prefetcher, close = self._open
                prefetcher.drop_all()
                self._open = transfer, Prefetcher(transfer, self._order), close

    def cache_when_reread(self, sources: Sequence[Source]) -> None:
        """Has the page cache filled with these once a second pass over them begins."""
        self._to_cache = [leaf for source in sources for leaf in source.leaves() if isinstance(leaf, FileRange)]
        self._bytes_before_caching = sum(part.nbytes for part in self._to_cache) + self._staging["cpu"].ring

    def route(self, weight: Offloaded, layout: Layout, dtype: torch.dtype) -> Route:
        try:
            return self._routes[weight, layout, dtype]
        except KeyError:
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
        span, inner = _locate(weight, layout, dtype)
        nbytes = (span.stop - span.start) * weight.source.dtype.itemsize
        small = min(_SMALL_SLICE, weight.source.nbytes // 2, self.transfer.tile_bytes(weight.device) // 4)
        fits = layout.extent * dtype.itemsize <= self.transfer.largest(weight.device)
        return self._routes.setdefault((weight, layout, dtype), Route(span, inner, dtype, fits, nbytes <= small))

    def cuts(self, weight: Offloaded, layout: Layout, dtype: torch.dtype) -> Iterator[tuple[int, int]]:
        return layout.cuts(self.transfer.tile_bytes(weight.device) // dtype.itemsize)

    def lend(self, route: Route, use: Callable[[torch.Tensor], T]) -> T:
        """Calls `use` with a real tensor, which must fit the ring. See Note [Borrowed memory]."""
        span, layout, dtype, _, is_small_slice = route
        if is_small_slice:
            elements = self.read_now(span.weight.source.slice(span.start, span.stop), span.weight.device)
            return use(layout.over(elements.view(dtype)))
        with self.lock:
            try:
                transfer, prefetcher, _ = self._opened()
                data = transfer.wait(prefetcher.take(span))
                result = use(layout.over(data.view(dtype)))
                prefetcher.give_back(span)
            except BaseException:  # Ctrl-C may strike between any two lines, so no bookkeeping is trusted
                self.close()
                raise
            if self._to_cache and self.traffic.bytes_read > self._bytes_before_caching:
                ranges, self._to_cache = self._to_cache, []
                stop = fill_in_background(ranges, for_mapping=self._staging["cpu"].window > 0)
                self._stop_caching = weakref.finalize(self, stop)
        return result

    def copy_to(self, out: torch.Tensor, weight: Offloaded, layout: Layout) -> torch.Tensor:
        """Copies a view of any size."""
        if (route := self.route(weight, layout, out.dtype)).fits:
            return self.lend(route, out.copy_)
        dim = layout.outer_dim
        for start, length in self.cuts(weight, layout, out.dtype):
            self.copy_to(out.narrow(dim, start, length), weight, layout.narrow(dim, start, length))
        return out

    def read_for_edit(self, weight: Offloaded) -> torch.Tensor:
        """A private copy of all the elements, in the place of the rings."""
        with self.lock, torch.inference_mode(False):
            self.close()
            return self.read_now(weight.source, weight.device)

    def replace(self, weight: Offloaded, source: Source) -> None:
        with self.lock:
            self.close()  # nothing that was prefetched may be used
            weight.source = source

    def read_now(self, source: Source, device: Device) -> torch.Tensor:
        with self.lock:
            return self.send(self.transfer.read_now(source), device)

    def send(self, tensor: torch.Tensor, device: Device) -> torch.Tensor:
        if device == "cpu":
            return tensor
        self.traffic.bytes_copied += tensor.nbytes
        return tensor.to(torch_device(device), non_blocking=True)  # pageable memory is staged before this returns

    def _opened(self) -> tuple[Transfer, Prefetcher, Callable[[], object]]:
        with self.lock:
            if self._open is None or not self._open[0].is_usable:
                transfer = Transfer(self._staging, self.traffic)
                self._open = transfer, Prefetcher(transfer, self._order), weakref.finalize(self, transfer.close)
            return self._open

    def _spans(self, weight: Offloaded, layout: Layout) -> Iterator[Span]:
        dtype = weight.source.dtype
        if (route := self.route(weight, layout, dtype)).fits:
            yield route.span
        else:
            for start, length in self.cuts(weight, layout, dtype):
                yield from self._spans(weight, layout.narrow(layout.outer_dim, start, length))


def _renew_locks() -> None:
    """A thread that held one at the fork does not exist in the child."""
    for streamer in _streamers:
        streamer.lock = threading.RLock()


_streamers: "weakref.WeakSet[Streamer]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_renew_locks)


def _locate(weight: Offloaded, layout: Layout, dtype: torch.dtype) -> tuple[Span, Layout]:
    """The stretch that a view touches, and the view's layout inside it."""
    extent, stored_size = layout.extent, weight.source.dtype.itemsize
    if extent == 0:
        return Span(weight, 0, 0), layout.at(0)
    first = layout.offset * dtype.itemsize
    start = first - first % _ALIGNMENT
    stop = -(-(first + extent * dtype.itemsize) // stored_size)
    return Span(weight, start // stored_size, stop), layout.at((first - start) // dtype.itemsize)
