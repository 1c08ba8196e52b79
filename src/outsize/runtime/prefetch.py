"""Learns the order in which weights are used, and fetches along it. A wrong guess costs time, never correctness."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from outsize.accelerator import Device
from outsize.checkpoint.source import Source
from outsize.transfer.transfer import Fetch, Transfer

_DEEPEST = 48


@dataclass(slots=True, eq=False)
class Offloaded:
    """The storage of a weight that is not kept where it is used."""

    name: str
    source: Source  # changes only through `Streamer.replace`
    device: Device


class Span(NamedTuple):
    """A stretch of an offloaded weight, counted in its source's elements."""

    weight: Offloaded
    start: int
    stop: int


Context = tuple[Span | None, Span | None]


class Order:
    """Predicts the next span from the last two, which tells apart the uses of a weight that is used several times."""

    def __init__(self, guess: Sequence[Span]) -> None:
        self._guess = dict(zip(guess, [*guess[1:], *guess[:1]], strict=True))
        self._after_one: dict[Span | None, Span] = {}
        self._after_two: dict[Context, Span] = {}
        self._capacity = 16 * len(guess) + 65536  # slices that depend on the data are countless
        self.context: Context = (None, None)

    def observe(self, span: Span) -> None:
        if len(self._after_two) > self._capacity:
            self._after_one.clear()
            self._after_two.clear()
        self._after_two[self.context] = self._after_one[self.context[1]] = span
        self.context = (self.context[1], span)

    def predict(self, context: Context) -> Span | None:
        return self._after_two.get(context) or self._after_one.get(context[1]) or self._guess.get(context[1])  # type: ignore[arg-type]


class Prefetcher:
    """One fetch is taken at a time, and given back before the next is taken."""

    def __init__(self, transfer: Transfer, order: Order) -> None:
        self._transfer = transfer
        self._order = order
        self._queue: dict[Span, Fetch] = {}
        self._not_on_gpu_yet: deque[Fetch] = deque()
        self._newest = order.context
        self._depth = _DEEPEST

    def take(self, span: Span) -> Fetch:
        self._order.observe(span)
        if span in self._queue:
            self._depth = min(2 * self._depth, _DEEPEST)
            while (oldest := next(iter(self._queue))) != span:
                self._transfer.finish(self._pop(oldest))
            return self._queue[span]
        if self._queue:  # where guesses keep failing, each should waste less
            self._depth = max(self._depth // 8, 1)
        self.drop_all()
        fetch = self._begin(span)
        assert fetch is not None
        self._newest = self._order.context
        self._look_ahead()
        return fetch

    def give_back(self, span: Span) -> None:
        self._transfer.finish(self._pop(span))
        self._look_ahead()

    def drop_all(self) -> None:
        for span in list(self._queue):
            self._transfer.finish(self._pop(span))

    def _look_ahead(self) -> None:
        self._advance()  # first, since that frees host slots
        while len(self._queue) < self._depth:
            span = self._order.predict(self._newest)
            if span is None or span in self._queue or self._begin(span) is None:
                break
            self._newest = (self._newest[1], span)
        self._advance()

    def _advance(self) -> None:
        while self._not_on_gpu_yet and self._transfer.advance(self._not_on_gpu_yet[0]):
            self._not_on_gpu_yet.popleft()

    def _begin(self, span: Span) -> Fetch | None:
        weight = span.weight
        fetch = self._transfer.begin(weight.source.slice(span.start, span.stop), weight.device)
        if fetch is not None:
            self._queue[span] = fetch
            if weight.device != "cpu":
                self._not_on_gpu_yet.append(fetch)
        return fetch

    def _pop(self, span: Span) -> Fetch:
        fetch = self._queue.pop(span)
        if self._not_on_gpu_yet and self._not_on_gpu_yet[0] is fetch:
            self._not_on_gpu_yet.popleft()
        return fetch
