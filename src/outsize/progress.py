"""Signs of life during long work, shown only on a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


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
def _shown(description: str, total: int | None, *columns: progress.ProgressColumn) -> Iterator[Callable[[int], None]]:
    console = Console(stderr=True)
    if total == 0 or not console.is_interactive:
        yield lambda amount: None
        return
    label = progress.TextColumn("{task.description}", markup=False)
    with progress.Progress(label, *columns, console=console, transient=True, redirect_stdout=False) as display:
        task = display.add_task(description, total=total)
        yield lambda amount: display.advance(task, amount)
