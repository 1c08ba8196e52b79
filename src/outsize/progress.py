"""Signs of life during long work, shown only on a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress
from rich.console import Console
from tqdm import tqdm  # type: ignore[import-untyped]


@contextmanager
def byte_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar by a number of bytes."""
    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with _shown(description, total, *columns, progress.TimeRemainingColumn(compact=True)) as advance:
        yield advance


@contextmanager
def waiting(description: str) -> Iterator[None]:
    """For work of unknown length."""
    with _shown(description, None, progress.SpinnerColumn("line"), progress.TimeElapsedColumn()):
        yield


@contextmanager
def other_bars_only_on_a_terminal() -> Iterator[None]:
    """For a whole program: some libraries draw with tqdm wherever they are, and have no switch for it."""
    original = vars(tqdm)["__init__"]

    def hidden(bar: Any, *args: Any, **kwargs: Any) -> None:
        original.__get__(bar, type(bar))(*args, **kwargs | {"disable": True})

    if not Console(stderr=True).is_interactive:
        tqdm.__init__ = hidden
    try:
        yield
    finally:
        tqdm.__init__ = original


@contextmanager
def _shown(description: str, total: int | None, *columns: progress.ProgressColumn) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    if total == 0 or not console.is_interactive:
        yield lambda amount: None
        return
    label = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(label, *columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task(description, total=total)
        yield lambda amount: display.advance(task, amount)
